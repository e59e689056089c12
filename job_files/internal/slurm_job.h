// What sbatch allocates.
//
// Where Slurm leaves the placement to the site, this follows select/cons_tres with its defaults,
// which fills the first nodes and leaves one task or GPU to each of the others.
#pragma once

#include <cstdint>
#include <vector>

#include "lockstep/job_files/internal/options.h"
#include "lockstep/job_files/internal/refusal.h"
#include "lockstep/job_files/launch.h"

namespace lockstep::test::launchers {

struct SlurmSite {
  int64_t job_id = 0;
  int restart_count = 0;
  bool constrain_devices = false;
  bool spreads = false;  ///< What the request leaves open is shared out evenly.
};

struct AllocatedNode {
  int node = 0;  ///< An index into Cluster::nodes.
  int tasks = 0;
  int cpus = 0;
  int gpus = 0;  ///< Always the node's first.
};

struct SlurmJob {
  Options options;
  SlurmSite site;
  std::vector<AllocatedNode> nodes;
  bool asked_for_gpus = false;
  ProcessSpec batch;
};

SlurmJob submit(const Options& options, const Cluster& cluster, const SlurmSite& site,
                Remarks& remarks);

/// As Launch::allocated_gpus.
std::vector<std::vector<int>> allocated_gpus(const SlurmJob& job, const Cluster& cluster);

/// The smallest cluster of equal nodes that fits. Where the request does not say how many nodes it
/// needs, a node is taken to hold `gpus_per_node`, or else 8.
Cluster cluster_for(const Options& options, std::optional<int> gpus_per_node = std::nullopt);

/// For a job whose program runs outside any step.
void warn_of_unreachable_signal(const SlurmJob& job, Remarks& remarks);

/// {first, first + 1, ...}
std::vector<int> consecutive(int count, int first = 0);

}  // namespace lockstep::test::launchers
