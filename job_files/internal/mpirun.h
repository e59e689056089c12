// The ranks that mpirun starts: Open MPI 4's, or where its options say so that of MPICH, Intel MPI
// or Cray.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "lockstep/job_files/internal/options.h"
#include "lockstep/job_files/launch.h"

namespace lockstep::test::launchers {

const OptionTable& mpirun_table();

struct Slots {
  int node = 0;  ///< An index into Cluster::nodes.
  int count = 0;
};

struct Mpirun {
  Options options;
  ProcessSpec process;
  /// What a scheduler allocated. If empty, the hosts are the cluster's nodes, as from a host file.
  /// One that does not state its CPUs has a slot for each GPU, or its share of the ranks if more.
  std::vector<Slots> allocation;
  int line = 0;
  std::optional<std::string> host_file;  ///< What --hostfile holds, if that is known.
};

/// In rank order. Ranks on other nodes inherit only the cluster's variables and those named by -x,
/// unless a scheduler carries the rest.
std::vector<ProcessSpec> start_ranks(const Mpirun& mpirun, const Cluster& cluster);

}  // namespace lockstep::test::launchers
