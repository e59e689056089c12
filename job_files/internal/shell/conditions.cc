#include "lockstep/job_files/internal/shell/conditions.h"

#include <algorithm>

#include "lockstep/framework/internal/text.h"
#include "lockstep/job_files/internal/shell/expansion.h"

namespace lockstep::test::launchers {
namespace {

std::optional<bool> compare(const std::string& left, const std::string& relation,
                            const std::string& right, bool patterns) {
  if (relation == "=" || relation == "==" || relation == "!=") {
    if (depends_on_host_name(left, right)) return std::nullopt;
    return (patterns ? matches(right, left) : left == right) == (relation != "!=");
  }
  const auto a = lockstep::internal::parse_integer<int64_t>(left);
  const auto b = lockstep::internal::parse_integer<int64_t>(right);
  if (!a || !b) return std::nullopt;
  if (relation == "-eq") return a == b;
  if (relation == "-ne") return a != b;
  if (relation == "-lt") return a < b;
  if (relation == "-le") return a <= b;
  if (relation == "-gt") return a > b;
  if (relation == "-ge") return a >= b;
  return std::nullopt;
}

}  // namespace

bool depends_on_host_name(const std::string& one, const std::string& other) {
  const auto is_made_up = [](const std::string& text) { return matches("node[0-9]*", text); };
  return is_made_up(one) != is_made_up(other) && !one.empty() && !other.empty() && other != "*";
}

std::optional<bool> evaluate_condition(std::span<const std::string> words, bool patterns) {
  if (words.size() > kMaxNesting || std::ranges::count(words, "(") > 0) return std::nullopt;
  for (const bool is_or : {true, false}) {
    const auto link = std::ranges::find_if(words, [&](const std::string& word) {
      return word == (is_or ? "||" : "&&") || (words.size() > 3 && word == (is_or ? "-o" : "-a"));
    });
    if (link == words.end()) continue;
    const auto left = evaluate_condition({words.begin(), link}, patterns);
    const auto right = evaluate_condition({link + 1, words.end()}, patterns);
    if (left == is_or || right == is_or) return is_or;
    return left && right ? std::optional(!is_or) : std::nullopt;
  }
  if (words.size() > 1 && words.front() == "!") {
    const auto inner = evaluate_condition(words.subspan(1), patterns);
    return inner ? std::optional(!*inner) : std::nullopt;
  }
  if (std::ranges::any_of(words, has_unknown)) return std::nullopt;
  const auto text = [&](size_t i) { return with_unset_as_empty(words[i]); };
  if (words.size() < 2) return !words.empty() && !text(0).empty();
  if (words.size() == 2 && (words[0] == "-z" || words[0] == "-n")) {
    return text(1).empty() == (words[0] == "-z");
  }
  return words.size() == 3 ? compare(text(0), words[1], text(2), patterns) : std::nullopt;
}

}  // namespace lockstep::test::launchers
