#include "lockstep/mocks/process/mode.h"

#include <algorithm>
#include <array>
#include <cstdlib>
#include <utility>

#include <fmt/format.h>

#include "lockstep/framework/errors.h"
#include "lockstep/framework/internal/text.h"

namespace lockstep::test {
namespace {

constexpr std::array<std::string_view, 3> kNames = {"sim", "process", "gpu"};

const ScopedMode* innermost = nullptr;

}  // namespace

std::string_view to_string(RunMode mode) { return kNames.at(static_cast<size_t>(mode)); }

std::ostream& operator<<(std::ostream& out, RunMode mode) { return out << to_string(mode); }

RunMode parse_mode(std::string_view text) {
  const auto* const found =
      std::ranges::find(kNames, lockstep::internal::lower_case(lockstep::internal::trim(text)));
  if (found == kNames.end()) {
    throw MisconfigurationError(
        fmt::format("There is no mode \"{}\". Use sim, process or gpu.", text));
  }
  return static_cast<RunMode>(found - kNames.begin());
}

RunMode default_mode() {
  if (innermost != nullptr) return innermost->mode_;
  const char* name = std::getenv("LOCKSTEP_MODE");
  return name != nullptr && *name != '\0' ? parse_mode(name) : RunMode::kSim;
}

ScopedMode::ScopedMode(RunMode mode) : mode_(mode), outer_(std::exchange(innermost, this)) {}

ScopedMode::~ScopedMode() { innermost = outer_; }

}  // namespace lockstep::test
