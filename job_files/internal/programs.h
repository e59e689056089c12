// What the words of a command say about the program that it runs.
#pragma once

#include <initializer_list>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "lockstep/job_files/internal/options.h"

namespace lockstep::test::launchers {

std::string_view base_name(std::string_view path);

/// Housekeeping that starts no training, such as module, cd and mkdir.
bool is_housekeeping(std::string_view name);
bool is_python(std::string_view name);

/// The command that a wrapper such as time, conda run or apptainer exec runs. Nothing if `words`
/// start with no wrapper.
std::optional<std::span<const Word>> unwrap(std::span<const Word> words);

/// The script that an interpreter is given, or else the first word.
std::string program_name(std::span<const Word> words);

/// The last value given as --name=V, --name V or name=V, with '_' and '-' alike.
std::optional<Word> find_argument(std::span<const Word> words,
                                  std::initializer_list<std::string_view> names);

/// The options of the torchrun that `accelerate launch` with these words amounts to.
Options accelerate_as_torchrun(std::span<const Word> words, int line);

}  // namespace lockstep::test::launchers
