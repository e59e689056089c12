// Averages a module's gradients across ranks while its backward pass runs. It needs no Trainer:
//
//   DistributedDataParallel ddp(*model, ranks);
//   for (...) {
//     ddp.broadcast_buffers();
//     optimizer.zero_grad();
//     ddp.backward(loss_of(model->forward(x)));   // In place of loss.backward().
//     optimizer.step();
//   }
#pragma once

#include <memory>

#include <torch/nn/module.h>

#include "lockstep/framework/collectives/communicator.h"

namespace lockstep {

struct DdpOptions {
  /// Allows a backward pass that leaves some parameters without a gradient. It costs a walk of the
  /// graph and one more collective per step.
  bool find_unused_parameters = false;
  double bucket_cap_mb = 25;
};

/// Every rank must make the same calls. The module must outlive this, and stay on its device.
class DistributedDataParallel {
 public:
  /// Checks that all ranks built the same model, and gives them rank 0's parameters and buffers.
  DistributedDataParallel(torch::nn::Module& module, Communicator ranks,
                          const DdpOptions& options = {},
                          CallSite site = std::source_location::current());
  DistributedDataParallel(const DistributedDataParallel&) = delete;
  DistributedDataParallel& operator=(const DistributedDataParallel&) = delete;
  ~DistributedDataParallel();

  /// Gives every rank the buffers of rank 0, such as batch norm's running statistics.
  void broadcast_buffers(CallSite site = std::source_location::current());

  /// Adds the gradients of `loss` to those that are there, and averages the sums. To accumulate
  /// without communication, call loss.backward() itself for all but a step's last batch. Throws
  /// Error, naming them, if parameters are unused and that is not allowed.
  void backward(const at::Tensor& loss, bool retain_graph = false,
                CallSite site = std::source_location::current());

  /// Pairs with the other ranks' backward(), and contributes the gradients that are there, or
  /// zeros.
  void reduce_gradients(CallSite site = std::source_location::current());

 private:
  class Reducer;

  torch::nn::Module& module_;
  Communicator ranks_;
  DdpOptions options_;
  bool has_buffers_;
  std::unique_ptr<Reducer> reducer_;  ///< Null without a process group or a parameter to train.
};

}  // namespace lockstep
