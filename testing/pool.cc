#include "lockstep/testing/pool.h"

#include <bit>

#include <fmt/format.h>

#include "lockstep/framework/internal/require.h"
#include "lockstep/mocks/process/processes.h"
#include "lockstep/testing/internal/pool_keeper.h"

namespace lockstep::test {

using internal::Answer;
using internal::Order;

Pool::Pool(RanksOptions options) : options_(std::move(options)) {
  lockstep::internal::require(options_.world_size >= 1 && options_.world_size <= kMaxRealProcesses,
                              "world_size", options_.world_size,
                              fmt::format("from 1 to {}", kMaxRealProcesses));
  if (options_.mode == RunMode::kSim) options_.mode = RunMode::kProcess;
}

Pool::~Pool() { stop(); }

void Pool::stop() {
  if (!keeper_) return;
  keeper_->channel().send(internal::pack(Order()));
  keeper_->wait();
  keeper_.reset();
}

PoolResult Pool::map(Task task, const std::vector<c10::IValue>& arguments) {
  if (task == nullptr) throw MisconfigurationError("A pool was given a null task.");
  if (!arguments.empty() && std::ssize(arguments) != options_.world_size) {
    throw MisconfigurationError(fmt::format("A pool of {} ranks was given {} arguments.",
                                            options_.world_size, arguments.size()));
  }
  Order order{.task = std::bit_cast<uintptr_t>(task)};
  for (int rank = 0; rank < options_.world_size; ++rank) {
    order.arguments.push_back(arguments.empty() ? "" : internal::bytes_of_value(arguments[rank]));
  }
  if (keeper_ && keeper_->channel().ready()) stop();  // It has died since the last task.
  if (!keeper_) {
    keeper_ = std::make_unique<internal::Fork>(
        [this](internal::Channel& owner) { internal::keep_pool(owner, options_); },
        internal::Fork::Options{.ends_with_parent = true});
    ++starts_;
  }
  keeper_->channel().send(internal::pack(order));
  const std::optional<std::string> message = keeper_->channel().receive();
  const Answer answer =
      message ? internal::unpack<Answer>(*message)
              : Answer{Outcome::kCrashed, fmt::format("crashed: the pool's own process {}.",
                                                      keeper_->wait().describe())};
  if (!answer.reusable) stop();

  for (const internal::Assertion& each : answer.assertions) internal::assertion_hooks.report(each);
  PoolResult result{{.seed = options_.seed,
                     .outcome = answer.outcome,
                     .message = answer.message,
                     .world_size = options_.world_size}};
  for (const std::string& output : answer.outputs) {
    result.ranks.push_back({.rank = static_cast<int>(result.ranks.size()), .output = output});
  }
  for (const std::string& value : answer.values) result.values.push_back(internal::value_in(value));
  return result;
}

PoolResult Pool::run(void (*body)(const Communicator&)) {
  // The workers are forks of this program, so a function has the same address there.
  return map(
      [](const Communicator& ranks, const c10::IValue& address) {
        std::bit_cast<decltype(body)>(address.toInt())(ranks);
        return c10::IValue();
      },
      std::vector<c10::IValue>(options_.world_size, std::bit_cast<int64_t>(body)));
}

}  // namespace lockstep::test
