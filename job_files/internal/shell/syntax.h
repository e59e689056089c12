// The syntax of a bash script, as far as job scripts use it.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "lockstep/job_files/internal/options.h"
#include "lockstep/job_files/internal/refusal.h"

namespace lockstep::test::launchers {

/// How deep quotes, substitutions, blocks and calls may nest.
inline constexpr int kMaxNesting = 64;

struct HereDocument {
  std::string text;
  int line = 0;
  bool expands = true;
};

struct Statement {
  enum class Kind {
    kCommand,     ///< `words`, not yet expanded.
    kArithmetic,  ///< (( words[0] ))
    kSequence,
    kSubshell,
    kBackground,
    kPipeline,
    kNot,
    kAnd,
    kOr,
    kIf,        ///< children: condition, then, else.
    kFor,       ///< words: the variable, then the items.
    kWhile,     ///< children: condition, body.
    kCase,      ///< words[0] is the subject. Each child is an arm, whose words are its patterns.
    kFunction,  ///< words[0] is the name.
    kError,     ///< Where the syntax goes wrong. bash runs what comes before, and may exit there.
  };

  Kind kind = Kind::kSequence;
  int line = 0;
  Words words;
  std::vector<Statement> children;
  std::optional<std::string> here_string;  ///< The word after <<<.
  std::shared_ptr<const HereDocument> here_document;
  std::optional<std::string> input_file;
  std::optional<std::string> output_file;  ///< Empty for another stream, as in >&2.
  bool appends = false;
  std::shared_ptr<const Refusal> error;
};

/// Ends with a kError if bash would refuse the text. `first_line` is the number of the text's first
/// line.
Statement parse_script(std::string_view text, int first_line);

/// The index just past the quoted text, escape, substitution or parenthesis that starts at `at`,
/// or `at + 1` for any other character. Refuses one that is never closed.
size_t end_of_construct(std::string_view text, size_t at, int line);

/// Whether the text has UNIX line breaks, and no first line that names another interpreter.
bool is_shell_script(std::string_view text);

/// The length of the variable name at the start of `text`, or 0.
size_t name_length(std::string_view text);

}  // namespace lockstep::test::launchers
