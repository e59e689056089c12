// A pool's workers are one long run in process mode. The keeper is the fork in which that run goes
// on, which leaves the test's own process free for other runs.
#pragma once

#include "lockstep/mocks/process/internal/fork.h"
#include "lockstep/mocks/process/internal/messages.h"
#include "lockstep/testing/pool.h"

namespace lockstep::test::internal {

struct Order {
  Pool::Task task = nullptr;  ///< Null ends the workers.
  std::vector<std::string> arguments;
};

struct Answer {
  Outcome outcome = Outcome::kCompleted;
  std::string message;
  std::vector<std::string> values;
  std::vector<std::string> outputs;
  std::vector<Assertion> assertions;
  bool reusable = false;  ///< The workers can take another task.
};

inline auto fields(Order& order, Wire /*tag*/) { return std::tie(order.task, order.arguments); }

inline auto fields(Answer& answer, Wire /*tag*/) {
  auto& [a, b, c, d, e, f] = answer;
  return std::tie(a, b, c, d, e, f);
}

/// Answers each order from `owner`, until one is empty or fails.
void keep_pool(Channel& owner, const RanksOptions& options);

}  // namespace lockstep::test::internal
