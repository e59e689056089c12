// Refuses an option whose value is out of range, in the same words everywhere.
#pragma once

#include <string_view>

#include <fmt/format.h>

#include "lockstep/framework/errors.h"

namespace lockstep::internal {

template <typename T>
void require(bool holds, std::string_view option, const T& value, std::string_view range) {
  if (!holds)
    throw MisconfigurationError(fmt::format("{} is {}, but must be {}.", option, value, range));
}

}  // namespace lockstep::internal
