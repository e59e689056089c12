#include "lockstep/job_files/internal/deepspeed.h"

#include <algorithm>
#include <map>
#include <set>

#include <fmt/ranges.h>

#include "lockstep/framework/internal/text.h"
#include "lockstep/job_files/internal/addresses.h"
#include "lockstep/job_files/internal/process.h"

namespace lockstep::test::launchers {
namespace {

using lockstep::internal::split;
using lockstep::internal::trim;

struct WorkerHost {
  std::string name;
  std::vector<int> gpus;
};

std::vector<WorkerHost> read_host_file(const Files::File& file, int line, Budget& budget) {
  require_known(file.text, "deepspeed's host file", line);
  budget.spend(4 * std::ssize(file.text), line);
  std::vector<WorkerHost> hosts;
  std::set<std::string_view> seen;
  for (std::string_view entry : split(file.text, '\n')) {
    entry = trim(entry);
    if (entry.empty() || entry.starts_with('#')) continue;
    const std::string_view name = entry.substr(0, entry.find_first_of(" \t"));
    std::string_view rest = trim(entry.substr(name.size()));
    rest = rest.starts_with("slots=") ? rest.substr(6) : "";
    const auto slots =
        lockstep::internal::parse_integer(rest.substr(0, rest.find_first_not_of("0123456789")));
    if (!slots || *slots < 1 || *slots > kMaxGpusPerNode) {
      refuse(line, "deepspeed refuses \"{}\" in its host file. Write NAME slots=GPUS.",
             entry.substr(0, 80));
    }
    if (!seen.insert(name).second)
      refuse(line, "deepspeed refuses a host file that has {} twice.", name);
    budget.spend(500, line);
    hosts.push_back({std::string(name), consecutive(*slots)});
  }
  if (hosts.empty()) refuse(line, "deepspeed refuses an empty host file.");
  return hosts;
}

/// Applies --include or --exclude, such as "a@b:0,2".
void apply_filter(const Option& filter, std::vector<WorkerHost>& hosts) {
  std::map<std::string_view, std::vector<int>> named;
  for (const auto item : split(filter.text(), '@')) {
    const auto fields = split(item, ':');
    const auto host = std::ranges::find(hosts, fields.front(), &WorkerHost::name);
    if (host == hosts.end()) {
      cannot_tell(filter.line, "{} names a host that is in no host file which was read.",
                  filter.written());
    }
    std::vector<int>& gpus = named[fields.front()] =
        fields.size() == 1 ? host->gpus : std::vector<int>{};
    for (const auto gpu :
         fields.size() == 1 ? std::vector<std::string_view>{} : split(fields.back(), ',')) {
      gpus.push_back(filter.number(0, gpu));
      if (gpus.back() < std::ssize(host->gpus)) continue;
      refuse(filter.line, "{} names GPU {}, but {} has {}.", filter.written(), gpus.back(),
             host->name, host->gpus.size());
    }
  }
  std::erase_if(hosts, [&](WorkerHost& host) {
    const std::vector<int>& gpus = named[host.name];
    std::erase_if(host.gpus, [&](int gpu) {
      return (std::ranges::count(gpus, gpu) > 0) == (filter.name == "exclude");
    });
    return host.gpus.empty();
  });
  if (hosts.empty()) refuse(filter.line, "{} leaves no GPU.", filter.written());
}

std::vector<WorkerHost> own_node(const Agent& runner, const Allocation& allocation) {
  const Options& options = runner.options;
  if (const Option* path = options.find("hostfile");
      path != nullptr && allocation.cluster.nodes.size() > 1) {
    cannot_tell(path->line,
                "deepspeed takes its hosts from {}, which the script does not write in a way that "
                "is followed. Put it beside this file.",
                shown(path->values.front()));
  }
  if (options.count("num_nodes") > 1) {
    cannot_tell(options.line("num_nodes"),
                "Without a host file deepspeed refuses several nodes. If the site has "
                "/job/hostfile, put it beside this file and name it with --hostfile.");
  }
  const int gpus = static_cast<int>(allocation.launch.allocated_gpus[runner.process.node].size());
  if (gpus == 0 && options.find("num_gpus") == nullptr)
    require_known(unknown_gpus(), "deepspeed's process count", runner.line);
  const bool selects =
      options.find("include") || options.find("exclude") || options.find("num_gpus");
  if (selects) return {{"localhost", consecutive(gpus)}};
  std::vector<int> visible = visible_gpus_of(runner.process, allocation.cluster);
  if (visible.empty())
    cannot_tell(runner.line,
                "CUDA_VISIBLE_DEVICES leaves deepspeed no GPU that is known to be the job's.");
  return {{"localhost", std::move(visible)}};
}

}  // namespace

const OptionTable& deepspeed_table() {
  static const OptionTable table(
      "deepspeed",
      "hostfile|H= include|i= exclude|e= num_nodes= min_elastic_nodes= max_elastic_nodes= "
      "num_gpus|num_accelerators= master_port= master_addr= node_rank= launcher= launcher_args= "
      "module no_python no_local_rank no_ssh no_ssh_check force_multi save_pid "
      "enable_each_rank_log= autotuning= elastic_training bind_cores_to_rank bind_core_list= "
      "ssh_port= venv_script= log_level= quiet|q",
      {});
  return table;
}

std::vector<Agent> deepspeed_as_torchrun(const Agent& runner, const Allocation& allocation,
                                         Surroundings& world) {
  const Options& options = runner.options;
  const int line = runner.line;
  const Option* filter = options.find(options.find("include") != nullptr ? "include" : "exclude");
  if (filter != nullptr && filter->text().empty()) filter = nullptr;
  if (filter != nullptr && (options.find("num_nodes") || options.find("num_gpus"))) {
    refuse(filter->line, "deepspeed refuses --{} beside --num_nodes or --num_gpus. Keep one.",
           filter->name);
  }
  if (options.unread && filter == nullptr && options.find("num_gpus") == nullptr) {
    require_known(options.unread->text, options.unread->text, options.unread->line);
  }
  const Option* path = options.find("hostfile");
  const Files::File* file =
      path != nullptr ? world.files.open(path->values.front(), line, world.remarks) : nullptr;
  std::vector<WorkerHost> hosts =
      file != nullptr ? read_host_file(*file, line, world.budget) : own_node(runner, allocation);
  if (filter != nullptr) apply_filter(*filter, hosts);
  hosts.resize(std::min<size_t>(hosts.size(), options.count("num_nodes").value_or(kMaxProcesses)));

  const Cluster& cluster = allocation.cluster;
  const Option* own_rank = options.find("no_ssh") != nullptr ? options.find("node_rank") : nullptr;
  std::vector<Agent> agents;
  for (int rank = 0; rank < std::ssize(hosts); ++rank) {
    if (own_rank != nullptr && own_rank->number(0) != rank) continue;
    WorkerHost& host = hosts[rank];
    if (const auto count = options.count("num_gpus")) host.gpus = consecutive(*count);
    world.budget.spend(5000 + 4 * std::ssize(cluster.nodes) + 10 * std::ssize(host.gpus), line);
    const bool here = own_rank != nullptr || hosts.size() == 1;
    const auto node = here ? runner.process.node : find_node(host.name, cluster, allocation.launch);
    if (!node) {
      cannot_tell(line,
                  "deepspeed is to use the host {}, which the job may not get. Name its hosts with "
                  "--sbatch \"--nodelist=HOSTS\".",
                  host.name);
    }
    Agent& agent = agents.emplace_back(runner.process, Options(), line, runner.launcher);
    agent.process.node = *node;
    agent.process.env["CUDA_VISIBLE_DEVICES"] = fmt::format("{}", fmt::join(host.gpus, ","));
    agent.options.add({"nnodes", {std::to_string(hosts.size())}, line});
    agent.options.add({"node-rank", {std::to_string(rank)}, line});
    agent.options.add({"nproc-per-node", {std::to_string(host.gpus.size())}, line});
    const Option* address = file != nullptr ? options.find("master_addr") : nullptr;
    const Option* port = options.find("master_port");
    agent.options.add({"master-addr",
                       {address != nullptr  ? address->values.front()
                        : hosts.size() == 1 ? "127.0.0.1"
                                            : hosts.front().name},
                       line});
    agent.options.add({"master-port", {port != nullptr ? port->values.front() : "29500"}, line});
  }
  if (agents.empty()) refuse(line, "deepspeed's --node_rank is that of none of its hosts.");
  return agents;
}

}  // namespace lockstep::test::launchers
