// The safetensors format: the length of a JSON header, that header, and the tensors' bytes.
#pragma once

#include <map>

#include "lockstep/framework/checkpoint/internal/weights_source.h"

namespace lockstep::internal {

inline constexpr std::string_view kSafetensorsSuffix = ".safetensors";
/// For a header, and for an index of files.
inline constexpr int64_t kMostJsonBytes = int64_t{32} << 20;

using Metadata = std::map<std::string, std::string>;

struct Safetensors {
  /// Each has one piece. In a shard of PyTorch's distributed checkpoints that may be a box of a
  /// larger tensor, and the shape is then the least that has room for it.
  WeightsSource tensors;
  Metadata metadata;
  bool is_shard = false;
};

/// Whether a file that begins with these bytes is meant as one.
bool looks_like_safetensors(std::string_view start);

Safetensors read_safetensors(const std::shared_ptr<StoredFile>& file);

/// A tensor of a file that is to be written.
struct SafetensorsEntry {
  std::string name;
  at::ScalarType dtype = at::kFloat;
  Box box;

  int64_t bytes() const { return c10::multiply_integers(box.sizes) * c10::elementSize(dtype); }
};

/// The order in which each tensor is aligned for its dtype.
inline bool widest_first(const SafetensorsEntry& one, const SafetensorsEntry& other) {
  return c10::elementSize(one.dtype) > c10::elementSize(other.dtype);
}

/// All that comes before the entries' bytes, which must follow in this order. A shard also notes
/// the offsets of its boxes. Throws CheckpointError for a dtype that the format lacks.
std::string safetensors_header(const std::vector<SafetensorsEntry>& entries, Metadata metadata,
                               bool is_shard);

/// As in a header: "BF16".
std::string safetensors_name_of(at::ScalarType dtype);
std::optional<at::ScalarType> safetensors_dtype(std::string_view name);

}  // namespace lockstep::internal
