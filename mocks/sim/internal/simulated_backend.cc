#include "lockstep/mocks/sim/internal/simulated_backend.h"

#include <fmt/format.h>

#include "lockstep/framework/errors.h"
#include "lockstep/mocks/sim/internal/collectives.h"

namespace lockstep::test::internal {
namespace {

class SimulatedCall final : public PostedCall {
 public:
  SimulatedCall(std::shared_ptr<Pending> pending, Rules rules, const Rank& owner)
      : PostedCall(pending->summary, rules), pending_(std::move(pending)), owner_(&owner) {}

  bool settled() const override { return pending_->done && (!pending_->error || thrown_); }
  void wait(const Waiting& how) override {
    if (!pending_->done) owner().wait_for(*pending_, how);
    thrown_ = pending_->done;
    if (pending_->error) std::rethrow_exception(pending_->error);
  }
  void poll() override {
    if (!pending_->done) owner().poll(*pending_);
  }
  std::exception_ptr error() const override { return pending_->error; }
  int source() const override { return pending_->source; }

 private:
  SimulatedProcess& owner() const {
    if (Scheduler::current() == nullptr || &Rank::current() != owner_) {
      throw Error(fmt::format(
          "This thread needs the result of {}, but only the rank's own thread can wait for other "
          "ranks. Synchronize there before handing the tensor over.",
          describe()));
    }
    return SimulatedProcess::current();
  }

  std::shared_ptr<Pending> pending_;
  const Rank* owner_;
  bool thrown_ = false;
};

}  // namespace

Rank& SimulatedBackend::caller() {
  Rank& process = Rank::current();
  if (&process != owner_) {
    throw Error(
        "This process group belongs to another rank. Simulated ranks share globals and "
        "captured variables, so keep each rank's group in a local variable.");
  }
  return process;
}

PostedCalls SimulatedBackend::post(std::span<Described> calls, std::chrono::milliseconds timeout) {
  SimulatedProcess& process = SimulatedProcess::current();
  PostedCalls posted;
  for (auto& [call, request] : calls) {
    const auto pending = std::make_shared<Pending>(Pending{std::move(request), std::move(call)});
    posted.push_back(std::make_shared<SimulatedCall>(pending, rules(), process));
    post_call(process, *group_, pending, timeout);
  }
  return posted;
}

}  // namespace lockstep::test::internal
