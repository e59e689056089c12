// Whatever a path holds, opened with no tensor read.
//
//   const Saved saved = open_saved("last.ckpt");
//   const int64_t step = saved.contents.get<int64_t>("global_step");
#pragma once

#include "lockstep/framework/checkpoint/internal/weights_source.h"

namespace lockstep::internal {

inline constexpr const char* kFormatKey = "lockstep_format";
inline constexpr int64_t kFormatVersion = 1;
inline constexpr const char* kWeightsKey = "state_dict";
inline constexpr const char* kOptimizersKey = "optimizer_states";

/// Tensors that have a shape and a dtype, and whose values are still in their files.
class StandIns {
 public:
  at::Tensor add(StoredTensor stored);
  /// For a tensor that cannot be read. `refusal` is the whole message.
  at::Tensor add_unreadable(std::string refusal);

  /// Any other tensor is taken as one in memory. Throws CheckpointError for an unreadable one.
  StoredTensor stored(const at::Tensor& tensor) const;
  /// Empty unless the tensor is unreadable.
  std::string refusal(const at::Tensor& tensor) const;
  /// A copy of `value` with each stand-in verified and read. An unreadable one becomes None.
  c10::IValue read(const c10::IValue& value) const;
  /// Of those that can be read, in the order in which they were added.
  void for_each(const std::function<void(const StoredTensor&)>& visit) const;

 private:
  struct Entry {
    at::Tensor stand_in;
    StoredTensor stored;
    std::string refusal;
  };
  const Entry* find(const at::Tensor& tensor) const;
  at::Tensor insert(Entry entry);

  std::vector<Entry> entries_;
  std::unordered_map<const void*, size_t> places_;
};

struct Saved {
  enum class Format { kSafetensors, kFolder, kTorch, kSharded };

  std::filesystem::path path;
  Format format = Format::kSafetensors;
  /// A dictionary with stand-ins. Empty for the formats that have only weights.
  State contents;
  StandIns stand_ins;
  bool has_objects = false;  ///< They are None in `contents`.
  WeightsSourcePtr weights;
  /// Differs between two files, as far as their headers tell.
  uint64_t fingerprint = 0;

  bool is_checkpoint() const { return contents.contains(kWeightsKey); }
  bool is_lockstep_checkpoint() const { return contents.contains(kFormatKey); }

  /// The tensors in nested dictionaries, under dotted names: those of "state_dict" if there is one.
  WeightsSourcePtr weights_in(const State& dictionary) const;
  /// `weights`, or those of the whole file if `prefix` leads only to some beside "state_dict".
  WeightsSourcePtr weights_for(const std::string& prefix) const;
  /// A copy of `contents` with its tensors read. Unless `all`, the weights and the optimizers'
  /// state are still stand-ins.
  State read(bool all) const;
  /// What a hook sees of such a copy: a sharded checkpoint has no tensor whole.
  State shown(const State& read) const;
};

/// Takes all that load_weights does. Throws IoError if there is no such path, and CheckpointError,
/// naming the file, for one that is damaged, foreign or of a newer format.
Saved open_saved(const std::filesystem::path& path);

/// A copy of the dictionary itself, which shares its values.
State shallow_copy(const State& state, const std::vector<std::string>& without = {},
                   std::string what = "the saved state");

/// For a message about a key that is not there.
inline constexpr const char* kShardedForHooks = "what a hook sees of a sharded checkpoint";

}  // namespace lockstep::internal
