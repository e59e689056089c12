#include "lockstep/job_files/internal/unknown.h"

#include <algorithm>

#include <fmt/format.h>

namespace lockstep::test::launchers {
namespace {

constexpr char kUnknown = '\x01';
constexpr char kUnset = '\x02';
constexpr char kEnd = '\x03';

}  // namespace

std::string unknown(std::string_view origin) {
  return kUnknown + shown(origin).substr(0, 120) + kEnd;
}

std::string unset(std::string_view name) { return fmt::format("{}${}{}", kUnset, name, kEnd); }

size_t mark_length(std::string_view text) {
  if (!text.starts_with(kUnknown) && !text.starts_with(kUnset)) return 0;
  return std::min(text.find(kEnd), text.size() - 1) + 1;
}

bool has_unknown(std::string_view text) { return text.find(kUnknown) != std::string_view::npos; }

std::optional<std::string> doubt(std::string_view text) {
  for (const char kind : {kUnknown, kUnset}) {
    const size_t start = text.find(kind);
    if (start == std::string_view::npos) continue;
    const std::string origin = shown(text.substr(start, mark_length(text.substr(start))));
    return kind == kUnset ? fmt::format("nothing here sets {}", origin)
                          : fmt::format("{} cannot be known without running the job", origin);
  }
  return std::nullopt;
}

std::string with_unset_as_empty(std::string_view text) {
  std::string result;
  while (!text.empty()) {
    const size_t plain = std::min(text.find(kUnset), text.size());
    result += text.substr(0, plain);
    text.remove_prefix(plain);
    text.remove_prefix(mark_length(text));
  }
  return result;
}

std::string shown(std::string_view text) {
  std::string result(text);
  std::erase_if(result, [](char c) { return c == kUnknown || c == kUnset || c == kEnd; });
  return result;
}

}  // namespace lockstep::test::launchers
