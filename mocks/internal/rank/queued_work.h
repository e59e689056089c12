// The c10d::Work of the harness's backends: what wait() and its kin order, and whom they hold.
#pragma once

#include <torch/csrc/distributed/c10d/Work.hpp>

#include "lockstep/mocks/gpu/internal/process.h"
#include "lockstep/mocks/internal/rank/posted_call.h"

namespace lockstep::test::internal {

class QueuedWork final : public c10d::Work {
 public:
  enum class Waits {
    kStream,         ///< NCCL: the current stream waits, and the host goes on.
    kStreamAndHost,  ///< NCCL's barrier: the host then waits for the current stream.
    kHost,           ///< Gloo, and NCCL in blocking mode.
    kHardware,       ///< On real GPUs, where the real Work orders the stream.
  };

  /// Calls that were started together.
  struct Launch {
    std::shared_ptr<gpu_internal::Process> process;
    Waits waits = Waits::kHost;
    at::Device device = at::kCPU;
    gpu_internal::Stream* stream = nullptr;
    gpu_internal::Mark end;
    PostedCalls calls;  ///< None for a call inside a batch, whose own Work counts for nothing.
    std::vector<at::Tensor> outputs;
    /// Kept from the allocator until wait().
    std::vector<at::Tensor> held;
  };

  QueuedWork(int rank, Launch launch) : c10d::Work(rank), launch_(std::move(launch)) {}
  ~QueuedWork() override;

  bool wait(std::chrono::milliseconds timeout) override;
  void synchronize() override;
  void blockCurrentStream() override { synchronize(); }
  bool isCompleted() override;
  bool isSuccess() const override { return !exception(); }
  std::exception_ptr exception() const override;
  int sourceRank() const override {
    return launch_.calls.empty() ? -1 : launch_.calls[0]->source();
  }
  std::vector<at::Tensor> result() override { return launch_.outputs; }
  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override;

 private:
  Launch launch_;
  bool was_asked_ = false;
};

}  // namespace lockstep::test::internal
