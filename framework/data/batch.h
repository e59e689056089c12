// Named tensors whose first dimension counts samples.
//
//   const Batch batch{{"inputs", x}, {"targets", y}};
//   model->forward(batch["inputs"]);
#pragma once

#include <cstdint>
#include <initializer_list>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include <ATen/core/Tensor.h>

namespace lockstep {

class Batch {
 public:
  using Entry = std::pair<std::string, at::Tensor>;

  Batch() = default;
  Batch(std::initializer_list<Entry> entries);
  /// One tensor, named "output". This lets predict_step return a plain tensor.
  Batch(at::Tensor output) : entries_{{"output", std::move(output)}} {}

  /// Throws Error, listing the names that there are, if this one is missing.
  const at::Tensor& operator[](std::string_view name) const;
  bool contains(std::string_view name) const;
  void set(std::string name, at::Tensor tensor);

  /// The number of samples: the length of the first tensor that has a dimension, or else 0.
  int64_t size() const;

  auto begin() const { return entries_.begin(); }
  auto end() const { return entries_.end(); }

  /// The same names, with `function` applied to each tensor.
  template <typename Function>
  Batch map(Function function) const {
    Batch result;
    result.entries_.reserve(entries_.size());
    for (const auto& [name, tensor] : entries_)
      result.entries_.emplace_back(name, function(tensor));
    return result;
  }

 private:
  std::vector<Entry> entries_;
};

/// Joins batches with the same names into one. Throws Error, naming the tensor, if shapes differ
/// beyond the first dimension.
Batch concatenate(const std::vector<Batch>& batches);

}  // namespace lockstep
