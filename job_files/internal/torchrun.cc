#include "lockstep/job_files/internal/torchrun.h"

#include <algorithm>
#include <set>

#include <fmt/ranges.h>

#include "lockstep/framework/internal/text.h"
#include "lockstep/job_files/internal/addresses.h"
#include "lockstep/job_files/internal/process.h"
#include "lockstep/job_files/internal/unknown.h"

namespace lockstep::test::launchers {
namespace {

using lockstep::internal::counted;
using lockstep::internal::parse_integer;

constexpr int kStaticPort = 29500;
constexpr int kC10dPort = 29400;

/// The agent's options, over those in its PET_ variables.
Options all_options(const Agent& agent) {
  Options options;
  const Variables& env = agent.process.env;
  for (auto it = env.lower_bound("PET_"); it != env.end() && it->first.starts_with("PET_"); ++it) {
    std::string name = lockstep::internal::lower_case(it->first.substr(4));
    std::ranges::replace(name, '_', '-');
    if (name != "standalone" || it->second != "0") options.add({name, {it->second}, agent.line});
  }
  options.add(agent.options);
  if (options.unread && options.find("nproc-per-node") == nullptr) {
    require_known(options.unread->text, options.unread->text, options.unread->line);
  }
  return options;
}

struct Settings {
  Settings(const Agent& agent, const Cluster& cluster, const std::string& first_host)
      : agent(&agent), options(all_options(agent)) {
    if (const Option* nodes = options.find("nnodes")) {
      const auto bounds = lockstep::internal::split(nodes->text(), ':');
      min_nodes = nodes->number(1, bounds.front());
      max_nodes = nodes->number(min_nodes, bounds.back());
    }
    read_workers(cluster);

    const Option* endpoint = options.find("rdzv-endpoint");
    if (endpoint != nullptr && endpoint->values.front().empty()) endpoint = nullptr;
    is_static = options.text("rdzv-backend").value_or("static") == "static";
    standalone =
        options.find("standalone") != nullptr ||
        (is_static && max_nodes == 1 && endpoint == nullptr && !options.find("master-port"));
    if (standalone) is_static = false;
    if (const Option* rank = options.find("node-rank"); rank != nullptr && is_static) {
      node_rank = rank->number(0);
    }
    if (const Option* id = options.find("rdzv-id"))
      run_id = shown(with_unset_as_empty(id->values.front()));

    port = is_static ? kStaticPort : kC10dPort;
    if (standalone) {
      port = 0;
    } else if (endpoint != nullptr) {
      const std::string& text = endpoint->values.front();
      const size_t colon = last_colon(text);
      read_host(*endpoint, text.substr(0, colon), first_host);
      if (colon != std::string::npos) read_port(*endpoint, text.substr(colon + 1));
    } else if (is_static) {
      if (const Option* given = options.find("master-addr"))
        read_host(*given, given->values.front(), first_host);
      if (const Option* given = options.find("master-port"))
        read_port(*given, given->values.front());
    }
  }

  int line(std::string_view option) const {
    return options.line(option) > 0 ? options.line(option) : agent->line;
  }

  const Agent* agent;
  Options options;
  int min_nodes = 1;
  int max_nodes = 1;
  int workers = 1;
  int node_rank = 0;
  bool is_static = true;
  bool standalone = false;
  bool counts_cpus = false;  ///< Of a node that does not state them.
  std::string run_id = "none";
  std::string host = "127.0.0.1";
  int port = 0;  ///< 0 means any free one.

 private:
  static size_t last_colon(std::string_view text) {
    size_t colon = std::string::npos;
    for (size_t i = 0; i < text.size(); i += std::max<size_t>(mark_length(text.substr(i)), 1)) {
      if (text[i] == ':') colon = i;
    }
    return colon;
  }

  void read_workers(const Cluster& cluster) {
    const Option* option = options.find("nproc-per-node");
    if (option == nullptr) return;
    const std::string& text = option->text();
    if (text != "gpu" && text != "cpu" && text != "auto") {
      workers = option->number(1);
      return;
    }
    const int gpus = visible_gpu_count(agent->process, cluster);
    if (text == "gpu" && gpus == 0) {
      cannot_tell(line("nproc-per-node"),
                  "torchrun has {}, but the job asks for no GPU that it would see. If the site "
                  "gives them unasked, add --gpus-per-node N.",
                  option->written());
    }
    const std::optional<int> cpus = cluster.nodes[agent->process.node].cpus;
    const bool counts_gpus = text != "cpu" && gpus > 0;
    counts_cpus = !counts_gpus && !cpus;
    workers = counts_gpus ? gpus : cpus.value_or(1);
  }

  // An address or port that a command works out is taken to be a good one.
  void read_host(const Option& option, const std::string& text, const std::string& first_host) {
    if (!has_unknown(text) && with_unset_as_empty(text).empty())
      require_known(text, option.written(), option.line);
    host = has_unknown(text) ? first_host : with_unset_as_empty(text);
    if (host.empty() ||
        (!host.starts_with('[') && host.find_first_of(",[ \n") != std::string::npos)) {
      refuse(option.line, "{} names no single host. Give it the first node's name.",
             option.written());
    }
  }

