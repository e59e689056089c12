#include "lockstep/framework/internal/text.h"

#include <algorithm>

#include <fmt/format.h>

namespace lockstep::internal {
namespace {

std::string plural(std::string_view noun) {
  return fmt::format("{}{}", noun, noun.ends_with('s') || noun.ends_with("ch") ? "es" : "s");
}

}  // namespace

std::string_view trim(std::string_view text) {
  constexpr std::string_view kBlanks = " \t\r\n";
  const size_t first = text.find_first_not_of(kBlanks);
  if (first == std::string_view::npos) return {};
  return text.substr(first, text.find_last_not_of(kBlanks) - first + 1);
}

std::string lower_case(std::string_view text) {
  std::string lowered(text);
  for (char& c : lowered) {
    if (c >= 'A' && c <= 'Z') c += 'a' - 'A';
  }
  return lowered;
}

std::vector<std::string_view> split(std::string_view text, char separator) {
  std::vector<std::string_view> pieces;
  while (true) {
    const size_t end = text.find(separator);
    pieces.push_back(text.substr(0, end));
    if (end == std::string_view::npos) return pieces;
    text.remove_prefix(end + 1);
  }
}

std::string counted(int64_t count, std::string_view noun) {
  return fmt::format("{} {}", count, count == 1 ? std::string(noun) : plural(noun));
}

std::string format_runs(std::vector<int> numbers) {
  constexpr int kMostRuns = 6;
  std::ranges::sort(numbers);
  numbers.erase(std::unique(numbers.begin(), numbers.end()), numbers.end());
  std::string text;
  int runs = 0;
  for (size_t first = 0, last = 0; first < numbers.size(); first = ++last) {
    if (++runs > kMostRuns) return fmt::format("{}, ... ({} in all)", text, numbers.size());
    while (last + 1 < numbers.size() && numbers[last + 1] == numbers[last] + 1) ++last;
    text += fmt::format("{}{}", first == 0 ? "" : ", ", numbers[first]);
    if (last > first) text += fmt::format("-{}", numbers[last]);
  }
  return text;
}

std::string format_ranks(const std::vector<int>& ranks, const std::string& noun) {
  const std::string runs = format_runs(ranks);
  const bool one = runs.find_first_of(",-") == std::string::npos;
  return fmt::format("{} {}", one ? noun : plural(noun), runs);
}

}  // namespace lockstep::internal
