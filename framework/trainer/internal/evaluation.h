// The loops that run a module without gradients, over each sample exactly once.
#pragma once

#include "lockstep/framework/trainer/internal/call.h"

namespace lockstep::internal {

/// Logged values or a batch, in the form in which they travel to another process.
State state_of(const auto& entries) {
  State state;
  for (const auto& [name, value] : entries) state.set(name, value);
  return state;
}
Batch batch_of(const State& tensors);

/// A sanity check, a validation or a test. Returns what it logged for its epoch.
LoggedValues evaluate(Call& job, const DataLoaders& loaders, Phase phase);

std::vector<Batch> predict(Call& job, const DataLoaders& loaders);

}  // namespace lockstep::internal
