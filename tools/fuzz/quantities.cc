// A size or a duration is never negative, and reads the same once it is written out plainly.

#include <fmt/format.h>

#include "lockstep/scenarios/internal/units.h"
#include "lockstep/tools/fuzz/fuzzer.h"

void lockstep::fuzzing::fuzz(const std::string& text) {
  using test::internal::parse_bytes;
  using test::internal::parse_seconds;
  if (const auto bytes = parse_bytes(text)) {
    expect(*bytes >= 0 && parse_bytes(fmt::format("{}", *bytes)) == bytes);
  }
  if (const auto seconds = parse_seconds(text)) {
    expect(*seconds >= 0 && parse_seconds(fmt::format("{} s", *seconds)) == seconds);
  }
}
