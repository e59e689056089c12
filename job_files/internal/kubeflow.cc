#include "lockstep/job_files/internal/kubeflow.h"

#include "lockstep/framework/internal/text.h"
#include "lockstep/job_files/internal/refusal.h"
#include "lockstep/job_files/internal/slurm_job.h"

namespace lockstep::test::launchers {
namespace {

using lockstep::internal::counted;

Variables operator_variables(const PyTorchJob& job, int pods, int rank) {
  Variables env = job.elastic.value_or(Variables{});
  env["PYTHONUNBUFFERED"] = "0";
  env.emplace("PET_NPROC_PER_NODE", job.nproc_per_node);
  env.emplace("PET_NNODES", std::to_string(job.elastic ? job.workers.count : pods));
  if (job.elastic) {
    env.emplace("PET_RDZV_BACKEND", "c10d");
    env.emplace("PET_RDZV_ENDPOINT", fmt::format("{}-worker-0:{}", job.name, job.workers.port));
  }
  if (job.master.count > 0) {
    const int per_pod = lockstep::internal::parse_integer(job.nproc_per_node).value_or(1);
    env["MASTER_ADDR"] = env["PET_MASTER_ADDR"] = job.name + "-master-0";
    env["MASTER_PORT"] = env["PET_MASTER_PORT"] = std::to_string(job.master.port);
    env["RANK"] = env["PET_NODE_RANK"] = std::to_string(rank);
    env["WORLD_SIZE"] = std::to_string(int64_t{pods} * per_pod);
  }
  return env;
}

void add_pod(std::string name, int index, const Replicas& replicas, Variables env,
             std::vector<Pod>& pods) {
  constexpr int64_t kMaxBytes = int64_t{32} << 20;
  int64_t bytes = 0;
  for (const auto& [variable, value] : replicas.env)
    bytes += 100 + std::ssize(variable) + std::ssize(value);
  for (const Word& word : replicas.command) bytes += 50 + std::ssize(word.text);
  bytes += 400 * (std::ssize(replicas.index_variables) + std::ssize(replicas.name_variables));
  if (pods.size() == kMaxProcesses || bytes * std::ssize(pods) > kMaxBytes) {
    cannot_tell(
        replicas.line,
        "The job is above the limit of {} pods, or of 32 MiB for their commands and variables.",
        kMaxProcesses);
  }
  env["KUBERNETES_PORT"] = "tcp://127.0.0.1:443";
  for (const std::string& variable : replicas.index_variables)
    env.emplace(variable, std::to_string(index));
  for (const std::string& variable : replicas.name_variables) env.emplace(variable, name);
  const Variables own = env;
  for (const auto& [variable, value] : replicas.env) {
    env.emplace(variable, value.find("$(") == std::string::npos || replicas.index_variables.empty()
                              ? value
                              : substitute(value, own));
  }
  pods.push_back({std::move(name), replicas.gpus, std::move(env), replicas.command, replicas.line});
}

}  // namespace

std::vector<Pod> pods_of(const PyTorchJob& job) {
  const int count = job.master.count + job.workers.count;
  std::vector<Pod> pods;
  for (const auto& [role, replicas] :
       {std::pair{"master", &job.master}, {"worker", &job.workers}}) {
    for (int i = 0; i < replicas->count; ++i) {
      add_pod(fmt::format("{}-{}-{}", job.name, role, i), i, *replicas,
              operator_variables(job, count, static_cast<int>(pods.size())), pods);
    }
  }
  return pods;
}

void add_indexed_pods(const std::string& job, const Replicas& replicas, std::vector<Pod>& pods) {
  for (int i = 0; i < replicas.count; ++i) {
    add_pod(fmt::format("{}-{}", job, i), i, replicas,
            {{"JOB_COMPLETION_INDEX", std::to_string(i)}}, pods);
  }
}

Launch schedule(const std::vector<Pod>& pods, const Cluster& cluster) {
  if (pods.size() > cluster.nodes.size()) {
    refuse(pods.back().line, "The job has {}, one for each node, but the cluster has {}.",
           counted(std::ssize(pods), "pod"), counted(std::ssize(cluster.nodes), "node"));
  }
  Launch launch;
  launch.allocated_gpus.resize(cluster.nodes.size());
  for (int i = 0; i < std::ssize(pods); ++i) {
    const Pod& pod = pods[i];
    const Node& node = cluster.nodes[i];
    if (pod.gpus > node.gpus) {
      refuse(pod.line, "A pod asks for {}, but {} has {}, so it is never scheduled.",
             counted(*pod.gpus, "GPU"), node.name, node.gpus);
    }
    launch.allocated_gpus[i] = consecutive(pod.gpus.value_or(node.gpus));
    ProcessSpec process{i, pod.env, launch.allocated_gpus[i]};
    process.env.insert(cluster.env.begin(), cluster.env.end());
    launch.processes.push_back(std::move(process));
    launch.host_aliases[pod.name] = i;
  }
  return launch;
}

std::string substitute(std::string_view text, const Variables& env) {
  constexpr size_t kMaxName = 256;
  constexpr size_t kMaxLength = size_t{1} << 17;  // What Linux allows one argument.
  std::string result;
  while (!text.empty()) {
    size_t used = text.starts_with("$$") ? 2 : 1;
    std::string_view value = text.substr(0, 1);
    const size_t close =
        text.starts_with("$(") ? text.substr(0, kMaxName).find(')') : std::string_view::npos;
    if (close != std::string_view::npos) {
      used = close + 1;
      const auto found = env.find(std::string(text.substr(2, close - 2)));
      value = found != env.end() ? found->second : text.substr(0, used);
    }
    result += value;
    if (result.size() > kMaxLength)
      cannot_tell(0, "A value grows past the limit of {} bytes.", kMaxLength);
    text.remove_prefix(used);
  }
  return result;
}

}  // namespace lockstep::test::launchers
