// Tensors whose values are fetched one at a time, as a file is written, so that they are never all
// in memory together.
#pragma once

#include <deque>
#include <functional>

#include <ATen/core/Tensor.h>

namespace lockstep::internal {

class DeferredTensors {
 public:
  /// Returns the values, contiguous and on the CPU. It may be a collective that gives them to one
  /// rank only, and an undefined tensor to the others.
  using Fetch = std::function<at::Tensor()>;
  using Use = std::function<void(const at::Tensor& stand_in, const at::Tensor& values)>;

  /// Returns a stand-in, which has a shape and a dtype but no data.
  at::Tensor add(at::IntArrayRef sizes, at::ScalarType dtype, Fetch fetch);

  /// Fetches those that are left, in the order in which they were added.
  void fetch_all(const Use& use = {});

 private:
  std::deque<std::pair<at::Tensor, Fetch>> waiting_;
};

/// While it lives, fetch_or_defer on this thread adds to `tensors`, unless that is null.
class ScopedDeferral {
 public:
  explicit ScopedDeferral(DeferredTensors* tensors);
  ScopedDeferral(const ScopedDeferral&) = delete;
  ScopedDeferral& operator=(const ScopedDeferral&) = delete;
  ~ScopedDeferral();

 private:
  DeferredTensors* previous_;
};

bool is_deferring();

/// A stand-in while it is. Otherwise the values, or an empty tensor on a rank that gets none.
at::Tensor fetch_or_defer(at::IntArrayRef sizes, at::ScalarType dtype,
                          DeferredTensors::Fetch fetch);

}  // namespace lockstep::internal
