// What the words of a command say about the program that it runs.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "lockstep/job_files/internal/options.h"

namespace lockstep::test::launchers {

/// `list` is separated by blanks.
bool is_among(std::string_view word, std::string_view list);

/// Housekeeping that starts no training, such as module, cd and mkdir.
bool is_housekeeping(std::string_view name);
/// Housekeeping that prints nothing.
bool is_silent(std::string_view name);
/// A program that starts others in a way that is not simulated, such as pdsh or ray.
bool is_other_launcher(std::string_view name);
bool is_python(std::string_view word);
bool is_shell(std::string_view name);
bool names_shell_script(std::string_view word);

/// The command that a wrapper such as time, conda run or apptainer exec runs. Nothing if `words`
/// start with no wrapper.
std::optional<std::span<const Word>> unwrap(std::span<const Word> words);

/// What an interpreter is given after its own options.
struct Interpreted {
  enum class Form : uint8_t { kScript, kModule, kText, kInput };
  Form form = Form::kInput;
  std::span<const Word> words;  ///< The script, module or text, and its arguments.
};
Interpreted read_python_command(std::span<const Word> words);
Interpreted read_shell_command(std::span<const Word> words);

enum class LauncherKind : uint8_t {
  kSrun,
  kMpirun,
  kJsrun,
  kRemoteShell,
  kTorchrun,
  kTune,
  kAccelerate,
  kDeepspeed,
};

struct LauncherCall {
  LauncherKind kind;
  std::string name;             ///< As people say it, such as "accelerate launch".
  std::span<const Word> words;  ///< What follows the name.
  int line = 0;
};

/// The launcher that `words` run, by its name or as a Python module.
std::optional<LauncherCall> find_launcher(std::span<const Word> words);

/// Where a launcher, or a shell that may hold one, stands among the arguments of another program.
std::optional<size_t> find_wrapped_launcher(std::span<const Word> words);

/// The script that an interpreter is given, or else the first word.
std::string program_name(std::span<const Word> words);

/// The last value given as --name=V, --name V or name=V, with '_' and '-' alike.
std::optional<Word> find_argument(std::span<const Word> words,
                                  std::initializer_list<std::string_view> names);

}  // namespace lockstep::test::launchers
