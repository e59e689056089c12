#include "lockstep/testing/internal/pool_keeper.h"

#include <bit>
#include <filesystem>

#include <ATen/Context.h>
#include <c10/core/DeviceGuard.h>

#include "lockstep/framework/state/internal/archive.h"
#include "lockstep/framework/state/pickle.h"
#include "lockstep/mocks/process/internal/stand_in.h"
#include "lockstep/mocks/process/internal/supervised_process.h"

namespace lockstep::test::internal {
namespace {

using Assignment = std::pair<uintptr_t, std::string>;

class Keeper {
 public:
  Keeper(Channel& owner, int size) : owner_(owner), values_(size), workers_(size) {}

  /// For a worker's stand-in: hands in a result, and waits with the others for the next task.
  Assignment exchange(SimulatedProcess& worker, int rank, const std::string& value) {
    Scheduler& scheduler = worker.world().scheduler;
    workers_[rank] = &worker;
    values_[rank] = value;
    worker.record.finished = true;  // As a diagnosis should show it, if another rank hangs.
    if (++idle_ < workers_.size()) {
      scheduler.block(Time::max());
    } else {
      if (order_.task != 0) answer(worker.world());
      order_ = unpack<Order>(owner_.receive().value_or(pack(Order())));
      idle_ = 0;
      for (SimulatedProcess* each : workers_) {
        each->record.finished = false;
        scheduler.wake(*each);
      }
    }
    return {order_.task, order_.task != 0 ? order_.arguments[rank] : ""};
  }

 private:
  void answer(World& world) {
    Answer answer{.message = "completed: the task ended normally on every rank",
                  .values = values_,
                  .assertions = std::exchange(world.assertions, {}),
                  .reusable = world.judge.groups_made() == 1};
    for (SimulatedProcess* worker : workers_) {
      answer.outputs.push_back(std::exchange(worker->record.output, {}));
    }
    for (const auto& entry :
         std::filesystem::directory_iterator(world.surroundings.working_directory)) {
      std::filesystem::remove_all(entry);
    }
    owner_.send(pack(answer));
  }

  Channel& owner_;
  Order order_;
  std::vector<std::string> values_;
  std::vector<SimulatedProcess*> workers_;
  size_t idle_ = 0;
};

// It has a meaning only in a keeper's own process.
std::vector<Assertion> last_assertions;

void work(const Communicator& ranks, uint64_t seed) {
  SupervisedProcess& process = SupervisedProcess::current();
  const Variables env = current_variables();
  const caffe2::TypeMeta dtype = c10::get_default_dtype();
  for (std::string value;;) {
    const auto [task, argument] =
        unpack<Assignment>(process.ask(message::AwaitTask{ranks.rank(), value}));
    if (task == 0) return;

    ProcessGlobals::replace_env(env);
    c10::set_default_dtype(dtype);
    at::manual_seed(seed + ranks.rank());
    process.record.cut_off = false;
    const at::AutoGradMode gradients(true);
    const c10::DeviceGuard device(ranks.device());
    value = bytes_of_value(std::bit_cast<Pool::Task>(task)(ranks, value_in(argument)));
    process.finish_calls();
  }
}

}  // namespace

std::string bytes_of_value(const c10::IValue& value) {
  return value.isNone() ? "" : to_bytes(value);
}

c10::IValue value_in(std::string_view bytes) {
  return bytes.empty() ? c10::IValue() : lockstep::internal::read_archive(bytes);
}

void keep_pool(Channel& owner, const RanksOptions& options) {
  assertion_hooks.report = [](const Assertion& each) { last_assertions.push_back(each); };
  Keeper keeper(owner, options.world_size);
  StandIn::next_task = [&](SimulatedProcess& worker, const message::AwaitTask& done) {
    return pack(keeper.exchange(worker, done.rank, done.result));
  };
  const Report report =
      run_ranks(options, [&](const Communicator& ranks) { work(ranks, options.seed); });
  Answer answer{
      .outcome = report.outcome, .message = report.message, .assertions = last_assertions};
  for (const RankReport& rank : report.ranks) answer.outputs.push_back(rank.output);
  if (report.outcome == Outcome::kCompleted) {
    answer.outcome = Outcome::kCrashed;
    answer.message = "crashed: a worker of the pool exited in the middle of its task.";
  }
  owner.send(pack(answer));
}

}  // namespace lockstep::test::internal
