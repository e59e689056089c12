// Reads a launcher's variables. Whatever is malformed is refused with its name and value.
#pragma once

#include <initializer_list>
#include <optional>
#include <string>
#include <string_view>

#include "lockstep/framework/errors.h"
#include "lockstep/framework/host/machine.h"

namespace lockstep::internal {

/// Set in the processes that a Trainer starts, to their number on the node.
inline constexpr const char* kSelfLaunched = "LOCKSTEP_LOCAL_WORLD_SIZE";

/// A launcher was detected, but one of the variables that it always sets is missing.
class IncompleteLaunchError : public MisconfigurationError {
 public:
  using MisconfigurationError::MisconfigurationError;
};

bool all_set(const Machine& machine, std::initializer_list<const char*> names);

/// Each reads the first of `names` that is set. An index starts at 0, and a count at 1.
std::optional<int> read_index(const Machine& machine, std::initializer_list<const char*> names);
std::optional<int> read_count(const Machine& machine, std::initializer_list<const char*> names);

/// As above, but throws IncompleteLaunchError if the variable is unset.
int require_index(const Machine& machine, const char* name, std::string_view launcher);
int require_count(const Machine& machine, const char* name, std::string_view launcher);

/// MASTER_ADDR and MASTER_PORT.
std::optional<std::string> read_main_address(const Machine& machine);
std::optional<int> read_main_port(const Machine& machine);

[[noreturn]] void refuse_variable(std::string_view name, std::string_view value,
                                  std::string_view expected);

}  // namespace lockstep::internal
