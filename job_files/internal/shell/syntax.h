// The syntax of a bash script, as far as job scripts use it.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "lockstep/job_files/internal/options.h"

namespace lockstep::test::launchers {

/// How deep quotes, substitutions, blocks and calls may nest.
inline constexpr int kMaxNesting = 64;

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
  };

  Kind kind = Kind::kSequence;
  int line = 0;
  Words words;
  std::vector<Statement> children;
  std::optional<std::string> here_string;  ///< The word after <<<.
  bool reads_file = false;                 ///< Through < or <<.
  bool writes_file = false;                ///< Its standard output is redirected.
};

/// Refuses what bash would. `first_line` is the number of the text's first line.
Statement parse_script(std::string_view text, int first_line);

/// The index just past the quoted text, escape, substitution or parenthesis that starts at `at`,
/// or `at + 1` for any other character. Refuses one that is never closed.
size_t end_of_construct(std::string_view text, size_t at, int line);

/// The length of the variable name at the start of `text`, or 0.
size_t name_length(std::string_view text);

}  // namespace lockstep::test::launchers
