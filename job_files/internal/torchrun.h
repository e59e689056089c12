// What torchrun's agents do together: meet, and start their workers.
#pragma once

#include <string>
#include <vector>

#include "lockstep/job_files/internal/options.h"
#include "lockstep/job_files/internal/refusal.h"
#include "lockstep/job_files/launch.h"

namespace lockstep::test::launchers {

const OptionTable& torchrun_table();

/// One run of torchrun, or what another launcher does on one node, put in torchrun's terms.
struct Agent {
  ProcessSpec process;
  Options options;  ///< Those on its command line.
  int line = 0;
  std::string launcher = "torchrun";
};

/// Gives agents the node count, node rank and main address, unless they have them already.
void fill_in_rendezvous(std::vector<Agent>& agents, const Cluster& cluster);

/// In rank order. Refuses agents that would never all meet. `launch` gives the host aliases.
std::vector<ProcessSpec> start_workers(const std::vector<Agent>& agents, const Cluster& cluster,
                                       const Launch& launch, int restart_count, Remarks& remarks);

}  // namespace lockstep::test::launchers
