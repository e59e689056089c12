// What the backends of all modes do with a call before it meets its partners: hold it to the rules,
// note it in the process's record, and give it its place on a stream.
#pragma once

#include <chrono>
#include <map>
#include <optional>

#include "lockstep/mocks/internal/judge/request.h"
#include "lockstep/mocks/internal/rank/queued_work.h"
#include "lockstep/mocks/internal/rank/rank.h"
#include "lockstep/mocks/internal/rank/rules.h"

namespace lockstep::test::internal {

class RecordingBackend : public CallBackend {
 public:
  using Ptr = c10::intrusive_ptr<RecordingBackend>;

  RecordingBackend(int id, Rules rules, int rank, int size, std::chrono::milliseconds timeout);

  const std::string getBackendName() const override {
    return rules_ == Rules::kNccl ? "nccl" : "gloo";
  }
  void setTimeout(std::chrono::milliseconds timeout) override { timeout_ = timeout; }

  bool supportsCoalescing() const override { return rules_ == Rules::kNccl; }
  void startCoalescing() override;
  WorkPtr endCoalescing() override;

  /// This rank's backend onto a subgroup in which it has `rank`.
  virtual Ptr subgroup(const std::vector<int>& ranks, int rank, Rules rules) = 0;

  int id() const { return id_; }
  Rules rules() const { return rules_; }
  std::chrono::milliseconds timeout() const { return timeout_; }

 protected:
  bool has_blocking_wait() const { return blocking_wait_; }

  struct Described {
    Call call;
    Request request;
  };

  WorkPtr start(std::span<Call> calls) override;

 private:
  /// The rank that is calling. Throws if it may not.
  virtual Rank& caller() = 0;
  /// Tells the judge of calls that start together. Tensors on virtual GPUs come as CPU aliases.
  virtual PostedCalls post(std::span<Described> calls, std::chrono::milliseconds timeout) = 0;

  /// Throws for a call that the real backend would refuse.
  Request describe(const Call& call, Rank& process);
  /// The device on which a call runs. For a barrier, NCCL may have to guess.
  at::Device device_of(const Call& call, const Rank& process) const;

  WorkPtr launch(std::span<Described> calls, Rank& process);
  gpu_internal::Stream& choose_stream(std::span<Described> calls, gpu_internal::Process& gpus);
  QueuedWork::Waits how_to_wait(const CallSummary& call) const;
  bool is_worth_watching(const CallSummary& call);

  const int id_;
  const Rules rules_;
  const bool blocking_wait_;
  std::chrono::milliseconds timeout_;
  std::optional<at::Device> last_gpu_;
  /// Between startCoalescing and endCoalescing.
  std::optional<std::vector<Described>> batch_;
  /// The stream of each NCCL communicator, by GPU and peer. The peer is -1 for the whole group's.
  std::map<std::pair<int, int>, gpu_internal::Stream*> communicators_;
  /// The collectives that a barrier of Gloo's waits for.
  gpu_internal::Mark under_way_;
  std::pair<const char*, bool> last_file_{nullptr, false};  ///< And whether it is Lockstep's.
};

}  // namespace lockstep::test::internal
