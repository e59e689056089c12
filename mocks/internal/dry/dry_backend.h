// A process group of a dry run. A collective on GPUs takes its place on a stream and on the tape.
#pragma once

#include "lockstep/mocks/internal/dry/dry_gpus.h"
#include "lockstep/mocks/internal/dry/exchange.h"

namespace lockstep::test::internal {

class DryBackend final : public CallBackend {
 public:
  DryBackend(std::string name, int rank, Exchange::Group& group, Exchange& exchange, DryGpus& gpus)
      : CallBackend(rank, static_cast<int>(group.world_ranks.size())),
        name_(std::move(name)),
        group_(group),
        exchange_(exchange),
        gpus_(gpus) {}

  const std::string getBackendName() const override { return name_; }
  const Exchange::Group& group() const { return group_; }

 private:
  class Work;

  WorkPtr start(std::span<Call> calls) override;
  gpu_internal::Stream& stream_for(const Call& call, gpu_internal::Context& gpu);
  TapedCollective describe(const Call& call);

  std::string name_;
  Exchange::Group& group_;
  Exchange& exchange_;
  DryGpus& gpus_;
  /// The stream of each NCCL communicator, by peer. That is -1 for the whole group's.
  std::map<int, gpu_internal::Stream*> communicators_;
};

}  // namespace lockstep::test::internal
