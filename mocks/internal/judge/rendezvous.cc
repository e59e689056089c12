#include "lockstep/mocks/internal/judge/rendezvous.h"

#include <algorithm>

#include <fmt/format.h>

#include "lockstep/framework/errors.h"
#include "lockstep/mocks/internal/judge/judge.h"
#include "lockstep/mocks/report/internal/text.h"

namespace lockstep::test::internal {
namespace {

// The cluster's nodes have no IP addresses, so a numeric one is taken to be rank 0's.
constexpr int kRankZerosNode = -1;
constexpr int kFirstFreePort = 40000;

bool is_numeric(const std::string& address) {
  return address.find(':') != std::string::npos ||
         (!address.empty() && address.find_first_not_of("0123456789.") == std::string::npos);
}

bool in_use(const Cluster& cluster, int port) {
  return std::ranges::find(cluster.ports_in_use, port) != cluster.ports_in_use.end();
}

std::string port_is_held(int port, const std::string& host, std::string_view holder) {
  return fmt::format("Port {} on {} is held by {}. Set a different MASTER_PORT", port, host,
                     holder);
}

std::string port_is_held_by_a_twin(int port, const std::string& host) {
  return port_is_held(port, host, "a duplicate rank 0") +
         " if they are two jobs, or else give each process its own rank.";
}

}  // namespace

Rendezvous::Rendezvous(Judge& judge, const Cluster& cluster, const Launch& launch)
    : judge_(judge),
      cluster_(cluster),
      nodes_by_name_(launch.host_aliases.begin(), launch.host_aliases.end()) {
  for (int node = 0; node < std::ssize(cluster.nodes); ++node) {
    nodes_by_name_.emplace(cluster.nodes[node].name, node);
  }
}

int Rendezvous::resolve(const std::string& address, int own_node) const {
  if (address == "localhost" || address == "::1" || address.starts_with("127.")) return own_node;
  if (is_numeric(address)) return kRankZerosNode;
  for (const std::string& name : {address, address.substr(0, address.find('.'))}) {
    if (const auto found = nodes_by_name_.find(name); found != nodes_by_name_.end()) {
      return found->second;
    }
  }
  throw MisconfigurationError(fmt::format(
      "The main address \"{}\" names no node of the cluster, whose first is {}. Set MASTER_ADDR to "
      "the node of rank 0.",
      address, cluster_.nodes.front().name));
}

int Rendezvous::free_port(int node) {
  int port = 0;
  do {
    port = kFirstFreePort + ports_promised_[node]++;
  } while (in_use(cluster_, port) || ports_opened_.contains({node, port}));
  return port;
}

std::shared_ptr<const Rendezvous::Meeting> Rendezvous::join(const Arrival& arrival) {
  ProcessRecord& process = *arrival.process;
  const ProcessGroupOptions& options = arrival.options;
  const int node = resolve(options.main_address, process.node);
  const std::string& host = process.host;
  if (options.rank == 0) {
    if (in_use(cluster_, options.main_port)) {
      throw MisconfigurationError(port_is_held(options.main_port, host, "another job") + ".");
    }
    ports_opened_.emplace(process.node, options.main_port);
  }
  const int before =
      arrival.joins_latest ? 0 : groups_joined_[{&process, node, options.main_port}]++;
  std::shared_ptr<Meeting>& latest = meetings_[{node, options.main_port, before}];
  if (arrival.joins_latest && latest && latest->group) latest.reset();
  // The port is free again once its rank 0 has ended. As on the real host, the ranks of a later
  // spawned call wait for that.
  if (latest && latest->group) {
    const Arrival& holder =
        *std::ranges::find(latest->arrivals, latest->group->members().front(), &Arrival::process);
    const bool is_later = arrival.spawned_calls > holder.spawned_calls;
    if (holder.process->finished || (is_later && (options.rank != 0 || holder.process->killed)))
      latest.reset();
  }
  if (!latest) latest = std::make_shared<Meeting>();
  Meeting& meeting = *latest;
  if (meeting.group && options.rank == 0 && node == process.node) {
    throw MisconfigurationError(port_is_held_by_a_twin(options.main_port, host));
  }
  if (meeting.group) {
    throw MisconfigurationError(fmt::format(
        "Rendezvous at {}:{} has its {} already, so rank {} on {} is a duplicate. Give each "
        "process its own rank, and each job its own MASTER_PORT.",
        options.main_address, options.main_port, counted(meeting.group->size(), "rank"),
        options.rank, host));
  }
  meeting.arrivals.push_back(arrival);
  process.in_rendezvous = true;
  open_if_complete(meeting, node);
  return latest;
}

void Rendezvous::open_if_complete(Meeting& meeting, int node) {
  const ProcessGroupOptions& first = meeting.arrivals.front().options;
  if (std::ssize(meeting.arrivals) != first.world_size) return;
  std::vector<ProcessRecord*> members(first.world_size);
  for (const auto& [process, options, calls, joins_latest] : meeting.arrivals) {
    if (options.world_size != first.world_size || options.backend != first.backend ||
        std::exchange(members[options.rank], process) != nullptr) {
      return;
    }
  }
  if (node != kRankZerosNode && members.front()->node != node) return;  // Nobody listens.
  for (ProcessRecord* member : members) member->in_rendezvous = false;
  meeting.group = judge_.make_group(rules_of(first.backend), std::move(members));
}

std::string Rendezvous::describe(const Place& place, const Meeting& meeting) const {
  std::map<int, int> arrivals_by_rank;
  std::map<std::string, std::vector<int>> ranks_by_claim;
  int world_size = 0;
  for (const auto& [process, options, calls, joins_latest] : meeting.arrivals) {
    ++arrivals_by_rank[options.rank];
    ranks_by_claim[fmt::format("{} ranks on {}", options.world_size, options.backend)].push_back(
        options.rank);
    world_size = std::max(world_size, options.world_size);
  }
  std::vector<int> arrived;
  std::vector<int> missing;
  std::vector<int> duplicate;
  for (int rank = 0; rank < world_size; ++rank) {
    const auto found = arrivals_by_rank.find(rank);
    (found == arrivals_by_rank.end() ? missing : arrived).push_back(rank);
    if (found != arrivals_by_rank.end() && found->second > 1) duplicate.push_back(rank);
  }
  const auto [node, port, occurrence] = place;
  std::vector<std::vector<std::string>> rows = {{"arrived", format_ranks(arrived)}};
  if (!missing.empty()) rows.push_back({"missing", format_ranks(missing)});
  if (!duplicate.empty()) rows.push_back({"duplicate", format_ranks(duplicate)});
  if (ranks_by_claim.size() > 1) {
    for (const auto& [claim, ranks] : ranks_by_claim) {
      rows.push_back({"expecting", fmt::format("{}: {}", claim, format_ranks(ranks))});
    }
  }
  const std::string& address = meeting.arrivals.front().options.main_address;
  const bool renamed = node != kRankZerosNode && cluster_.nodes[node].name != address;
  return fmt::format("rendezvous at {}:{}{} expects {} ranks\n{}", address, port,
                     renamed ? " on " + cluster_.nodes[node].name : "", world_size,
                     format_table(rows));
}

std::string Rendezvous::advise(const Place& place, const Meeting& meeting) {
  const auto [node, port, occurrence] = place;
  std::vector<const ProcessRecord*> zeros;
  for (const auto& [process, options, calls, joins_latest] : meeting.arrivals) {
    if (options.rank == 0) zeros.push_back(process);
  }
  std::ranges::sort(zeros, {}, &ProcessRecord::node);
  if (zeros.size() == 1 && node != kRankZerosNode && zeros[0]->node != node) {
    return fmt::format("Rank 0 runs on {0}, but the main address is {1}. Set MASTER_ADDR to {0}.",
                       zeros[0]->host, meeting.arrivals.front().options.main_address);
  }
  if (zeros.size() < 2) {
    return "Start one process for each rank, and give all of them the same world size.";
  }
  if (zeros[0]->node == zeros[1]->node) return port_is_held_by_a_twin(port, zeros[0]->host);
  return fmt::format(
      "{} and {} both run a rank 0. Give each node its own NODE_RANK, or each "
      "process its own RANK.",
      zeros[0]->host, zeros[1]->host);
}

std::optional<std::string> Rendezvous::diagnose() const {
  constexpr int kMostShown = 4;
  std::string text;
  std::string advice;
  int incomplete = 0;
  for (const auto& [place, meeting] : meetings_) {
    if (meeting->group || ++incomplete > kMostShown) continue;
    text += describe(place, *meeting);
    advice = advise(place, *meeting);
  }
  if (incomplete == 0) return std::nullopt;
  if (incomplete == 1) return text + advice;
  return fmt::format(
      "{}The ranks wait in {} different places. Give all of them the same MASTER_ADDR, naming "
      "the node of rank 0, and the same MASTER_PORT.",
      text, incomplete);
}

}  // namespace lockstep::test::internal
