// What a mesh and the layers that it divides tell each other.
#pragma once

#include <memory>
#include <set>
#include <vector>

#include "lockstep/framework/collectives/communicator.h"

namespace lockstep::internal {

/// A parameter that is divided along one dimension.
struct Cut {
  at::Tensor parameter;
  int64_t dim = 0;
  int64_t heads = 0;  ///< 0 if it may be cut anywhere.
};

/// Where a rank's share of `count` things begins. The longer shares come first.
inline int64_t start_of_share(int64_t count, int64_t rank, int64_t ranks) {
  return rank * (count / ranks) + std::min(rank, count % ranks);
}

struct TensorRanks {
  Communicator ranks;
  std::set<int64_t> widths;  ///< This rank's share of each layer's columns.
  /// Columns that read one input share the reduction of its gradient.
  at::Tensor last_input;
  int64_t last_version = 0;
  at::Tensor last_entered;

  void forget_input() { last_input = last_entered = at::Tensor(); }
};

class SplitLayer {
 public:
  virtual ~SplitLayer() = default;
  virtual std::vector<Cut> cuts() const = 0;

  std::shared_ptr<TensorRanks> tensor_ranks;  ///< Null while it is whole.
};

/// Those of the module that this thread has placed, for the functions that belong to no layer.
std::weak_ptr<TensorRanks>& placed_tensor_ranks();

}  // namespace lockstep::internal
