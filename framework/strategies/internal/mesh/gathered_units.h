// Stage 3 of sharding: a unit is whole only while it runs, forward or backward, and the next one is
// gathered meanwhile.
#pragma once

#include <list>
#include <memory>

#include "lockstep/framework/strategies/internal/mesh/gradient_flow.h"

namespace lockstep::internal {

class GatheredUnits {
 public:
  GatheredUnits(WeightStore& store, Communicator shards);
  GatheredUnits(const GatheredUnits&) = delete;
  GatheredUnits& operator=(const GatheredUnits&) = delete;
  ~GatheredUnits();

  /// For fitting. `flow` must outlive this.
  void train(GradientFlow& flow);

  /// While `uneven`, ranks may run different units, or none. They then agree on each collective
  /// before they make it, serve those that they do not need themselves, and gather nothing ahead.
  void set_uneven(bool uneven);
  void set_site(CallSite site) { site_ = site; }

  /// Runs `compute` with the unit's parameters whole.
  void run(int unit, UnitCall& call, c10::function_ref<void()> compute);
  /// The unit that ran last has none after it.
  void end_forward();
  /// Ends a backward pass, or an evaluation: scatters what is left, and serves the other ranks
  /// until they have come here too.
  void finish();
  /// Before the held parts change.
  void drop_what_is_ahead();

 private:
  struct Unit {
    std::vector<int> groups;
    Unit* next = nullptr;  ///< In the last forward pass.
    int users = 0;
    int64_t trained_elements = 0;
  };
  /// One call of a unit, which the backward pass may come back to.
  struct Visit {
    Unit* unit;
    std::shared_ptr<Visit> outer;
    Unit* before;
  };
  using VisitPtr = std::shared_ptr<Visit>;
  enum class Need { kGather, kScatter };

  void acquire(Unit& unit);
  void release(Unit& unit, bool keeps = false);
  void gather_ahead(Unit* unit);
  void hook_results(UnitCall& call, const VisitPtr& visit, uint64_t first_node);
  void begin_backward(const VisitPtr& visit);
  void on_partial_gradient(int64_t elements);
  void leave_backward(size_t depth);
  void obtain(int group, Need need);
  /// Returns the request that all ranks have now served, or 0 if none had one.
  int negotiate(int request);
  void serve(int request, bool own);

  Communicator shards_;
  GradientFlow* flow_ = nullptr;
  std::vector<FlatGroup*> groups_;
  std::map<int, Unit> units_;
  std::vector<Unit*> unit_of_group_;
  std::vector<std::pair<at::Tensor, unsigned>> hooks_;

  Unit* ahead_ = nullptr;
  Unit* latest_ = nullptr;
  std::vector<VisitPtr> running_;  ///< Outermost first, whether forward or backward.
  bool in_backward_ = false;
  int64_t elements_to_wait_for_ = 0;
  Unit* to_gather_ = nullptr;
  std::set<int> with_gradients_;
  bool uneven_ = false;
  CallSite site_;
  /// Hooks hold this weakly, since a graph may outlive the strategy.
  std::shared_ptr<GatheredUnits*> self_ = std::make_shared<GatheredUnits*>(this);
};

}  // namespace lockstep::internal
