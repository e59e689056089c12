#include "lockstep/job_files/internal/slurm_batch.h"

#include <algorithm>

#include <fmt/ranges.h>

#include "lockstep/framework/internal/text.h"
#include "lockstep/job_files/internal/slurm_notation.h"

namespace lockstep::test::launchers {
namespace {

/// Makes the job the first task of an array such as "0-15:4%2" or "1,3,5".
void enter_array(const Option& array, int64_t job_id, Variables& env) {
  using lockstep::internal::split;
  int64_t count = 0;
  int least = kMaxProcesses;
  int most = 0;
  int step = 1;
  for (const auto item : split(split(array.text(), '%').front(), ',')) {
    const auto fields = split(item, ':');
    const auto ends = split(fields.front(), '-');
    const int first = array.number(0, ends.front());
    step = fields.size() > 1 ? array.number(1, fields.back()) : 1;
    const int strides = (array.number(first, ends.back()) - first) / step;
    count += strides + 1;
    least = std::min(least, first);
    most = std::max(most, first + strides * step);
  }
  env["SLURM_ARRAY_JOB_ID"] = std::to_string(job_id);
  env["SLURM_ARRAY_TASK_ID"] = env["SLURM_ARRAY_TASK_MIN"] = std::to_string(least);
  env["SLURM_ARRAY_TASK_MAX"] = std::to_string(most);
  env["SLURM_ARRAY_TASK_COUNT"] = std::to_string(count);
  env["SLURM_ARRAY_TASK_STEP"] = std::to_string(step);
  // Only the last task keeps the array's id as its own.
  if (count > 1)
    env["SLURM_JOB_ID"] = env["SLURM_JOBID"] = fmt::to_string(static_cast<uint64_t>(job_id) + 1);
}

}  // namespace

ProcessSpec batch_process(const SlurmJob& job, const Resources& r, const Cluster& cluster) {
  std::vector<std::string> hosts;
  std::vector<int> tasks;
  std::vector<int> cpus;
  int total_tasks = 0;
  for (const auto& node : job.nodes) {
    hosts.push_back(cluster.nodes[node.node].name);
    tasks.push_back(r.tasks_per_node.value_or(node.tasks));
    cpus.push_back(node.cpus);
    total_tasks += node.tasks;
  }
  const AllocatedNode& first = job.nodes.front();
  ProcessSpec batch{.node = first.node, .env = cluster.env};
  Variables& env = batch.env;
  env["SLURM_JOB_ID"] = env["SLURM_JOBID"] = std::to_string(job.site.job_id);
  const Option* name = job.options.find("job-name");
  env["SLURM_JOB_NAME"] = name != nullptr ? name->values.front() : "job.sh";
  if (const Option* exported = job.options.find("export")) {
    for (const auto item : lockstep::internal::split(exported->values.front(), ',')) {
      const size_t equals = item.find('=');
      if (equals != std::string_view::npos)
        env[std::string(item.substr(0, equals))] = item.substr(equals + 1);
    }
  }
  env["SLURM_JOB_NODELIST"] = env["SLURM_NODELIST"] = compress_hosts(hosts);
  env["SLURM_JOB_NUM_NODES"] = env["SLURM_NNODES"] = std::to_string(hosts.size());
  env["SLURM_TASKS_PER_NODE"] = fold_counts(tasks);
  env["SLURM_JOB_CPUS_PER_NODE"] = fold_counts(cpus);
  env["SLURM_CPUS_ON_NODE"] = std::to_string(first.cpus);
  env["SLURMD_NODENAME"] = hosts.front();
  env["SLURM_PROCID"] = env["SLURM_LOCALID"] = env["SLURM_NODEID"] = env["SLURM_GTIDS"] = "0";
  if (r.tasks || r.tasks_per_node || r.tasks_per_gpu || r.gpus_per_task) {
    env["SLURM_NTASKS"] = env["SLURM_NPROCS"] = std::to_string(total_tasks);
  }
  for (const auto& [option, variable] : kSlurmOptionVariables) {
    if (const auto value = job.options.text(option)) env[variable] = *value;
  }
  if (const Option* array = job.options.find("array")) enter_array(*array, job.site.job_id, env);
  if (job.site.restart_count > 0)
    env["SLURM_RESTART_COUNT"] = std::to_string(job.site.restart_count);
  if (first.gpus > 0) {
    env["CUDA_VISIBLE_DEVICES"] = env["SLURM_JOB_GPUS"] =
        fmt::format("{}", fmt::join(consecutive(first.gpus), ","));
    env["SLURM_GPUS_ON_NODE"] = std::to_string(first.gpus);
  }
  if (job.site.constrain_devices) batch.accessible_gpus = consecutive(first.gpus);
  return batch;
}

}  // namespace lockstep::test::launchers
