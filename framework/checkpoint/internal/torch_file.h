// The zip archives of torch.save, torch.jit.save and torch::save. Their pickle is only described:
// no class is looked up and no function called.
#pragma once

#include "lockstep/framework/checkpoint/internal/saved.h"

namespace lockstep::internal {

/// Without its `weights`. A module, and any subclass of dict, becomes a dictionary.
Saved read_torch_file(const std::shared_ptr<StoredFile>& file);

}  // namespace lockstep::internal
