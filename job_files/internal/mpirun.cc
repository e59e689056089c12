#include "lockstep/job_files/internal/mpirun.h"

#include <algorithm>
#include <map>
#include <numeric>

#include "lockstep/framework/internal/text.h"
#include "lockstep/job_files/internal/refusal.h"
#include "lockstep/job_files/internal/unknown.h"

namespace lockstep::test::launchers {
namespace {

using lockstep::internal::counted;
using lockstep::internal::lower_case;
using lockstep::internal::split;

/// From items such as "a", "a:4" and "a slots=4". A name may be repeated.
std::vector<Slots> named_hosts(const Option& option, std::string_view list, char separator,
                               const Mpirun& mpirun, const Cluster& cluster) {
  std::map<std::string_view, int> nodes = {{"localhost", mpirun.process.node}};
  for (int i = 0; i < std::ssize(cluster.nodes); ++i) nodes[cluster.nodes[i].name] = i;
  std::vector<Slots> hosts;
  std::map<int, size_t> positions;
  for (std::string_view item : split(list, separator)) {
    item = lockstep::internal::trim(item.substr(0, item.find('#')));
    if (item.empty()) continue;
    const std::string_view name = item.substr(0, item.find_first_of(": \t"));
    const auto node = nodes.find(name);
    if (node == nodes.end()) {
      cannot_tell(option.line,
                  "mpirun is to use the host \"{0}\", which the job may not get. If it does, add "
                  "--sbatch \"--nodelist={0}\".",
                  name);
    }
    const auto [position, is_new] = positions.emplace(node->second, hosts.size());
    if (is_new) hosts.push_back({node->second, 0});
    const size_t sign = item.find_first_of(":=");
    const int slots = sign == std::string_view::npos
                          ? 1
                          : option.number(1, split(item.substr(sign + 1), ' ').front());
    int& count = hosts[position->second].count;
    count = std::min(count + slots, kMaxProcesses);
  }
  if (hosts.empty()) refuse(option.line, "{} names no host.", option.written());
  return hosts;
}

bool has_any(const Options& options, std::initializer_list<const char*> names) {
  return std::ranges::any_of(names,
                             [&](const char* name) { return options.find(name) != nullptr; });
}

struct Mapping {
  explicit Mapping(const Options& options)
      : ranks(options.count("n")),
        hydra(has_any(options, {"ppn", "genv", "env", "genvall", "genvlist", "hosts", "f",
                                "bootstrap", "depth", "cpu-bind"})),
        per_node(options.find("pernode") != nullptr ? 1
                                                    : options.count(hydra ? "ppn" : "npernode")),
        slots_stated(options.find("host") != nullptr),
        by_node(options.find("bynode") != nullptr),
        oversubscribe(hydra || options.find("oversubscribe") != nullptr) {
    const Option* option = options.find("map-by");
    if (option == nullptr) return;
    const std::string text = lower_case(option->text());
    const auto fields = split(text, ':');
    by_node = fields.front() == "node";
    oversubscribe = oversubscribe || std::ranges::count(fields, "oversubscribe") > 0;
    if (fields.front() != "ppr") return;
    if (fields.size() < 3 || fields[2] != "node") {
      cannot_tell(option->line, "{} depends on the hardware, and is not simulated.",
                  option->written());
    }
    per_node = option->number(1, fields[1]);
  }

