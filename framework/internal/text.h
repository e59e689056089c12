// The few steps that every reader of options and writer of messages takes.
#pragma once

#include <charconv>
#include <concepts>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace lockstep::internal {

std::string_view trim(std::string_view text);
std::string lower_case(std::string_view text);

/// The pieces between separators, empty ones included. They point into `text`.
std::vector<std::string_view> split(std::string_view text, char separator);

/// Nothing unless all of `text`, blanks around it aside, is one number that fits.
template <std::integral T = int>
std::optional<T> parse_integer(std::string_view text, int base = 10) {
  text = trim(text);
  const char* const first = text.data();
  const char* const last = first + text.size();
  T value{};
  const auto [end, error] = std::from_chars(first, last, value, base);
  if (error != std::errc{} || end != last) return std::nullopt;
  return value;
}

/// "1 node", "2 nodes", "2 processes".
std::string counted(int64_t count, std::string_view noun);

/// "0-510, 512-1023". Cut short, with a count, if the runs are many.
std::string format_runs(std::vector<int> numbers);

/// "rank 3" or "ranks 0-2, 5".
std::string format_ranks(const std::vector<int>& ranks, const std::string& noun = "rank");

}  // namespace lockstep::internal