  void read_port(const Option& option, const std::string& text) {
    if (has_unknown(text)) return;
    require_known(text, option.written(), option.line);
    port = parse_integer(text).value_or(-1);
    if (port >= 0 && port <= 65535) return;
    refuse(option.line, "{} has no valid port. Give one from 1 to 65535.", option.written());
  }
};

void check_count(const std::vector<Settings>& agents) {
  const int count = static_cast<int>(agents.size());
  for (const Settings& s : agents) {
    if (s.standalone && count > 1) {
      refuse(s.line(s.options.find("standalone") ? "standalone" : "nnodes"),
             "torchrun runs {0} times, each {1}, so they form {0} separate jobs. Run it once on "
             "each node, with --nnodes, --rdzv-backend=c10d and a shared --rdzv-endpoint.",
             count, s.options.find("standalone") ? "with --standalone" : "for one node");
    }
    const int needed = s.is_static ? s.max_nodes : s.min_nodes;
    if (count < needed) {
      throw Refusal(
          s.line("nnodes"),
          fmt::format(
              "torchrun waits for --nnodes={}, but runs only {}. Start it once on each node (under "
              "Slurm, with srun and one task per node), or set --nnodes={}.",
              needed, counted(count, "time"), count),
          Certainty::kUnlessMoreNodes);
    }
    if (count > s.max_nodes) {
      refuse(s.line("nnodes"),
             "torchrun runs {} times, but its --nnodes is {}. Start it once on each node (under "
             "Slurm, with --ntasks-per-node=1), and set --nnodes to the number of nodes.",
             count, s.max_nodes);
    }
  }
}

void sort_by_node_rank(std::vector<Settings>& agents) {
  std::vector<int> claims(agents.size());
  for (const Settings& s : agents) {
    if (s.node_rank < std::ssize(claims)) ++claims[s.node_rank];
  }
  std::vector<int> missing;
  std::vector<int> repeated;
  for (int rank = 0; rank < std::ssize(claims); ++rank) {
    auto& list = claims[rank] == 0 ? missing : repeated;
    if (claims[rank] != 1 && list.size() < 16) list.push_back(rank);
  }
  if (!missing.empty()) {
    refuse(agents.front().line("node-rank"),
           "torchrun's static rendezvous cannot complete: node ranks [{}] are missing{}. Give each "
           "node its own --node-rank, or use --rdzv-backend=c10d. Under srun, $SLURM_NODEID must "
           "be expanded by each task, as in bash -c '...', and not by the batch script.",
           fmt::join(missing, ", "),
           repeated.empty() ? "" : fmt::format(", and [{}] duplicated", fmt::join(repeated, ", ")));
  }
  std::ranges::sort(agents, {}, &Settings::node_rank);
}

void check_meeting_point(const std::vector<Settings>& agents, const Cluster& cluster,
                         const Launch& launch, Remarks& remarks) {
  const Settings& first = agents.front();
  const int line =
      first.line(first.options.find("rdzv-endpoint") ? "rdzv-endpoint" : "master-addr");
  std::set<int> nodes;
  for (const Settings& s : agents) nodes.insert(s.agent->process.node);
  const auto meeting_node = [&](const Settings& s) {
    return is_loopback(s.host) ? s.agent->process.node : find_node(s.host, cluster, launch);
  };
  const auto host = meeting_node(first);
  for (const Settings& s : agents) {
    const bool same_host =
        (s.host == first.host && !is_loopback(s.host)) || (host && meeting_node(s) == host);
    if (!same_host || s.port != first.port || (s.port == 0 && agents.size() > 1)) {
      refuse(line,
             "torchrun's agents never meet: the one on {} looks for {}:{}, and the one on {} for "
             "{}:{}. Give them all the first node's name, and one port.",
             cluster.nodes[first.agent->process.node].name, first.host, first.port,
             cluster.nodes[s.agent->process.node].name, s.host, s.port);
    }
    if (!s.is_static && s.run_id != first.run_id) {
      refuse(first.line("rdzv-id"),
             "torchrun's agents never meet: their --rdzv-id differs ({} and {}). Use the job's id.",
             first.run_id, s.run_id);
    }
  }
  // etcd is a server of its own.
  if (!host && !first.options.text("rdzv-backend").value_or("").starts_with("etcd")) {
    leave_host_open(first.host, line, remarks);
  }
  if (host && (first.is_static ? *host != first.agent->process.node : !nodes.contains(*host))) {
    refuse(line, "torchrun's agents meet at {}, where {} runs. Name the first node instead.",
           first.host, first.is_static ? "no agent of node rank 0" : "none of them");
  }
  if (std::ranges::count(cluster.ports_in_use, first.port) > 0) {
    refuse(line, "Port {} on {} is held by another job. Give torchrun a different {}.", first.port,
           cluster.nodes[host.value_or(0)].name,
           first.is_static ? "--master-port" : "--rdzv-endpoint");
  }
}

void add_elastic_variables(const Settings& s, int restart_count, Variables& env) {
  env["ROLE_WORLD_SIZE"] = env["WORLD_SIZE"];
  const Option* role = s.options.find("role");
  env["ROLE_NAME"] = role != nullptr ? shown(role->values.front()) : "default";
  env["TORCHELASTIC_RUN_ID"] = s.standalone ? "00000000-0000-4000-8000-000000000000" : s.run_id;
  const Option* restarts = s.options.find("max-restarts");
  env["TORCHELASTIC_MAX_RESTARTS"] = restarts != nullptr ? shown(restarts->values.front()) : "0";
  env["TORCHELASTIC_RESTART_COUNT"] = std::to_string(restart_count);
  env["TORCHELASTIC_SIGNALS_TO_HANDLE"] = "SIGTERM,SIGINT,SIGHUP,SIGQUIT";
  env["TORCHELASTIC_USE_AGENT_STORE"] = "True";
  env.emplace("TORCH_NCCL_ASYNC_ERROR_HANDLING", "1");
  if (s.workers > 1) env.emplace("OMP_NUM_THREADS", "1");
}

}  // namespace

const OptionTable& torchrun_table() {
  static const OptionTable table(
      "torchrun",
      "nnodes= nproc-per-node= rdzv-backend= rdzv-endpoint= rdzv-id= rdzv-conf= standalone "
      "max-restarts= monitor-interval= start-method= event-log-handler= role= module|m no-python "
      "run-path log-dir= redirects|r= tee|t= local-ranks-filter= duplicate-stdout-filters= "
      "duplicate-stderr-filters= node-rank= master-addr= master-port= local-addr= logs-specs= "
      "numa-binding= signals-to-handle= virtual-local-rank use-env",
      {.underscores = true});
  return table;
}

void fill_in_rendezvous(std::vector<Agent>& agents, const Cluster& cluster) {
  if (agents.size() == 1) return;
  const std::string& first_host = cluster.nodes[agents.front().process.node].name;
  for (size_t i = 0; i < agents.size(); ++i) {
    const Options given = all_options(agents[i]);
    const auto fill = [&](const char* name, const std::string& value) {
      if (given.find(name) == nullptr) agents[i].options.add({name, {value}});
    };
    fill("nnodes", std::to_string(agents.size()));
    fill("node-rank", std::to_string(i));
    fill(
        given.text("rdzv-backend").value_or("static") == "static" ? "master-addr" : "rdzv-endpoint",
        first_host);
  }
}

std::vector<ProcessSpec> start_workers(const std::vector<Agent>& agents, const Cluster& cluster,
                                       const Launch& launch, int restart_count, Remarks& remarks) {
  const std::string& first_host = cluster.nodes[agents.front().process.node].name;
  std::vector<Settings> group;
  int64_t world_size = 0;
  for (const Agent& agent : agents)
    world_size += group.emplace_back(agent, cluster, first_host).workers;
  check_count(group);
  if (group.front().is_static) sort_by_node_rank(group);
  check_meeting_point(group, cluster, launch, remarks);
  if (group.front().counts_cpus) {
    remarks.leave_open(group.front().line("nproc-per-node"),
                       "With no GPU to see, torchrun starts a worker for each CPU of the node. If "
                       "there are GPUs, add --gpus-per-node N.");
  }
  if (world_size > kMaxProcesses) {
    cannot_tell(group.front().line("nproc-per-node"),
                "torchrun starts {} workers, above the limit of {}.", world_size, kMaxProcesses);
  }

  const Settings& first = group.front();
  // The first node may call itself localhost, where the others name it.
  const std::string& static_host =
      std::ranges::find_if(group.begin(), group.end() - 1, [](const Settings& s) {
        return !is_loopback(s.host);
      })->host;
  int port = first.is_static && first.port != 0 ? first.port : 41000;
  while (std::ranges::count(cluster.ports_in_use, port) > 0) ++port;
  std::vector<ProcessSpec> workers;
  workers.reserve(world_size);
  for (size_t node_rank = 0; node_rank < group.size(); ++node_rank) {
    const Settings& s = group[node_rank];
    ProcessSpec worker = s.agent->process;
    Variables& env = worker.env;
    env["WORLD_SIZE"] = std::to_string(world_size);
    env["MASTER_ADDR"] = first.is_static ? static_host : first_host;
    env["MASTER_PORT"] = std::to_string(port);
    const bool deepspeed = s.agent->launcher == "deepspeed";
    env[deepspeed ? "LOCAL_SIZE" : "LOCAL_WORLD_SIZE"] = std::to_string(s.workers);
    env[deepspeed ? "CROSS_RANK" : "GROUP_RANK"] = std::to_string(node_rank);
    env[deepspeed ? "CROSS_SIZE" : "GROUP_WORLD_SIZE"] = std::to_string(group.size());
    if (!deepspeed) add_elastic_variables(s, restart_count, env);
    for (int local_rank = 0; local_rank < s.workers; ++local_rank) {
      env["RANK"] = std::to_string(workers.size());
      if (!deepspeed) env["ROLE_RANK"] = env["RANK"];
      env["LOCAL_RANK"] = std::to_string(local_rank);
      workers.push_back(worker);
    }
  }
  return workers;
}

}  // namespace lockstep::test::launchers
