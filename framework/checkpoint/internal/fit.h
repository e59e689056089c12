// Which tensor of a source each of a module's gets, settled before anything is changed.
//
//   const std::vector<HeldTensor> held = whole_tensors(module);  // Or a strategy's held_weights().
//   const WeightsMatch match = match_weights(module, held, open_weights(path), options);
//   match.verify(held);
//   match.fill(held);
#pragma once

#include "lockstep/framework/checkpoint/internal/weights_source.h"
#include "lockstep/framework/checkpoint/weights.h"

namespace lockstep::internal {

struct WeightsMatch {
  WeightsSourcePtr source;
  /// From the module's names to the source's. A name that gets nothing is left out.
  std::map<std::string, std::string> names;
  /// Pairs of the module's names that are one tensor there, and two in the source.
  std::vector<std::pair<std::string, std::string>> untied;
  LoadReport report;

  /// Throws CheckpointError if what these parts would get is damaged, or is not the same under the
  /// names of a tied tensor. It changes nothing, and looks only at names and parts.
  void verify(const std::vector<HeldTensor>& held) const;
  void fill(const std::vector<HeldTensor>& held) const;
};

/// The source's names that `options` take, each after the name that they give it.
std::vector<std::pair<std::string, std::string>> offered_names(const WeightsSource& source,
                                                               const LoadOptions& options);

/// Shapes are those of `held`, whose values it does not look at. `module` says which names are one
/// tensor. So it reads no values, and every rank gets the same answer. Throws CheckpointError if
/// `options` are strict and the report is not empty.
WeightsMatch match_weights(const torch::nn::Module& module, const std::vector<HeldTensor>& held,
                           WeightsSourcePtr source, const LoadOptions& options);

/// Of a module that no strategy has divided.
std::vector<HeldTensor> whole_tensors(const torch::nn::Module& module);

/// Throws what load_state_dict would.
void check_state_dict(const torch::nn::Module& module, const State& weights);

}  // namespace lockstep::internal
