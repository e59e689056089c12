// A module's parameters and buffers by name, and loading them from a file.
#pragma once

#include <filesystem>

#include <torch/nn/module.h>

#include "lockstep/framework/state/state.h"

namespace lockstep {

/// The tensors are the module's own, not copies.
State state_dict(const torch::nn::Module& module);

/// Copies values into the module's tensors, wherever those are. Throws CheckpointError before
/// anything is changed if a name is missing or extra, or a shape differs.
void load_state_dict(torch::nn::Module& module, const State& weights);

/// Loads the weights of a checkpoint, or a plain dictionary of tensors saved from Python. Starts no
/// collective, and touches no GPU but the module's own. A lockstep::Module also gets its
/// on_load_checkpoint hook.
void load_from_checkpoint(torch::nn::Module& module, const std::filesystem::path& path);

}  // namespace lockstep
