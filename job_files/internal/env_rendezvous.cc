#include "lockstep/job_files/internal/env_rendezvous.h"

#include <algorithm>
#include <set>

namespace lockstep::test::launchers {

int line_of(const JobFile& job, const std::string& name) {
  return job.lines.contains(name) ? job.lines.at(name) : job.line;
}

void check_env_rendezvous(const Start& start, const JobFile& job, Remarks& remarks) {
  const std::vector<ProcessSpec>& processes = job.launch.processes;
  if (processes.size() == 1) return;
  const Variables& env = processes.front().env;
  std::set<int> nodes;
  for (const ProcessSpec& process : processes) nodes.insert(process.node);
  const bool shares_nodes = nodes.size() < processes.size();

  // A program that is given its meeting point as an argument needs none of these variables.
  const bool told =
      find_argument(start.command, {"master_addr", "dist_url", "init_method", "main_address"})
          .has_value();
  for (const auto& [name, line] : start.context.unexported) {
    if (env.contains(name) || told) continue;
    remarks.warn("not_exported", line,
                 fmt::format("{0} is set but not exported, so {1} does not get it. If the program "
                             "reads it, write export {0}.",
                             name, job.program));
  }
  for (const char* name : {"MASTER_ADDR", "MASTER_PORT"}) {
    if (told || processes.back().env.contains(name) || start.context.unexported.contains(name))
      continue;
    if (start.context.lines.contains(name) && !job.launchers.empty()) {
      remarks.warn("not_exported", job.line,
                   fmt::format("{} is exported, but {} does not pass it on to every task. If the "
                               "program reads it, name it in the launcher's options.",
                               name, job.launchers.back()));
    } else if (env.contains("RANK")) {
      remarks.warn("not_exported", line_of(job, "RANK"),
                   fmt::format("RANK is exported, but {0} is not, and init_process_group needs it "
                               "too. Export {0}, unless the program sets it.",
                               name));
    }
  }

  const auto warn_of_same_rank = [&](const std::string& what, int line) {
    remarks.warn(
        "same_rank", line,
        fmt::format(
            "{} in all {} tasks, since the script expands it once. If the program "
            "takes its rank from there, have each task expand it, as in srun bash -c '...'.",
            what, processes.size()));
  };
  for (const auto& [name, must_differ] : {std::pair{"RANK", true},
                                          {"LOCAL_RANK", shares_nodes && job.gpus_per_process > 1},
                                          {"NODE_RANK", nodes.size() > 1}}) {
    const auto same = [&](const ProcessSpec& process) {
      return process.env.contains(name) && process.env.at(name) == env.at(name);
    };
    if (must_differ && env.contains(name) && std::ranges::all_of(processes, same)) {
      warn_of_same_rank(fmt::format("{} is {}", name, env.at(name)), line_of(job, name));
    }
  }
  if (const auto& argument = start.same_rank) {
    const bool must_differ = argument->starts_with("--node")
                                 ? nodes.size() > 1
                                 : !argument->starts_with("--local") || shares_nodes;
    if (must_differ) warn_of_same_rank("The program gets " + *argument, job.line);
  }

  const auto size = env.find("WORLD_SIZE");
  if (size != env.end() && !size->second.empty() &&
      size->second != std::to_string(processes.size()) &&
      (shares_nodes || job.gpus_per_process <= 1)) {
    remarks.warn("wrong_world_size", line_of(job, "WORLD_SIZE"),
                 fmt::format("WORLD_SIZE is {}, but {} processes start. A program that reads it "
                             "never gets past init_process_group, or leaves ranks out.",
                             size->second, processes.size()));
  }
  if (shares_nodes && job.gpus_per_process == 1 &&
      job.cluster.nodes[processes.front().node].gpus > 1 &&
      !(env.contains("LOCAL_RANK") && processes.back().env.contains("LOCAL_RANK") &&
        processes.back().env.at("LOCAL_RANK") == "0")) {
    remarks.warn(
        "local_rank_as_device", line_of(job, "--gpus-per-task"),
        "Each task sees one GPU, as cuda:0. That suits a program that uses cuda:0, but one "
        "that selects its device by local rank fails in all but a node's first task.");
  }
}

}  // namespace lockstep::test::launchers
