// Which elements of a whole tensor one rank holds. Initializing, loading, saving and clipping all
// read this one description.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include <ATen/core/Tensor.h>

namespace lockstep {

/// The elements whose index lies in [offset, offset + size) in each dimension.
struct Box {
  std::vector<int64_t> offsets;
  std::vector<int64_t> sizes;

  /// A view of `tensor`.
  at::Tensor of(const at::Tensor& tensor) const;
  bool operator==(const Box&) const = default;
};

/// Tensor parallelism cuts a block out of the whole, and sharding a run out of the block.
struct Part {
  std::vector<int64_t> whole;  ///< The shape.
  Box block;
  int64_t begin = 0;  ///< Of the run, among the block's elements in row-major order.
  int64_t end = 0;
  /// Of the ranks that hold an element, exactly one is the first. That one counts it and saves it.
  bool first = true;

  static Part all_of(at::IntArrayRef whole);
  static Part none_of(at::IntArrayRef whole);

  int64_t size() const { return end - begin; }
  bool is_all() const { return size() == c10::multiply_integers(whole); }
  /// The run as boxes of the whole, one after another: fewer than two for each dimension.
  std::vector<Box> boxes() const;
  /// Its elements of a whole tensor, in one dimension. Nothing else of that is read.
  at::Tensor cut_from(const at::Tensor& tensor) const;

  bool operator==(const Part&) const = default;
};

/// What one rank has of a parameter or a buffer.
struct HeldTensor {
  std::string name;
  Part part;
  /// The part's elements in order, in any shape, and not a copy. Undefined if there are none.
  at::Tensor values;
};

}  // namespace lockstep
