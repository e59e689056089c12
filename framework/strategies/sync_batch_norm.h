// Makes batch norm take its statistics from the batches of all ranks. The Trainer's sync_batchnorm
// option puts one around each training step. In a loop of your own:
//
//   const ScopedSyncBatchNorm synced(ranks);
//   loss = loss_of(model->forward(x));   // With plain torch::nn::BatchNorm layers.
#pragma once

#include "lockstep/framework/collectives/communicator.h"
#include "lockstep/framework/internal/inherited.h"

namespace lockstep {

/// Applies to every batch norm in training mode that the calling thread runs, and to its backward
/// pass, whenever that comes. All ranks must run the same ones. Their batches may differ in size,
/// and may be empty.
class ScopedSyncBatchNorm {
 public:
  explicit ScopedSyncBatchNorm(const Communicator& ranks);
  ScopedSyncBatchNorm(const ScopedSyncBatchNorm&) = delete;
  ScopedSyncBatchNorm& operator=(const ScopedSyncBatchNorm&) = delete;

 private:
  c10::intrusive_ptr<c10d::ProcessGroup> group_;  ///< Null for one rank.
  internal::Inherited<const c10::intrusive_ptr<c10d::ProcessGroup>> scope_;
};

}  // namespace lockstep
