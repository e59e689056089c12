// Takes gradients from the backward pass to the ranks that step them: scattered over the shards,
// averaged over the replicas, and added up over the stages that hold one parameter.
#pragma once

#include <functional>
#include <set>

#include "lockstep/framework/strategies/internal/mesh/weight_store.h"

namespace lockstep::internal {

struct FlowOptions {
  /// Gradients are scattered in every backward pass, and not only in a step's last.
  bool scatters_always = true;
  bool allows_unused = false;
  /// Ranks with other data may use other parameters, or none.
  bool uneven = false;
};

class GradientFlow {
 public:
  /// Once the store has made its buckets.
  GradientFlow(WeightStore& store, Mesh& mesh, FlowOptions options);
  GradientFlow(const GradientFlow&) = delete;
  GradientFlow& operator=(const GradientFlow&) = delete;
  ~GradientFlow();

  /// `last` is the last of an optimizer step.
  void begin_pass(bool last, CallSite site);
  /// Throws Error, naming them, if the pass has left parameters out and that is not allowed.
  void check_all_used() const;
  /// After the units' own groups have been scattered.
  void end_pass();
  /// After a pass that has thrown.
  void cancel_pass() { in_pass_ = false; }

  /// One scatter is under way at a time, since each holds a whole group's gradients.
  void scatter(FlatGroup& group);
  bool is_scattering() const { return scattering_ != nullptr; }
  void finish_scatter();

  /// Told when a transient group's member has got a gradient.
  std::function<void(FlatGroup&)> on_transient_gradient;

 private:
  void on_gradient(PlacedTensor& member, FlatGroup& group);
  void pass_on(FlatGroup& bucket);
  void pass_on_late_gradients();
  bool combines_early() const;
  void average(FlatGroup& group);
  void combine();
  void drop_unused();

  WeightStore& store_;
  Mesh& mesh_;
  FlowOptions options_;
  std::vector<FlatGroup*> groups_;  ///< That train.
  CallSite site_;
  bool in_pass_ = false;
  bool last_ = false;
  size_t next_bucket_ = 0;
  FlatGroup* scattering_ = nullptr;
  std::set<const FlatGroup*> averaged_;
  bool stages_hold_sums_ = false;
};

}  // namespace lockstep::internal
