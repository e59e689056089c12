// The index of a sharded checkpoint: its files, and which boxes of which tensors are in each.
// docs/checkpoints.md has the format.
#pragma once

#include "lockstep/framework/checkpoint/internal/safetensors.h"
#include "lockstep/framework/checkpoint/internal/saved.h"

namespace lockstep::internal {

inline constexpr const char* kShardsKey = "shards";
inline constexpr int64_t kShardsVersion = 1;

class ShardIndex {
 public:
  /// A tensor with no elements needs nothing more.
  void add_tensor(const std::string& name, at::ScalarType dtype, const std::vector<int64_t>& shape);
  /// The pieces that are added next are in it.
  void add_file(const std::string& name, std::string_view header, int64_t data_bytes);
  void add_piece(const SafetensorsEntry& entry, int64_t offset, uint32_t checksum);
  /// Adds all of another rank's state().
  void add(const State& other);

  /// With lists of numbers, for one rank, or else with a tensor for each list.
  State state(bool packed) const;

 private:
  struct Tensor {
    std::string dtype;
    std::vector<int64_t> shape;
    /// For each: its file's number, its offset there, its checksum, its offsets and its sizes.
    std::vector<int64_t> pieces;
  };

  std::vector<State> files_;
  std::map<std::string, Tensor> tensors_;
};

/// The tensors of a packed index. It opens no file. Throws CheckpointError unless the pieces have
/// each element of each tensor once.
WeightsSource tensors_of_index(const State& index, const std::filesystem::path& folder);

/// Without its `weights`.
Saved read_sharded(const std::filesystem::path& folder);

/// The rank that wrote a file of the index.
int rank_of_shard(const std::filesystem::path& file);

/// A copy of an optimizer's state, with `change` of each field of each parameter. None drops it.
State map_fields(
    const State& optimizer,
    const std::function<c10::IValue(int64_t, const std::string&, const c10::IValue&)>& change);

}  // namespace lockstep::internal
