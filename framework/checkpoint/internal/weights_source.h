// The tensors of a file or folder by name. Opening one reads only headers.
//
//   const WeightsSourcePtr source = open_weights("llama");
//   const at::Tensor rows = source->read("lm_head.weight", part);
#pragma once

#include <unordered_map>

#include "lockstep/framework/checkpoint/internal/stored_tensor.h"
#include "lockstep/framework/state/state.h"

namespace lockstep::internal {

class WeightsSource {
 public:
  WeightsSource() = default;
  /// Of tensors in memory.
  explicit WeightsSource(const State& weights);

  /// Adds it if there is none of that name.
  StoredTensor& operator[](const std::string& name);

  /// In the order in which they were added.
  const std::vector<std::string>& names() const { return names_; }
  bool contains(const std::string& name) const { return tensors_.contains(name); }
  const StoredTensor& at(const std::string& name) const { return tensors_.at(name); }

  /// The part's elements in one dimension, on the CPU and in the file's dtype. Where the format has
  /// checksums, it first verifies those that cover them.
  at::Tensor read(const std::string& name, const Part& part) const;

  /// Tensors that are in the file but not among the names, each with the message that refuses it.
  std::map<std::string, std::string> unreadable;

 private:
  std::vector<std::string> names_;
  std::unordered_map<std::string, StoredTensor> tensors_;
};

using WeightsSourcePtr = std::shared_ptr<const WeightsSource>;

/// "model." for "model", which is not meant to take "model_ema" too.
std::string dotted(std::string prefix);

/// Those of open_saved, among which `prefix` is to choose.
WeightsSourcePtr open_weights(const std::filesystem::path& path, const std::string& prefix = "");

}  // namespace lockstep::internal
