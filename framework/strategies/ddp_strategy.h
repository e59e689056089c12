// "ddp": a process and a whole copy of the module for each device, with averaged gradients.
#pragma once

#include <optional>

#include "lockstep/framework/strategies/distributed_data_parallel.h"
#include "lockstep/framework/strategies/strategy.h"

namespace lockstep {

class DdpStrategy : public Strategy {
 public:
  using Strategy::Strategy;
  StrategyKind kind() const override { return {"ddp", Launching::kRelaunch, Replication::kDdp}; }

  void wrap(const Optimizers& optimizers, CallSite site) override;
  void release(bool failed) override;
  void begin_step(CallSite site) override { ddp_->broadcast_buffers(site); }
  void backward(const at::Tensor& loss, const BackwardOptions& options, CallSite site) override;
  void shadow_batch(bool reduce, CallSite site) override;
  /// Gives all ranks the same buffers, so that a sample's result does not depend on who gets it.
  void begin_evaluation() override { share_buffers({}); }

 private:
  std::optional<DistributedDataParallel> ddp_;
};

}  // namespace lockstep
