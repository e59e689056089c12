#include "lockstep/scenarios/internal/units.h"

#include <algorithm>
#include <charconv>
#include <cmath>
#include <map>

#include "lockstep/framework/internal/text.h"

namespace lockstep::test::internal {
namespace {

using lockstep::internal::lower_case;
using lockstep::internal::trim;
using Units = std::map<std::string, double>;

/// Takes a number and its unit off the front of `text`.
std::optional<double> take_quantity(std::string_view& text, const Units& units) {
  double number = 0;
  const auto [end, error] = std::from_chars(text.begin(), text.end(), number);
  if (error != std::errc{} || !std::isfinite(number) || number < 0) return std::nullopt;
  text = trim({end, text.end()});
  const size_t letters = std::min(text.find_first_of("0123456789. "), text.size());
  const auto unit = units.find(lower_case(text.substr(0, letters)));
  if (unit == units.end()) return std::nullopt;
  text = trim(text.substr(letters));
  return number * unit->second;
}

}  // namespace

std::optional<int64_t> parse_bytes(std::string_view text) {
  static const Units units{{"", 1},         {"b", 1},        {"kb", 1e3},     {"mb", 1e6},
                           {"gb", 1e9},     {"tb", 1e12},    {"k", 0x1p10},   {"m", 0x1p20},
                           {"g", 0x1p30},   {"t", 0x1p40},   {"kib", 0x1p10}, {"mib", 0x1p20},
                           {"gib", 0x1p30}, {"tib", 0x1p40}, {"ki", 0x1p10},  {"mi", 0x1p20},
                           {"gi", 0x1p30},  {"ti", 0x1p40}};
  text = trim(text);
  const std::optional<double> bytes = take_quantity(text, units);
  if (!bytes || !text.empty() || *bytes > 0x1p53) return std::nullopt;
  return std::llround(*bytes);
}

std::optional<double> parse_rate(std::string_view text) {
  static const Units prefixes{{"", 1}, {"k", 1e3}, {"m", 1e6}, {"g", 1e9}, {"t", 1e12}};
  text = trim(text);
  const auto drop = [&](std::string_view end) {
    const bool has = text.ends_with(end);
    if (has) text.remove_suffix(end.size());
    return has;
  };
  const bool per_second = drop("/s") || drop("ps");
  const bool in_bits = drop("bit") || drop("b");
  const bool has_unit = in_bits || drop("B");
  if (per_second != has_unit) return std::nullopt;
  const std::optional<double> amount = take_quantity(text, has_unit ? prefixes : Units{{"", 1}});
  const double bytes = amount.value_or(0) / (in_bits ? 8 : 1);
  return text.empty() && bytes >= 1e6 && bytes < 1e18 ? std::optional(bytes) : std::nullopt;
}

std::optional<double> parse_seconds(std::string_view text) {
  static const Units units{{"ms", 1e-3}, {"s", 1},    {"sec", 1},  {"m", 60},
                           {"min", 60},  {"h", 3600}, {"d", 86400}};
  constexpr double kTenYears = 3.2e8;  // Virtual time counts nanoseconds in 64 bits.
  text = trim(text);
  // "1h30" could mean minutes or seconds, so only a number on its own may go without a unit.
  const bool plain = text.find_first_not_of("0123456789.") == std::string_view::npos;
  double total = 0;
  do {
    const std::optional<double> part = take_quantity(text, plain ? Units{{"", 1}} : units);
    if (!part || (plain && !text.empty())) return std::nullopt;
    total += *part;
  } while (!text.empty());
  return total <= kTenYears ? std::optional(total) : std::nullopt;
}

}  // namespace lockstep::test::internal
