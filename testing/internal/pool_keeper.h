// A pool's workers are one long run in process mode. The keeper is the fork in which that run goes
// on, which leaves the test's own process free for other runs.
#pragma once

#include "lockstep/mocks/process/internal/fork.h"
#include "lockstep/mocks/process/internal/messages.h"
#include "lockstep/testing/pool.h"

namespace lockstep::test::internal {

struct Order {
  uintptr_t task = 0;  ///< A Pool::Task, whose address is the same in a fork. 0 ends the workers.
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

/// An argument or a result as it travels. None, the usual one, is no bytes.
std::string bytes_of_value(const c10::IValue& value);
c10::IValue value_in(std::string_view bytes);

/// Answers each order from `owner`, until one is empty or fails.
void keep_pool(Channel& owner, const RanksOptions& options);

}  // namespace lockstep::test::internal
