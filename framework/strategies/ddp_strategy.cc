#include "lockstep/framework/strategies/ddp_strategy.h"

namespace lockstep {

void DdpStrategy::wrap(const Optimizers& optimizers, CallSite site) {
  ddp_.emplace(module(), communicator(),
               DdpOptions{.find_unused_parameters = options().find_unused_parameters,
                          .bucket_cap_mb = options().bucket_cap_mb},
               site);
  Strategy::wrap(optimizers, site);
}

void DdpStrategy::release(bool failed) {
  ddp_.reset();
  Strategy::release(failed);
}

void DdpStrategy::backward(const at::Tensor& loss, const BackwardOptions& options, CallSite site) {
  if (options.reduce) {
    ddp_->backward(loss, options.retain_graph, site);
  } else if (loss.defined() && loss.requires_grad()) {
    loss.backward({}, options.retain_graph);
  }
}

void DdpStrategy::shadow_batch(bool reduce, CallSite site) {
  if (reduce) ddp_->reduce_gradients(site);
}

}  // namespace lockstep
