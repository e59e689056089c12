#include "lockstep/scenarios/internal/markup.h"

#include <string_view>

#include <fmt/format.h>
#include <nlohmann/json.hpp>

namespace lockstep::test::internal {

std::string escaped(const std::string& text) {
  using nlohmann::json;
  constexpr std::string_view kReplacement = "\uFFFD";
  const auto valid = json::parse(json(text).dump(-1, ' ', false, json::error_handler_t::replace))
                         .get<std::string>();
  std::string result;
  for (const char c : valid) {
    if (c == '\n' || c == '\t') {
      result += c;
    } else if (std::string_view("&<>\"'\r").find(c) != std::string_view::npos) {
      result += fmt::format("&#{};", static_cast<int>(c));
    } else if (static_cast<unsigned char>(c) < ' ') {
      result += kReplacement;
    } else {
      result += c;
      if (result.ends_with("\uFFFE") || result.ends_with("\uFFFF"))
        result.back() = kReplacement.back();
    }
  }
  return result;
}

}  // namespace lockstep::test::internal
