// What a metric and a collection of metrics share: named states that updates change on each rank,
// and that can be reduced over all ranks. To write a metric, see metric.h.
#pragma once

#include <deque>
#include <functional>
#include <memory>
#include <optional>
#include <source_location>
#include <string>
#include <string_view>
#include <vector>

#include <torch/nn/module.h>

#include "lockstep/framework/collectives/communicator.h"
#include "lockstep/framework/metrics/inputs.h"
#include "lockstep/framework/metrics/internal/metric_state.h"
#include "lockstep/framework/metrics/reduction.h"
#include "lockstep/framework/state/state.h"

namespace lockstep {

namespace internal {
struct MetricAccess;
}

/// A LibTorch module, so that a model that registers it takes it along between devices. Its states
/// are not buffers: DDP leaves them alone, and so does a change of the model's dtype. Every method
/// covers the accumulators registered in this one too. Not thread-safe.
class Accumulator : public torch::nn::Module {
 public:
  Accumulator& operator=(const Accumulator&) = delete;

  /// Adds a batch on this rank. Starts no collective. Throws MetricError for unusable inputs.
  template <MetricInput... Inputs>
  void update(const Inputs&... inputs) {
    update(MetricInputs(inputs...));
  }
  void update(const MetricInputs& inputs);
  /// Returns every state to its initial value, and ends a sync.
  void reset();

  /// The ranks that sync() and compute() cover: at first, only this one. While a Trainer runs a
  /// module, the metrics registered in it have the job's.
  void set_communicator(const Communicator& ranks);
  const Communicator& communicator() const { return ranks_; }
  /// If false, compute() covers only this rank and starts no collective.
  bool sync_on_compute = true;

  /// Puts the states of all ranks, reduced, in the place of this rank's until unsync(). Every rank
  /// must call it. Meanwhile compute() starts no collective, and updates are refused.
  void sync(CallSite site = std::source_location::current());
  void unsync();
  bool is_synced() const { return local_.has_value(); }

  /// These throw MetricError if there is no such state.
  const at::Tensor& state(std::string_view name) const;
  const std::vector<at::Tensor>& list_state(std::string_view name) const;

  /// Makes every state persistent, or none.
  void persistent(bool persistent = true);
  /// A copy of the persistent states: all ranks' while synced, and otherwise this rank's.
  State state_dict() const;
  /// Throws CheckpointError, and changes nothing, unless `saved` has each persistent state.
  void load_state_dict(const State& saved);

  /// A copy of all of this rank's own states, persistent or not.
  State snapshot() const;
  /// Continues as one rank that has seen the data of all these snapshots, which may be none. Throws
  /// CheckpointError for several if a tensor state is reduced by kMean or kNone.
  void restore(const std::vector<State>& snapshots);

  /// The size of the list states, which grow with every update.
  int64_t kept_bytes() const;

  at::Device device() const { return device_; }
  void to(at::Device device, bool non_blocking = false) override;
  void to(at::Device device, at::ScalarType dtype, bool non_blocking = false) override;
  using torch::nn::Module::to;

 protected:
  Accumulator() = default;
  /// Copies the states, and clones the accumulators registered in `other`.
  Accumulator(const Accumulator& other);

  struct StateOptions {
    bool persistent = false;
  };
  using Reduction = std::variant<Reduce, CustomReduction>;

  /// An idle rank contributes `initial`, so it should be neutral: 0 for a sum, infinity for a
  /// minimum.
  void add_state(std::string name, const at::Tensor& initial, Reduction reduction,
                 StateOptions options = {false});
  /// A list, at first empty. Its reduction is kCat, kNone or custom.
  void add_list_state(std::string name, Reduction reduction = Reduce::kCat,
                      StateOptions options = {false});

  /// To change in place or to assign to.
  at::Tensor& mutable_state(std::string_view name);
  /// Keeps a copy, so that the caller may reuse its memory.
  void append(std::string_view name, const at::Tensor& item);
  /// A list's items joined along their first dimension: an empty tensor if there are none.
  at::Tensor concatenated(std::string_view name) const;

  /// Calls `read` with the states reduced as compute() needs them.
  void read_reduced(const std::function<void()>& read, CallSite site);
  /// Calls `read` with the states of this batch alone, and then adds the batch.
  void read_batch(const MetricInputs& inputs, const std::function<void()>& read);

  /// The class's name without its namespace.
  std::string short_name() const;

 private:
  friend struct internal::MetricAccess;

  using Values = std::vector<internal::StateValue>;
  struct Member {
    std::string prefix;
    Accumulator* accumulator;
  };
  struct Entry {
    std::string key;
    internal::MetricState* state;
    at::Device device;
  };

  /// Changes the states. Runs without gradients or autocast, with inputs on device().
  virtual void accumulate(const MetricInputs& inputs) = 0;

  void clone_(Module& other, const std::optional<at::Device>& device) override;

  void declare(internal::MetricState state);
  const internal::MetricState& find(std::string_view name, bool list) const;
  /// This and all that are registered in it, at any depth, and their states.
  std::vector<Member> members() const;
  std::vector<Entry> entries() const;
  Values values() const;
  void set_values(Values values);
  void take_over(const std::vector<State>& snapshots);
  void sync_over(const Communicator& ranks, CallSite site);
  void refuse_if_synced(std::string_view action) const;
  void move_states(at::Device device);

  std::deque<internal::MetricState> states_;  // References to them outlive add_state().
  /// This rank's values of states_, exactly while it is synced.
  std::optional<Values> local_;
  Communicator ranks_;
  at::Device device_ = at::kCPU;
  Accumulator* original_ = nullptr;  ///< In a copy on another GPU, the one that gets its updates.
};

/// Syncs for a scope.
class ScopedSync {
 public:
  explicit ScopedSync(Accumulator& metric, CallSite site = std::source_location::current())
      : metric_(&metric) {
    metric.sync(site);
  }
  ScopedSync(const ScopedSync&) = delete;
  ScopedSync& operator=(const ScopedSync&) = delete;
  ~ScopedSync() {
    if (metric_ != nullptr && metric_->is_synced()) metric_->unsync();
  }

  /// Leaves the metric synced after the scope.
  void stay_synced() { metric_ = nullptr; }

 private:
  Accumulator* metric_;
};

}  // namespace lockstep
