#include "lockstep/mocks/sim/internal/simulated_backend.h"

#include "lockstep/framework/errors.h"
#include "lockstep/mocks/sim/internal/collectives.h"

namespace lockstep::test::internal {
namespace {

class SimulatedWork final : public RecordedWork {
 public:
  SimulatedWork(int rank, std::shared_ptr<Pending> request, std::vector<at::Tensor> outputs)
      : RecordedWork(rank, std::move(outputs)), request_(std::move(request)) {}

  bool wait(std::chrono::milliseconds timeout) override {
    if (!request_->done) SimulatedProcess::current().wait_for(*request_, timeout);
    if (request_->error) std::rethrow_exception(request_->error);
    return true;
  }
  bool isCompleted() override {
    if (!request_->done) SimulatedProcess::current().poll(*request_);
    return request_->done;
  }
  std::exception_ptr exception() const override { return request_->error; }
  int sourceRank() const override { return request_->source; }

 private:
  std::shared_ptr<Pending> request_;
};

}  // namespace

CallBackend::WorkPtr SimulatedBackend::start(Call call) {
  SimulatedProcess& process = SimulatedProcess::current();
  if (&process != owner_) {
    throw Error(
        "This process group belongs to another rank. Simulated ranks share globals and "
        "captured variables, so keep each rank's group in a local variable.");
  }
  Scheduler& scheduler = process.world().scheduler;
  auto request = std::make_shared<Pending>();
  auto work = c10::make_intrusive<SimulatedWork>(rank_, request, call.outputs);
  if (!scheduler.check_alive()) {
    request->done = true;
    return work;
  }
  describe(call, process, *request);
  request->deadline = scheduler.now() + timeout_of(call);
  request->call = std::move(call);
  post_call(process, *group_, request);
  return work;
}

}  // namespace lockstep::test::internal
