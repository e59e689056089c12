// "dp": one process splits each batch over its GPUs. "ddp2": the same, with DDP between processes.
#pragma once

#include <deque>

#include "lockstep/framework/module/internal/attachment.h"
#include "lockstep/framework/strategies/ddp_strategy.h"

namespace lockstep::internal {

/// The module runs the first part of each batch, and replicas run the others. Losses and logged
/// values are taken to be means, and are weighted by the size of their part.
class InProcessStrategy : public DdpStrategy {
 public:
  using DdpStrategy::DdpStrategy;

  void place(Module& module) override;
  void wrap(const Optimizers& optimizers, CallSite site) override;
  void release(bool failed) override;
  at::Tensor training_step(const Batch& batch, int64_t index) override;
  void backward(const at::Tensor& loss, const BackwardOptions& options, CallSite site) override;
  Batch evaluation_step(const Step& step, const Batch& batch) override;

 private:
  struct Replica {
    std::shared_ptr<Module> module;
    at::Device device;
  };

  void update(const Replica& replica) const;
  /// Calls `step` on each part of the batch that is not empty, with its module.
  void run_parts(const Batch& batch, const std::function<void(Module&, const Batch&)>& step);

  std::vector<Replica> replicas_;
  std::deque<Attachment> attachments_;
};

}  // namespace lockstep::internal
