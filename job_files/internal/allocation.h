// What a scheduler gives to a batch script: Slurm, PBS or LSF.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "lockstep/job_files/internal/mpirun.h"
#include "lockstep/job_files/internal/slurm_job.h"

namespace lockstep::test::launchers {

struct Allocation {
  Cluster cluster;
  Launch launch;  ///< With the GPUs and the scheduler's files, and no processes yet.
  ProcessSpec batch;
  std::vector<Slots> slots;
  std::optional<SlurmJob> slurm;
  /// A sentence that says why a failure would not be certain.
  std::string doubt;

  bool has_gpus() const;
};

/// A host's share of a job.
struct Share {
  int slots = 1;
  int gpus = 0;
};

/// A made-up node for each share. If none has GPUs, each gets `gpus_per_node`.
Allocation allocate(const std::vector<Share>& shares, std::optional<int> gpus_per_node);

/// Each host's name once for each of its slots, with `separator` after each.
std::string slot_list(const Allocation& allocation, char separator);

/// The words of the lines that start with `marker`, such as "#PBS".
Words directive_words(std::string_view script, std::string_view marker, int first_line);

}  // namespace lockstep::test::launchers
