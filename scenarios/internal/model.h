// The module that a scenario's `model` section describes.
#pragma once

#include "lockstep/framework/layers/recompute.h"
#include "lockstep/framework/trainer/trainer.h"
#include "lockstep/scenarios/internal/transformer_shape.h"
#include "lockstep/scenarios/registry.h"

namespace lockstep::test::internal {

/// Of the module, and of all its copies in a job together.
inline constexpr int64_t kMaxParameters = 250'000'000;
inline constexpr int64_t kMaxParametersOfAllRanks = 1'000'000'000;

/// What stands before "0.weight" in the module's own names.
inline constexpr std::string_view kLayersPrefix = "layers.";

struct ModelFacts {
  DataShape shape;
  int64_t parameters = 0;  ///< 0 for a registered module.
  std::optional<TransformerShape> transformer;
};

/// Of the `model` section.
Recompute recompute_of(const Json& model);
const char* word_for(Recompute how);

/// Throws ScenarioError if the layers, the weights or the metrics do not fit together.
ModelFacts check_model(const Document& document);

/// Throws ScenarioError if `model.weights` names a file that cannot be read, or does not fit.
void check_weights_file(const Document& document, const ModelFacts& facts);

/// How many times all ranks together hold the module.
int64_t copies_of_model(const ModelFacts& facts, const Trainer& trainer);

/// Draws its initial weights from the default generator. With `in_double`, given ones keep all
/// their digits.
std::shared_ptr<Module> make_model(const Document& document, const ModelFacts& facts,
                                   bool in_double);

}  // namespace lockstep::test::internal