  std::optional<int> ranks;
  bool hydra;  ///< The launcher of MPICH and Intel MPI. Cray's takes the same options.
  std::optional<int> per_node;
  bool slots_stated;
  bool by_node;
  bool oversubscribe;
};

std::vector<Slots> hosts_of(const Mpirun& mpirun, const Mapping& mapping, const Cluster& cluster) {
  if (const Option* option = mpirun.options.find("host"))
    return named_hosts(*option, option->text(), ',', mpirun, cluster);
  if (const Option* option = mpirun.options.find("hosts"))
    return named_hosts(*option, option->text(), ',', mpirun, cluster);
  const Option* file = mpirun.options.find(mpirun.options.find("f") != nullptr ? "f" : "hostfile");
  if (file != nullptr && mpirun.host_file)
    return named_hosts(*file, *mpirun.host_file, '\n', mpirun, cluster);
  if (file != nullptr && !mpirun.allocation.empty() && !mapping.ranks && !mapping.per_node) {
    cannot_tell(file->line, "The slots in {} cannot be known. Give mpirun -n.",
                shown(file->values.front()));
  }
  if (!mpirun.allocation.empty()) return mpirun.allocation;
  const int nodes = static_cast<int>(cluster.nodes.size());
  const int share = mapping.per_node.value_or((mapping.ranks.value_or(1) + nodes - 1) / nodes);
  std::vector<Slots> hosts;
  hosts.reserve(nodes);
  for (int i = 0; i < nodes; ++i) {
    hosts.push_back({i, cluster.nodes[i].cpus.value_or(std::max(cluster.nodes[i].gpus, share))});
  }
  return hosts;
}

/// For each rank, its host's position in `hosts`.
std::vector<size_t> place(const std::vector<Slots>& hosts, const Mapping& mapping, int line) {
  // Which MPI it is, and how many slots a site's scheduler reports, cannot be seen in a script.
  const auto lack_slots = [&](const std::string& message) {
    if (mapping.slots_stated) throw Refusal(line, message);
    throw Refusal(line,
                  message +
                      " Open MPI refuses that, unless the site gives more slots; MPICH does not. "
                      "To check on, ask for a slot for each rank: under Slurm with --sbatch "
                      "--ntasks-per-node=N, under PBS with mpiprocs, and under LSF with -n.",
                  Certainty::kUnknown);
  };
  int64_t room = 0;
  std::vector<int> free;
  for (const Slots& host : hosts) {
    if (mapping.per_node > host.count && !mapping.oversubscribe) {
      lack_slots(fmt::format("mpirun is to put {} on a host with {}.",
                             counted(*mapping.per_node, "rank"), counted(host.count, "slot")));
    }
    room += free.emplace_back(mapping.per_node.value_or(host.count));
  }
  const int64_t ranks = mapping.ranks ? *mapping.ranks : room;
  if (ranks > kMaxProcesses || ranks == 0) {
    cannot_tell(line, "mpirun would start {} ranks; from 1 to {} are simulated.", ranks,
                kMaxProcesses);
  }
  if (ranks > room && !mapping.hydra && (mapping.per_node || !mapping.oversubscribe)) {
    lack_slots(fmt::format("mpirun is to start {}, but there are not enough slots: only {}.",
                           counted(ranks, "rank"), room));
  }
  for (int64_t extra = 0; extra < ranks - room; ++extra) ++free[extra % std::ssize(free)];

  std::vector<size_t> open(hosts.size());
  std::iota(open.begin(), open.end(), 0);
  std::vector<size_t> placed;
  while (std::ssize(placed) < ranks) {
    std::erase_if(open, [&](size_t host) { return free[host] <= 0; });
    for (const size_t host : open) {
      const int64_t more =
          std::min<int64_t>(mapping.by_node ? 1 : free[host], ranks - std::ssize(placed));
      placed.insert(placed.end(), more, host);
      free[host] -= static_cast<int>(more);
    }
  }
  return placed;
}

Variables forwarded(const Mpirun& mpirun) {
  Variables env;
  for (const Option& option : mpirun.options.all()) {
    if (option.name != "x" && option.name != "env" && option.name != "genv") continue;
    const std::string& text = option.values.front();
    if (option.values.size() == 2) {
      env[text] = option.values.back();
    } else if (const size_t equals = text.find('='); equals != std::string::npos) {
      env[text.substr(0, equals)] = text.substr(equals + 1);
    } else if (mpirun.process.env.contains(text)) {
      env[text] = mpirun.process.env.at(text);
    }
  }
  return env;
}

}  // namespace

const OptionTable& mpirun_table() {
  static const OptionTable table(
      "mpirun",
      "n|np|c= npernode|N= pernode host|H= hostfile|machinefile= map-by= rank-by= bind-to= bynode "
      "byslot oversubscribe nooversubscribe allow-run-as-root x= mca== gmca== wdir|wd= prefix= "
      "tag-output timestamp-output merge-stderr-to-stdout output-filename= report-bindings "
      "display-map display-allocation use-hwthread-cpus timeout= verbose|v quiet|q "
      "prtemca== pmixmca== omca== output= display= do-not-resolve enable-recovery cpus-per-proc= "
      "ppn|perhost= genv== env== genvall envall genvlist= envlist= hosts= f= bootstrap|launcher= "
      "iface= prepend-rank|l print-rank-map depth|d= cpu-bind= mem-bind= label line-buffer no-vni",
      {.single_dash = true, .abbreviations = false, .others = OptionTable::Others::kUnknown});
  return table;
}

std::vector<ProcessSpec> start_ranks(const Mpirun& mpirun, const Cluster& cluster) {
  const Mapping mapping(mpirun.options);
  const std::vector<Slots> hosts = hosts_of(mpirun, mapping, cluster);
  const std::vector<size_t> placed = place(hosts, mapping, mpirun.line);
  std::vector<int> local_sizes(hosts.size());
  for (const size_t host : placed) ++local_sizes[host];

  const auto uri = [&](int daemon, int node) {
    return fmt::format("1531576320.{};tcp://{}:40000", daemon, cluster.nodes[node].name);
  };
  Variables shared = forwarded(mpirun);
  int64_t slots = 0;
  int daemons = 1;
  std::vector<std::string> daemon_uris;
  for (const Slots& host : hosts) {
    slots += host.count;
    daemon_uris.push_back(uri(host.node == mpirun.process.node ? 0 : daemons++, host.node));
  }
  if (mapping.hydra) {
    shared["PMI_SIZE"] = std::to_string(placed.size());
  } else {
    shared["OMPI_COMM_WORLD_SIZE"] = std::to_string(placed.size());
    shared["OMPI_UNIVERSE_SIZE"] = std::to_string(slots);
    shared["OMPI_MCA_orte_hnp_uri"] = uri(0, mpirun.process.node);
  }
  const bool cray = has_any(mpirun.options, {"depth", "cpu-bind"});

  std::vector<int> started(hosts.size());
  std::vector<ProcessSpec> ranks;
  for (const size_t host : placed) {
    ProcessSpec rank{.node = hosts[host].node, .env = shared};
    const bool inherits =
        mapping.hydra || rank.node == mpirun.process.node || !mpirun.allocation.empty();
    const Variables& inherited = inherits ? mpirun.process.env : cluster.env;
    rank.env.insert(inherited.begin(), inherited.end());
    Variables& env = rank.env;
    const std::string global = std::to_string(ranks.size());
    const std::string local = std::to_string(started[host]++);
    const std::string local_size = std::to_string(local_sizes[host]);
    if (mapping.hydra) {
      env["PMI_RANK"] = global;
      env[cray ? "PMI_LOCAL_RANK" : "MPI_LOCALRANKID"] = local;
      env[cray ? "PMI_LOCAL_SIZE" : "MPI_LOCALNRANKS"] = local_size;
    } else {
      env["OMPI_COMM_WORLD_RANK"] = global;
      env["OMPI_COMM_WORLD_LOCAL_RANK"] = env["OMPI_COMM_WORLD_NODE_RANK"] = local;
      env["OMPI_COMM_WORLD_LOCAL_SIZE"] = local_size;
      env["OMPI_MCA_orte_local_daemon_uri"] = daemon_uris[host];
    }
    ranks.push_back(std::move(rank));
  }
  return ranks;
}

}  // namespace lockstep::test::launchers
