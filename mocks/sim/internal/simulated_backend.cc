#include "lockstep/mocks/sim/internal/simulated_backend.h"

#include <algorithm>

#include "lockstep/framework/errors.h"

namespace lockstep::test::internal {
namespace {

class SimulatedWork final : public c10d::Work {
 public:
  SimulatedWork(std::shared_ptr<Request> request, std::vector<at::Tensor> outputs)
      : c10d::Work(request->rank), request_(std::move(request)), outputs_(std::move(outputs)) {}

  bool wait(std::chrono::milliseconds timeout) override {
    if (!request_->done) {
      Process& process = Process::current();
      if (timeout != kNoTimeout) request_->deadline = process.world().scheduler.now() + timeout;
      process.wait_for(*request_);
    }
    if (request_->error) std::rethrow_exception(request_->error);
    return true;
  }

  // A loop that polls must let the other ranks run, and must reach its timeout if they never come.
  bool isCompleted() override {
    if (request_->done) return true;
    Process& process = Process::current();
    Scheduler& scheduler = process.world().scheduler;
    if (scheduler.now() >= request_->deadline) {
      process.wait_for(*request_);
    } else {
      scheduler.sleep_for(poll_interval_);
      poll_interval_ = std::min<Time>(2 * poll_interval_, std::chrono::seconds(1));
    }
    return request_->done;
  }

  bool isSuccess() const override { return !request_->error; }
  std::exception_ptr exception() const override { return request_->error; }
  int sourceRank() const override { return request_->source; }
  std::vector<at::Tensor> result() override { return outputs_; }

  // Waiting on an unfinished future would block the thread with the baton still in its hand.
  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override {
    wait(kNoTimeout);
    auto future = c10::make_intrusive<c10::ivalue::Future>(c10::ListType::ofTensors());
    future->markCompleted(outputs_);
    return future;
  }

 private:
  std::shared_ptr<Request> request_;
  std::vector<at::Tensor> outputs_;
  Time poll_interval_ = std::chrono::microseconds(1);
};

}  // namespace

SimulatedBackend::SimulatedBackend(std::shared_ptr<Group> group, int rank,
                                   std::chrono::milliseconds timeout)
    : RecordingBackend(group->id(), group->rules(), rank, group->size(), timeout),
      group_(std::move(group)),
      owner_(&Process::current()) {}

c10::intrusive_ptr<SimulatedBackend> SimulatedBackend::subgroup(const std::vector<int>& ranks,
                                                                int rank, Rules rules) {
  return c10::make_intrusive<SimulatedBackend>(
      group_->subgroup(ranks, rules, subgroups_made_[ranks]++), rank, timeout());
}

CallBackend::WorkPtr SimulatedBackend::start(Call call) {
  Process& process = Process::current();
  if (&process != owner_) {
    throw Error(
        "This process group belongs to another rank. Simulated ranks share globals and "
        "captured variables, so keep each rank's group in a local variable.");
  }
  Scheduler& scheduler = process.world().scheduler;
  auto request = std::make_shared<Request>();
  request->rank = rank_;
  auto work = c10::make_intrusive<SimulatedWork>(request, call.outputs);
  if (!scheduler.check_alive()) {
    request->done = true;
    return work;
  }
  describe(call, process, *request);
  request->deadline = scheduler.now() + timeout_of(call);
  request->call = std::move(call);
  process.track(request);
  group_->post(request);
  return work;
}

}  // namespace lockstep::test::internal
