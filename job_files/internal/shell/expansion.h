// Turns a word as written into the words that a command gets: quotes, variables, arrays, command
// substitution, arithmetic and splitting. File name patterns stay as they are.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "lockstep/job_files/internal/shell/scope.h"

namespace lockstep::test::launchers {

class Expander {
 public:
  /// Gives what a script prints.
  using Substitute = std::function<std::string(std::string_view script, int line)>;

  Expander(Scope& scope, Budget& budget, Substitute substitute, int line)
      : scope_(scope), budget_(budget), substitute_(std::move(substitute)), line_(line) {}

  std::vector<std::string> fields(std::string_view word);
  /// Without splitting, as on the right of an assignment.
  std::string text(std::string_view word);
  /// The body of a here-document, in which quotes are plain text.
  std::string document(std::string_view body);
  /// The value of an arithmetic expression as written.
  std::string arithmetic(std::string_view expression);

 private:
  class Fields;

  std::string_view separators() const;
  void expand(std::string_view word, bool quoted, Fields& fields);
  size_t expand_dollar(std::string_view word, size_t at, bool quoted, Fields& fields);
  std::vector<std::string> parameter(std::string_view inside);
  std::vector<std::string> look_up(std::string_view name);
  std::string output_of(std::string_view script);
  /// Where OFFSET or OFFSET:LENGTH starts and ends, among `size` characters or items.
  std::optional<std::pair<int64_t, int64_t>> slice(std::string_view bounds, int64_t size);
  std::string edit(const std::string& value, std::string_view operation, std::string_view origin);

  Scope& scope_;
  Budget& budget_;
  Substitute substitute_;
  int line_;
};

/// Whether `text` matches a pattern with *, ? and [...].
bool matches(const std::string& pattern, const std::string& text);

}  // namespace lockstep::test::launchers
