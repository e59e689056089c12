// A module's weights on a mesh, from the moment that each rank takes its parts until it hands the
// module back.
#pragma once

#include <optional>

#include "lockstep/framework/internal/shared_memory.h"
#include "lockstep/framework/state/state.h"
#include "lockstep/framework/strategies/internal/mesh/flat_group.h"

namespace lockstep::internal {

struct StoreOptions {
  bool gathers_units = false;  ///< The parameters of each unit are transient.
  /// If set, the module gets its float32 parameters in this.
  std::optional<at::ScalarType> narrow;
  int64_t bucket_bytes = 0;
};

/// Every rank must make the same calls.
class WeightStore {
 public:
  /// It changes nothing yet.
  WeightStore(torch::nn::Module& module, PlacedTensors tensors, Mesh& mesh, StoreOptions options);

  PlacedTensors& tensors() { return tensors_; }
  const PlacedTensor* find(const at::Tensor& tensor) const;
  /// Whether optimizers get slices in place of the module's parameters.
  bool slices() const;
  /// Throws MisconfigurationError for tensors that share memory, and would be parted.
  void refuse_ties() const;

  /// Puts this rank's parts on its device, with placeholders for the rest.
  void place();
  /// By unit.
  std::map<int, std::deque<FlatGroup>>& transient_groups() { return transient_; }

  /// For fitting: groups the other parameters that train, and gives them rank 0's values.
  void make_buckets(CallSite site);
  /// In the order in which their gradients tend to arrive.
  std::deque<FlatGroup>& buckets() { return buckets_; }
  /// After the held parts have changed.
  void gather_buckets(CallSite site);
  /// From now on a failure cannot give the module its first values back.
  void forget_originals();

  std::vector<HeldTensor> held_weights() const;
  State whole_weights() const;

  /// Leaves the module on the CPU. Unless it is `gathered`, its parameters stay divided. By default
  /// they are if it was built with storage.
  void release(std::optional<bool> gathered);
  /// The same after a failure, without a collective.
  void abandon();

 private:
  enum class Source { kRecipe, kOtherParts, kMemory };

  bool is_transient(const PlacedTensor& placed) const;
  bool is_whole_everywhere(const PlacedTensor& placed) const;
  at::ScalarType working_dtype(const PlacedTensor& placed) const;
  void make_transient_groups();
  std::vector<Source> agree_on_sources();
  at::Tensor first_values(const PlacedTensor& placed, Source source) const;
  void share_within_model(CallSite site);
  HeldTensor held_of(const std::string& name, const PlacedTensor& placed) const;

  torch::nn::Module& module_;
  Mesh& mesh_;
  StoreOptions options_;
  PlacedTensors tensors_;
  std::map<const void*, PlacedTensor*> by_tensor_;
  SharedMemory shared_;
  std::set<const PlacedTensor*> overlapping_;
  bool built_hollow_ = false;
  std::map<const PlacedTensor*, at::Tensor> originals_;  ///< Of those that were given away.
  std::map<int, std::deque<FlatGroup>> transient_;
  std::deque<FlatGroup> buckets_;
  std::vector<std::pair<at::Tensor, at::Tensor>> twins_;  ///< The second uses the first's memory.
};

/// For a checkpoint: the weights of a module that no strategy has placed, and of which a mesh may
/// have left each rank only a part.
State weights_at_rest(const torch::nn::Module& module, const Communicator& ranks);

}  // namespace lockstep::internal
