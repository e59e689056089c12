// `lockstep capture`: describes the launch that started this process as a scenario file.
//
// It connects to nothing, so it works where the ranks cannot meet. What the other processes were
// given is worked out from this one's variables.
#pragma once

#include <optional>
#include <ostream>
#include <string>

#include "lockstep/framework/host/machine.h"

namespace lockstep::tools {

struct CaptureOptions {
  /// The Trainer's options of these names, which no variable tells.
  std::optional<std::string> devices;
  std::optional<int> num_nodes;
  bool any_rank = false;  ///< Otherwise only rank 0 prints, since all ranks share one output.
};

/// Writes the scenario to `out`, or to `err` why this process leaves that to another.
void capture(const CaptureOptions& options, const Machine& machine, std::ostream& out,
             std::ostream& err);

/// As above, for this process and its standard streams.
void capture_command(const CaptureOptions& options);

}  // namespace lockstep::tools
