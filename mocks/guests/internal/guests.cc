#include "lockstep/mocks/guests/internal/guests.h"

#include <poll.h>
#include <sys/prctl.h>

#include <csignal>
#include <numeric>

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <torch/version.h>

#include "lockstep/framework/errors.h"
#include "lockstep/mocks/guests/internal/guest_stand_in.h"
#include "lockstep/mocks/guests/internal/process_tree.h"

namespace lockstep::test::guests {
namespace {

using lockstep::internal::Ending;
using State = GuestStandIn::State;

std::filesystem::path ledger_path(const CommandOptions& options) {
  return options.scratch / "gpu_memory";
}

/// "node0=0 node1=1", with further names of a node after its own.
std::string host_table(const Cluster& cluster, const Launch& launch) {
  std::vector<std::string> entries;
  entries.reserve(cluster.nodes.size() + launch.host_aliases.size());
  for (const Node& node : cluster.nodes)
    entries.push_back(fmt::format("{}={}", node.name, entries.size()));
  for (const auto& [name, node] : launch.host_aliases)
    entries.push_back(fmt::format("{}={}", name, node));
  return fmt::format("{}", fmt::join(entries, " "));
}

}  // namespace

Guests::Guests(const Cluster& cluster, const Launch& launch, const CommandOptions& options)
    : cluster_(cluster), options_(options), ledger_(ledger_path(options)) {
  ::prctl(PR_SET_CHILD_SUBREAPER, 1);
  const std::string hosts = host_table(cluster, launch);
  for (const ProcessSpec& process : launch.processes) {
    std::vector<int> all(cluster.nodes.at(process.node).gpus);
    std::iota(all.begin(), all.end(), 0);
    Variables variables = process.env;
    variables[kSupervisorVariable] = door_.name();
    variables[kTorchVariable] = TORCH_VERSION;
    variables[kHostsVariable] = hosts;
    variables[kNodeVariable] = std::to_string(process.node);
    variables[kGpusVariable] =
        fmt::format("{}", fmt::join(process.accessible_gpus.value_or(all), ","));
    variables[kSeedVariable] = std::to_string(options.seed);
    variables[kFaultsVariable] = options.faults->empty() ? "" : "1";
    started_.emplace_back(lockstep::internal::Command{options.command, variables},
                          lockstep::internal::ChildOptions{.ends_with_parent = true});
  }
}

Guests::~Guests() {
  // All at once, so that no launcher lives to complain of its workers' deaths.
  for (const Descendant& each : descendants()) ::kill(each.pid, SIGKILL);
  started_.clear();
  end_descendants();
  std::error_code absent;
  std::filesystem::remove(ledger_path(options_), absent);
}

std::optional<Ending> Guests::ending() {
  bool runs = false;
  for (lockstep::internal::ChildProcess& process : started_) {
    const std::optional<Ending>& ending = process.poll();
    if (ending && ending->failed()) return ending;
    runs |= !ending;
  }
  return runs ? std::nullopt : std::optional(Ending());
}

void Guests::admit(Door::Arrival arrival) {
  std::set<int> taken;
  for (const Connection& each : connections) taken.insert(each.account);
  Connection& connection = connections.emplace_back(arrival);
  for (connection.account = static_cast<int>(cluster_.nodes.size());
       taken.contains(connection.account);)
    ++connection.account;
  const std::optional<std::string> hello = connection.channel.receive();
  connection.node = hello ? internal::unpack<message::Hello>(*hello).node : -1;
  if (connection.node < 0 || connection.node >= std::ssize(cluster_.nodes) ||
      connection.account >= Ledger::kAccounts)
    return connections.pop_back();
  const Node& node = cluster_.nodes[connection.node];
  connection.channel.send(internal::pack(
      message::Welcome{node.name, node.gpus, cluster_.gpu_memory_bytes, options_.seed,
                       options_.checks, ledger_path(options_), connection.account,
                       cluster_.gpu_allocator.caching, cluster_.gpu_allocator.workspace_bytes}));
}

void Guests::forget_the_gone() {
  connections.remove_if([this](const Connection& connection) {
    if (!connection.is_gone) return false;
    ledger_.close(connection.account, connection.node);
    stores.close_those_of(connection.pid);
    if (connection.stand_in != nullptr) connection.stand_in->connection = nullptr;
    return true;
  });
}

bool Guests::listen(std::chrono::milliseconds longest,
                    const std::function<void(Connection&)>& adopt) {
  std::vector<pollfd> watched;
  for (Connection& connection : connections) {
    if (connection.told_at && Clock::now() >= *connection.told_at) {
      connection.answer({.error = internal::Thrown{.message = connection.verdict.value_or("")}});
      connection.told_at.reset();
    }
    const State state =
        connection.stand_in != nullptr ? connection.stand_in->state : State::kListening;
    const bool may_speak = !connection.has_ended && !connection.told_at &&
                           (state == State::kListening || state == State::kCollecting);
    // Polling for no event still shows a death.
    watched.push_back({.fd = connection.channel.descriptor(),
                       .events = static_cast<short>(may_speak ? POLLIN : 0)});
  }
  watched.push_back({.fd = door_.descriptor(), .events = POLLIN});
  ::poll(watched.data(), watched.size(), static_cast<int>(longest.count()));

  bool has_news = false;
  auto entry = watched.begin();
  for (Connection& connection : connections) {
    const pollfd& polled = *entry++;
    if (polled.revents == 0) continue;
    GuestStandIn* stand_in = connection.stand_in;
    const bool died_waiting = (polled.revents & POLLHUP) != 0 && stand_in != nullptr &&
                              stand_in->state == State::kCollecting;
    if (polled.events != 0 && !died_waiting) {
      stand_in != nullptr ? stand_in->wake() : adopt(connection);
      has_news = true;
      continue;
    }
    connection.is_gone = true;
    if (stand_in == nullptr || stand_in->state == State::kDone) continue;
    stand_in->note_death();
    has_news = true;
  }
  forget_the_gone();
  while (const auto arrival = door_.admit()) admit(*arrival);
  return has_news;
}

}  // namespace lockstep::test::guests
