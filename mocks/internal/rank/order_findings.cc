#include "lockstep/mocks/internal/rank/order_findings.h"

#include <algorithm>

#include <fmt/format.h>

#include "lockstep/mocks/internal/rank/caller.h"

namespace lockstep::test::internal {
namespace {

using gpu_internal::Race;

std::string name_and_place(const Race::Side& side) {
  const std::string place = describe_stack(side.stack);
  if (place.empty()) return side.name;
  return fmt::format("{} {}{}", side.name, place.starts_with("in ") ? "" : "at ", place);
}

std::string_view cure_of(const Race& race) {
  if (race.reuses_memory) {
    return "Call record_stream on that tensor with the stream that uses it, or keep the tensor "
           "until its own stream has waited for that one.";
  }
  if (race.earlier.is_collective)
    return "Call wait() on it first, on the stream that uses the tensor.";
  if (race.later.on_host || race.later.is_collective) {
    return race.later.on_host
               ? "Synchronize with the copy first: with its stream, or with an event "
                 "recorded after it."
               : "A collective waits only for the current stream, so make that one "
                 "wait for the other first.";
  }
  return "Make this stream wait for an event that the other records afterwards.";
}

std::string describe_race(const Race& race) {
  const char* still = race.earlier.writes ? "writing" : "reading";
  const std::string earlier = name_and_place(race.earlier);
  const std::string later = name_and_place(race.later);
  if (race.reuses_memory) {
    return fmt::format(
        "{} may be given the memory of a freed tensor that {} is still {} on another stream. {}",
        later, earlier, still, cure_of(race));
  }
  const bool on_a_stream = !race.earlier.is_collective && !race.later.on_host;
  return fmt::format("{} {} memory that {} may still be {}{}. {}", later,
                     race.later.writes ? "writes" : "reads", earlier, still,
                     on_a_stream ? " on another stream" : "", cure_of(race));
}

}  // namespace

void warn_of_races(std::span<const Race> races, std::vector<Warning>& warnings) {
  constexpr const char* kCode = "unordered_access";
  for (const Race& race : races) {
    Race placeless = race;
    placeless.earlier.stack = {};
    const std::string message = describe_race(race);
    std::erase_if(warnings, [&, vaguer = describe_race(placeless)](const Warning& each) {
      return each.code == kCode && (each.message == vaguer || each.message == message);
    });
    warnings.push_back({kCode, message});
  }
}

Warning describe_pending(std::span<const gpu_internal::DeferredPtr> calls) {
  return {
      "pending_at_exit",
      fmt::format("The process ended without waiting for {}{}. Its exit can cut such a call off "
                  "while other ranks still need it. Call wait() on every call that is started.",
                  calls.front()->describe(),
                  calls.size() > 1 ? fmt::format(" and {} more", calls.size() - 1) : "")};
}

}  // namespace lockstep::test::internal
