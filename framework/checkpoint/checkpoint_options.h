// How checkpoints are written. Any of them resumes under any options.
#pragma once

namespace lockstep {

enum class CheckpointFormat {
  kSingle,   ///< One PyTorch file, for which rank 0 gathers each tensor.
  kSharded,  ///< A folder in which each rank writes its own part. All nodes must share it.
};

struct CheckpointOptions {
  CheckpointFormat format = CheckpointFormat::kSingle;
  /// Training waits only for a copy in host memory, and another thread writes that.
  bool background = false;
};

}  // namespace lockstep
