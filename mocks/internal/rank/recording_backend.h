// What the backends of all modes do with a call before it meets its partners: hold it to the rules,
// and note it in the process's record.
#pragma once

#include <chrono>
#include <optional>

#include "lockstep/mocks/internal/judge/group.h"
#include "lockstep/mocks/internal/rank/rank.h"
#include "lockstep/mocks/internal/rank/rules.h"

namespace lockstep::test::internal {

/// The judge cannot see a wait on an unfinished future, so a future is made only of a finished
/// call.
class RecordedWork : public c10d::Work {
 public:
  RecordedWork(int rank, std::vector<at::Tensor> outputs)
      : c10d::Work(rank), outputs_(std::move(outputs)) {}

  bool isSuccess() const override { return !exception(); }
  std::vector<at::Tensor> result() override { return outputs_; }
  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override {
    wait(kNoTimeout);
    auto future = c10::make_intrusive<c10::ivalue::Future>(c10::ListType::ofTensors());
    future->markCompleted(outputs_);
    return future;
  }

 private:
  std::vector<at::Tensor> outputs_;
};

class RecordingBackend : public CallBackend {
 public:
  using Ptr = c10::intrusive_ptr<RecordingBackend>;

  RecordingBackend(int id, Rules rules, int rank, int size, std::chrono::milliseconds timeout)
      : CallBackend(rank, size), id_(id), rules_(rules), timeout_(timeout) {}

  const std::string getBackendName() const override {
    return rules_ == Rules::kNccl ? "nccl" : "gloo";
  }
  void setTimeout(std::chrono::milliseconds timeout) override { timeout_ = timeout; }

  /// This rank's backend onto a subgroup in which it has `rank`.
  virtual Ptr subgroup(const std::vector<int>& ranks, int rank, Rules rules) = 0;

  int id() const { return id_; }
  Rules rules() const { return rules_; }
  std::chrono::milliseconds timeout() const { return timeout_; }

 protected:
  /// Fills in the request. Throws for a call that the real backend would refuse.
  void describe(const Call& call, Rank& process, Request& request);
  std::chrono::milliseconds timeout_of(const Call& call) const {
    return call.timeout == c10d::kUnsetTimeout ? timeout_ : call.timeout;
  }

 private:
  /// The device on which a call runs. For a barrier, NCCL may have to guess.
  at::Device device_of(const Call& call, const Rank& process) const;

  const int id_;
  const Rules rules_;
  std::chrono::milliseconds timeout_;
  std::optional<at::Device> last_gpu_;
};

}  // namespace lockstep::test::internal
