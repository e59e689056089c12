// Parameters of which each rank owns a slice, and the two collectives that go with that.
#pragma once

#include <string>
#include <vector>

#include "lockstep/framework/collectives/communicator.h"

namespace lockstep::internal {

/// This rank's part of a tensor's elements: equal runs in rank order, of which the last may be
/// short or empty. A view, if the tensor is contiguous.
at::Tensor slice_of(const at::Tensor& tensor, const Communicator& ranks);

/// The whole tensor, on this rank's device, from every rank's slice.
at::Tensor join_slices(const at::Tensor& slice, at::IntArrayRef sizes, const Communicator& ranks,
                       std::string_view purpose);

/// For a checkpoint: the same on rank 0's CPU, by fetch_or_defer.
at::Tensor join_on_rank_zero(const at::Tensor& slice, at::IntArrayRef sizes,
                             const Communicator& ranks, std::string_view purpose);

/// Parameters of one dtype that are gathered together, and whose gradients are reduced together.
class ShardedParameters {
 public:
  struct Member {
    std::string name;
    at::Tensor parameter;
    at::Tensor shard;  ///< What the optimizer steps.
    /// For a transient parameter: where it is gathered into. Autograd may keep views of this, so
    /// its storage is emptied and refilled, and never replaced.
    at::Tensor whole;
    at::Tensor placeholder;
    bool got_gradient = false;  ///< In this backward pass.
  };

  /// A transient parameter exists only from gather() to release(). Any other stays whole, and its
  /// shard is a view of it.
  ShardedParameters(Communicator ranks, bool transient)
      : ranks_(std::move(ranks)), transient_(transient) {}

  /// Puts the parameter on the device, with rank 0's values.
  void add(std::string name, const at::Tensor& parameter, CallSite site);

  std::vector<Member>& members() { return members_; }
  int64_t bytes() const { return bytes_; }
  bool transient() const { return transient_; }
  bool has_gradients() const;

  /// A rank that does not `keep` the result only serves the others.
  void gather(CallSite site, bool keep = true);
  void release();

  /// Takes the gradients from the parameters, and adds their average over the ranks to those of the
  /// shards. With `may_be_unused`, a parameter that no rank has used gets none, which the host must
  /// wait to learn.
  void reduce_gradients(bool may_be_unused, CallSite site);

 private:
  int64_t run_length(const Member& member) const;

  Communicator ranks_;
  bool transient_;
  std::vector<Member> members_;
  int64_t width_ = 0;  ///< The members' run lengths together.
  int64_t bytes_ = 0;
};

}  // namespace lockstep::internal
