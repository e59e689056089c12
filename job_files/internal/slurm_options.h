// The options of sbatch and srun, and what those that bear on placement ask for.
#pragma once

#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "lockstep/framework/host/variables.h"
#include "lockstep/job_files/internal/options.h"
#include "lockstep/job_files/internal/refusal.h"

namespace lockstep::test::launchers {

/// sbatch copies these options into variables, from which srun reads them back.
inline constexpr std::pair<const char*, const char*> kSlurmOptionVariables[] = {
    {"cpus-per-task", "SLURM_CPUS_PER_TASK"},
    {"distribution", "SLURM_DISTRIBUTION"},
    {"gpu-bind", "SLURM_GPU_BIND"},
    {"gpus", "SLURM_GPUS"},
    {"gpus-per-node", "SLURM_GPUS_PER_NODE"},
    {"gpus-per-task", "SLURM_GPUS_PER_TASK"},
    {"ntasks-per-gpu", "SLURM_NTASKS_PER_GPU"},
    {"ntasks-per-node", "SLURM_NTASKS_PER_NODE"},
    {"tres-per-task", "SLURM_TRES_PER_TASK"},
};

const OptionTable& sbatch_table();
const OptionTable& srun_table();

/// Splits what follows "#SBATCH" as sbatch does: with quotes and comments, but no expansion.
Words split_directive(std::string_view text, int line);

/// The options in a script's directives. Warns of those that sbatch would pass over in silence.
Options read_directives(std::string_view script, int first_line, Remarks& remarks);

/// Warns of the options that are taken to be a plugin's.
void warn_of_foreign_options(const Options& options, std::string_view program, Remarks& remarks);

/// Refuses options that no release of Slurm takes together, and warns of those that some do not.
void check_conflicts(const Options& options, std::string_view program, Remarks& remarks);

/// The options that sbatch takes from SBATCH_ variables, and then from its command line. Both
/// overrule a script's directives.
Options submission_options(const Variables& env, std::string_view command_line);

struct Resources {
  explicit Resources(const Options& options);

  std::optional<int> min_nodes;
  std::optional<int> max_nodes;
  std::optional<int> tasks;
  std::optional<int> tasks_per_node;
  std::optional<int> tasks_per_gpu;
  std::optional<int> gpus;
  std::optional<int> gpus_per_node;  ///< From --gres if it names GPUs, or else --gpus-per-node.
  std::optional<int> gpus_per_task;
  std::vector<std::string> hosts;  ///< Sorted, and each once.
  std::set<std::string> excluded;

  bool asks_for_gpus() const { return gpus > 0 || gpus_per_node > 0 || gpus_per_task > 0; }
};

/// The count in a value such as "4", "a100:4" or "a100:2,v100:2".
int typed_gpu_count(const Option& option);

}  // namespace lockstep::test::launchers
