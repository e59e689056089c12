#include "lockstep/job_files/internal/lsf.h"

#include <algorithm>
#include <map>

#include <fmt/ranges.h>

#include "lockstep/framework/internal/text.h"

namespace lockstep::test::launchers {
namespace {

/// The number after `key` in a value such as "num=4:mode=shared" or "span[ptile=8]".
std::optional<int> number_after(const Option* option, std::string_view key) {
  if (option == nullptr || option->values.front().find(key) == std::string::npos)
    return std::nullopt;
  const std::string_view text = option->text();
  const std::string_view rest = text.substr(text.find(key) + key.size());
  return option->number(0, rest.substr(0, rest.find_first_of(":,]/ ")));
}

}  // namespace

Allocation submit_to_lsf(const Words& words, std::optional<int> gpus_per_node) {
  Options options;
  Option requirements{"R", {""}};
  for (size_t i = 0; i + 1 < words.size(); ++i) {
    const auto& [flag, line] = words[i];
    if (flag == "-R") {
      requirements.values.front() += " " + words[i + 1].text;
      requirements.line = line;
    } else if (flag == "-n" || flag == "-nnodes" || flag == "-gpu") {
      options.add({flag.substr(1), {words[i + 1].text}, line});
    }
  }
  const Option* count = options.find("n");
  const int slots = count != nullptr
                        ? count->number(1, lockstep::internal::split(count->text(), ',').front())
                        : 1;
  const auto tile = number_after(&requirements, "ptile=");
  const int per_host = std::clamp(tile.value_or(slots), 1, slots);
  const auto whole_nodes = options.count("nnodes");
  std::vector<Share> shares(whole_nodes.value_or((slots + per_host - 1) / per_host), {per_host});
  if (!whole_nodes && slots % per_host != 0) shares.back().slots = slots % per_host;
  if (const Option* gpu = options.find("gpu")) {
    const int gpus = number_after(gpu, "num=").value_or(1);
    const bool per_task = gpu->text().find("/task") != std::string::npos;
    for (Share& share : shares) {
      share.gpus = static_cast<int>(
          std::min<int64_t>(int64_t{gpus} * (per_task ? share.slots : 1), kMaxProcesses));
    }
  }

  Allocation allocation = allocate(shares, gpus_per_node);
  if (slots > 1 && !tile && !whole_nodes && number_after(&requirements, "hosts=") != 1) {
    allocation.doubt = "Without a span[] requirement, LSF may spread the slots over several hosts.";
  }
  // Under -nnodes the lists start with a launch node, which runs no task.
  const std::string launch_node = whole_nodes ? "batch1" : "";
  std::string hosts = (whole_nodes ? launch_node + " " : "") + slot_list(allocation, ' ');
  hosts.pop_back();
  std::string counts = whole_nodes ? launch_node + " 1 " : "";
  for (const auto& [node, its_slots] : allocation.slots) {
    counts += fmt::format("{} {} ", allocation.cluster.nodes[node].name, its_slots);
  }
  Variables& env = allocation.batch.env;
  env["LSB_JOBID"] = "1000";
  env["LSB_HOSTS"] = hosts;
  env["LSB_MCPU_HOSTS"] = counts;
  if (!whole_nodes) env["LSB_DJOB_NUMPROC"] = std::to_string(slots);
  env["LSB_DJOB_HOSTFILE"] = env["LSB_DJOB_RANKFILE"] = "/lsf/1000.hostfile";
  std::ranges::replace(hosts, ' ', '\n');
  allocation.launch.files[env["LSB_DJOB_HOSTFILE"]] = hosts + "\n";
  return allocation;
}

const OptionTable& jsrun_table() {
  static const OptionTable table(
      "jsrun",
      "nrs|n= tasks_per_rs|a= cpu_per_rs|c= gpu_per_rs|g= rs_per_host|r= np|p= bind|b= smpiargs= "
      "launch_distribution|d= latency_priority|l= env|E= stdio_mode|e= stdio_stdout|o= "
      "stdio_stderr|k= chdir|h= memory_per_rs|m= exit_on_error|X=",
      {.others = OptionTable::Others::kUnknown});
  return table;
}

std::vector<ProcessSpec> start_resource_sets(const Options& options, const ProcessSpec& jsrun,
                                             const Cluster& cluster, int line) {
  const int64_t nodes = std::ssize(cluster.nodes);
  const auto per_host_given = options.count("rs_per_host");
  const bool counted = options.text("nrs").value_or("ALL_HOSTS") != "ALL_HOSTS";
  if (!counted && !per_host_given)
    cannot_tell(line, "Without -n or -r, jsrun's tasks depend on the hardware.");
  const int64_t sets = counted ? *options.count("nrs") : nodes * *per_host_given;
  const int64_t per_host = per_host_given.value_or(static_cast<int>((sets + nodes - 1) / nodes));
  const int64_t per_set =
      options.count("tasks_per_rs")
          .value_or(static_cast<int>(std::max<int64_t>(options.count("np").value_or(0) / sets, 1)));
  if (sets * per_set > kMaxProcesses)
    cannot_tell(line, "jsrun's tasks are above the limit of {}.", kMaxProcesses);
  if (sets > nodes * per_host) {
    refuse(line, "jsrun is to place {} resource sets, but the job's hosts take only {}.", sets,
           nodes * per_host);
  }
  const Option* asked = options.find("gpu_per_rs");
  const int on_node = cluster.nodes.front().gpus;
  const int gpus = asked == nullptr ? 0 : asked->text() == "ALL_GPUS" ? on_node : asked->number(0);
  if (gpus > 0 && on_node == 0) {
    cannot_tell(line,
                "jsrun asks for GPUs, which the directives do not count. Give a node's GPUs with "
                "--gpus-per-node N.");
  }
  if (per_host * gpus > on_node) {
    refuse(line, "jsrun asks for {} GPUs on a host with {}. Lower -g or -r.", per_host * gpus,
           on_node);
  }
  std::vector<ProcessSpec> tasks;
  for (int64_t set = 0; set < sets; ++set) {
    ProcessSpec task{.node = static_cast<int>(set / per_host), .env = jsrun.env};
    const int first = static_cast<int>(set % per_host) * gpus;
    task.env["CUDA_VISIBLE_DEVICES"] = fmt::format("{}", fmt::join(consecutive(gpus, first), ","));
    task.env.erase("LSB_HOSTS");  // A copy in each task would make the launch quadratic.
    tasks.insert(tasks.end(), per_set, task);
  }
  number_jsrun_tasks(tasks);
  return tasks;
}

void number_jsrun_tasks(std::vector<ProcessSpec>& tasks) {
  std::map<int, int> on_node;
  for (size_t rank = 0; rank < tasks.size(); ++rank) {
    Variables& env = tasks[rank].env;
    env["JSM_NAMESPACE_RANK"] = std::to_string(rank);
    env["JSM_NAMESPACE_SIZE"] = std::to_string(tasks.size());
    env["JSM_NAMESPACE_LOCAL_RANK"] = std::to_string(on_node[tasks[rank].node]++);
  }
  for (ProcessSpec& task : tasks)
    task.env["JSM_NAMESPACE_LOCAL_SIZE"] = std::to_string(on_node[task.node]);
}

}  // namespace lockstep::test::launchers
