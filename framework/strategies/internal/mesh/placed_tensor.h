// Where each of a module's parameters and buffers lies on a mesh.
#pragma once

#include <deque>
#include <set>
#include <string>
#include <vector>

#include "lockstep/framework/layers/internal/split_layer.h"
#include "lockstep/framework/layers/internal/unit_call.h"
#include "lockstep/framework/state/part.h"
#include "lockstep/framework/strategies/internal/mesh/mesh.h"

namespace lockstep::internal {

inline constexpr int kOutsideUnits = -1;

/// One for each distinct tensor, on every rank.
struct PlacedTensor {
  std::string name;   ///< Its first.
  at::Tensor tensor;  ///< The module's own. It has the shape of the part's block.
  bool is_parameter = false;
  at::ScalarType dtype = at::kFloat;  ///< Of its true values. The module's may be narrower.
  std::set<int> units;                ///< The innermost that use it.
  std::vector<int> stages;            ///< That hold it, in ascending order.
  bool here = true;                   ///< This rank's stage is one of them.
  bool split = false;                 ///< Among the tensor ranks.
  bool may_narrow = true;
  Part part;
  /// The part's true values, which an optimizer steps. It is `tensor` itself until that is sliced.
  at::Tensor held;

  bool trains = false;        ///< In this fit.
  bool got_gradient = false;  ///< In this backward pass.
  bool used = false;          ///< Since its gradient was last dropped.

  bool is_sliced() const { return !held.is_same(tensor); }
};

using PlacedTensors = std::deque<PlacedTensor>;

/// In the order of state_dict. It changes nothing, and throws MisconfigurationError for what
/// cannot be divided as the mesh asks.
PlacedTensors lay_out(torch::nn::Module& module, const std::vector<FoundUnit>& units,
                      const std::vector<int>& stage_of_unit, const Mesh& mesh);

}  // namespace lockstep::internal
