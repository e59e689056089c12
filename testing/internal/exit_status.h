// Lets the body of a run end as main() does, with a status.
#pragma once

#include <concepts>
#include <string>
#include <type_traits>

#include "lockstep/framework/errors.h"

namespace lockstep::test::internal {

/// An `int` or narrower. A truth value, a count or a loss that a body happens to return is none.
template <typename T>
concept ExitStatus = std::integral<T> && !std::same_as<T, bool> && sizeof(T) <= sizeof(int);

template <typename Body, typename... Arguments>
concept ReturnsStatus = ExitStatus<std::remove_cvref_t<std::invoke_result_t<Body&, Arguments...>>>;

inline void throw_unless_zero(int status) {
  if (status != 0) throw Error("It exited with status " + std::to_string(status) + ".");
}

}  // namespace lockstep::test::internal
