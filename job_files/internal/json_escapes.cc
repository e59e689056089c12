#include "lockstep/job_files/internal/json_escapes.h"

#include <fmt/format.h>

#include "lockstep/framework/internal/text.h"

namespace lockstep::test::launchers {
namespace {

constexpr size_t kEscapeSize = 6;

/// The ten bits that the escape at the front of `text` holds, if it is a surrogate from `first` on.
std::optional<int> surrogate_bits(std::string_view text, int first) {
  if (text.size() < kEscapeSize || !text.starts_with("\\u")) return std::nullopt;
  const int bits = lockstep::internal::parse_integer(text.substr(2, 4), 16).value_or(0) - first;
  return bits >= 0 && bits < 1024 ? std::optional(bits) : std::nullopt;
}

}  // namespace

std::string join_surrogates(std::string text) {
  const size_t start = text.find_first_not_of("\xEF\xBB\xBF \t\r\n");
  if (start == std::string::npos || text[start] != '{') return text;
  std::string joined;
  for (std::string_view rest = text; !rest.empty();) {
    const auto high = surrogate_bits(rest, 0xD800);
    const auto low = high ? surrogate_bits(rest.substr(kEscapeSize), 0xDC00) : std::nullopt;
    const std::string_view piece = rest.substr(0, low ? 2 * kEscapeSize : rest[0] == '\\' ? 2 : 1);
    if (high && low) {
      joined += fmt::format("\\U{:08X}", 0x10000 + (*high * 1024) + *low);
    } else {
      joined += piece;
    }
    rest.remove_prefix(piece.size());
  }
  return joined;
}

}  // namespace lockstep::test::launchers
