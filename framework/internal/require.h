// Refuses an option whose value is out of range, in the same words everywhere.
#pragma once

#include <string_view>

#include <fmt/format.h>

#include "lockstep/framework/errors.h"

namespace lockstep::internal {

template <typename... Arguments>
[[noreturn]] void misconfigured(fmt::format_string<Arguments...> format, Arguments&&... arguments) {
  throw MisconfigurationError(fmt::format(format, std::forward<Arguments>(arguments)...));
}

template <typename T>
void require(bool holds, std::string_view option, const T& value, std::string_view range) {
  if (!holds) misconfigured("{} is {}, but must be {}.", option, value, range);
}

}  // namespace lockstep::internal
