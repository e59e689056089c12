#include "lockstep/testing/seed.h"

#include <cstdlib>

#include "lockstep/framework/internal/require.h"
#include "lockstep/framework/internal/text.h"

namespace lockstep::test {

uint64_t default_seed() {
  const char* text = std::getenv("LOCKSTEP_SEED");
  if (text == nullptr || *text == '\0') return 0;
  const int64_t seed = lockstep::internal::parse_integer<int64_t>(text).value_or(-1);
  lockstep::internal::require(seed >= 0, "LOCKSTEP_SEED", text, "a whole number from 0 up");
  return seed;
}

}  // namespace lockstep::test
