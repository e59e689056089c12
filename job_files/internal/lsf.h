// What bsub allocates, and the tasks that jsrun starts.
#pragma once

#include <optional>
#include <vector>

#include "lockstep/job_files/internal/allocation.h"

namespace lockstep::test::launchers {

/// `words` are bsub's options.
Allocation submit_to_lsf(const Words& words, std::optional<int> gpus_per_node);

const OptionTable& jsrun_table();

/// In rank order. The resource sets are spread evenly, unless --rs_per_host says otherwise.
std::vector<ProcessSpec> start_resource_sets(const Options& options, const ProcessSpec& jsrun,
                                             const Cluster& cluster, int line);

/// Gives tasks, which are in rank order, jsrun's variables.
void number_jsrun_tasks(std::vector<ProcessSpec>& tasks);

}  // namespace lockstep::test::launchers
