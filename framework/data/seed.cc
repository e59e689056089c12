#include "lockstep/framework/data/seed.h"

#include <charconv>

#include <ATen/Context.h>
#include <fmt/format.h>

#include "lockstep/framework/data/internal/global_seed.h"
#include "lockstep/framework/errors.h"
#include "lockstep/framework/host/host.h"

namespace lockstep {
namespace {

// In the environment, it is per process in a simulation too, and relaunched ranks inherit it.
constexpr const char* kSeedVariable = "LOCKSTEP_GLOBAL_SEED";

}  // namespace

void seed_everything(uint64_t seed) {
  at::manual_seed(seed);
  current_host().set_env(kSeedVariable, std::to_string(seed));
}

uint64_t internal::global_seed() {
  const std::string text = current_host().env(kSeedVariable).value_or("0");
  uint64_t seed = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), seed);
  if (error != std::errc() || end != text.data() + text.size()) {
    throw MisconfigurationError(fmt::format("{}=\"{}\" is not a seed.", kSeedVariable, text));
  }
  return seed;
}

}  // namespace lockstep
