// Tensors without storage, which know how to make any part of their values.
#pragma once

#include <functional>
#include <optional>

#include <torch/nn/module.h>

#include "lockstep/framework/state/part.h"

namespace lockstep::internal {

/// Hollow tensors carry this key, so every operator on one comes to without_storage.cc first.
inline constexpr c10::DispatchKey kHollow = c10::DispatchKey::DeferredInit;
void intercept_hollow_tensors();

/// What all aliases of one hollow tensor share.
struct Hollow {
  /// The part's values in one dimension, in new memory on the CPU.
  using Recipe = std::function<at::Tensor(const Part& part, uint64_t seed)>;

  Recipe recipe;
  uint64_t seed = 0;
  /// Set if the values are divided among ranks. The recipe then makes only this rank's part.
  std::optional<Part> only;
  /// In place of a recipe, for a view of another hollow tensor.
  std::function<at::Tensor()> make_view;
  at::Tensor real;  ///< Once any alias has needed the values.
};

Hollow hollow_zeros(at::ScalarType dtype);

/// Contiguous, and on the CPU.
at::Tensor make_hollow(at::IntArrayRef sizes, at::ScalarType dtype, Hollow hollow);

/// Null unless the tensor is hollow, has a recipe, and no alias of it has got values.
Hollow* hollow_of(const at::Tensor& tensor);

/// Gives a hollow tensor its values. Any other is left alone.
void fill_in(const at::Tensor& tensor);

/// A hollow tensor that keeps one rank's part. Any use of it throws an Error that gives `why`.
at::Tensor make_divided(const HeldTensor& held, at::ScalarType dtype, const std::string& why);

/// What this rank has of each parameter and buffer of a module that no strategy has placed.
std::vector<HeldTensor> held_tensors(const torch::nn::Module& module, bool first);

/// Draws `draw(values, generator)` for each block of the whole tensor that the part touches.
Hollow::Recipe random_recipe(at::ScalarType dtype,
                             std::function<void(const at::Tensor&, const at::Generator&)> draw);

}  // namespace lockstep::internal
