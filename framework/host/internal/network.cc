#include "lockstep/framework/host/internal/network.h"

#include <netinet/in.h>
#include <sys/socket.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>
#include <numeric>
#include <thread>

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>

#include "lockstep/framework/errors.h"
#include "lockstep/framework/host/internal/descriptor.h"
#include "lockstep/framework/host/internal/group_options.h"
#include "lockstep/framework/host/internal/nccl.h"
#include "lockstep/framework/host/internal/shared_gpu.h"
#include "lockstep/framework/host/internal/watched_group.h"
#include "lockstep/framework/internal/digest.h"

namespace lockstep::internal {
namespace {

// The key under which a store says how many spawned calls its rank 0 had behind it.
constexpr const char* kSpawnedCalls = "lockstep/spawned_calls";

bool is_loopback(const std::string& address) {
  return address == "127.0.0.1" || address == "localhost";
}

[[noreturn]] void fail_to_listen(int port, const std::string& cause) {
  throw MisconfigurationError(
      fmt::format("Cannot listen on port {}: {}. Set a different MASTER_PORT.", port, cause));
}

Descriptor bind_loopback(int port) {
  Descriptor socket(::socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0));
  const int reuse = 1;
  ::setsockopt(socket.get(), SOL_SOCKET, SO_REUSEADDR, &reuse, sizeof reuse);
  const sockaddr_in address{
      .sin_family = AF_INET, .sin_port = htons(port), .sin_addr = {htonl(INADDR_LOOPBACK)}};
  if (::bind(socket.get(), reinterpret_cast<const sockaddr*>(&address), sizeof address) != 0) {
    fail_to_listen(port, std::strerror(errno));
  }
  return socket;
}

c10::intrusive_ptr<c10d::Store> open_store(const ProcessGroupOptions& options,
                                           std::chrono::milliseconds timeout,
                                           const Machine& machine) {
  // torchrun's agent holds the port, and serves its own store there to every attempt.
  const bool agent_serves = machine.env("TORCHELASTIC_USE_AGENT_STORE") == "True";
  c10d::TCPStoreOptions store{.port = static_cast<uint16_t>(options.main_port),
                              .isServer = options.rank == 0 && !agent_serves,
                              .waitWorkers = false,
                              .timeout = timeout};
  if (store.isServer && is_loopback(options.main_address)) {
    // Left to itself, the store of a one-machine job would listen on every interface.
    store.masterListenFd = bind_loopback(options.main_port).release();
  }
  try {
    return c10::make_intrusive<c10d::TCPStore>(options.main_address, store);
  } catch (const c10::DistError& error) {
    if (store.isServer) fail_to_listen(options.main_port, error.what_without_backtrace());
    throw MisconfigurationError(fmt::format("Rank {} cannot reach rank 0 at {}:{}: {}",
                                            options.rank, options.main_address, options.main_port,
                                            error.what_without_backtrace()));
  }
}

// Nodes do not end a spawned call at the same moment, so a worker of the next call can find the
// port still served by the rank 0 of the last. That one has had its meeting, and will soon be gone.
bool is_left_over(c10d::Store& store, const std::string& meeting, int64_t spawned_calls) try {
  return store.check({meeting + "/complete"}) && store.add(kSpawnedCalls, 0) < spawned_calls;
} catch (const c10::DistNetworkError&) {
  return true;
}

c10::intrusive_ptr<c10d::Store> open_own_store(const ProcessGroupOptions& options,
                                               const std::string& meeting, int64_t spawned_calls,
                                               const Machine& machine) {
  const std::chrono::milliseconds timeout = check_and_get_timeout(options);
  const auto deadline = std::chrono::steady_clock::now() + timeout;
  do {
    auto store = open_store(options, timeout, machine);
    if (spawned_calls == 0) return store;
    if (options.rank == 0) store->set(kSpawnedCalls, std::to_string(spawned_calls));
    if (options.rank == 0 || !is_left_over(*store, meeting, spawned_calls)) return store;
    store.reset();
    std::this_thread::sleep_for(std::chrono::milliseconds(100));
  } while (std::chrono::steady_clock::now() < deadline);
  throw MisconfigurationError(fmt::format(
      "Rank {} timed out at {}:{}, where rank 0 is still in an earlier spawned call. Every node "
      "must make the same calls.",
      options.rank, options.main_address, options.main_port));
}

// Without this, a rank that never started shows only as a timeout deep in the backend.
void meet(c10d::Store& store, const ProcessGroupOptions& options) {
  const auto key = [](int rank) { return fmt::format("arrived/{}", rank); };
  if (store.add(key(options.rank), 1) > 1) {
    throw MisconfigurationError(fmt::format("Two processes joined {}:{} as rank {}.",
                                            options.main_address, options.main_port, options.rank));
  }
  if (store.add("arrivals", 1) == options.world_size) store.set("complete", std::string("yes"));
  try {
    store.wait({"complete"});
  } catch (const c10::DistStoreError&) {
    std::vector<int> missing;
    for (int rank = 0; rank < options.world_size && missing.size() < 32; ++rank) {
      if (!store.check({key(rank)})) missing.push_back(rank);
    }
    throw MisconfigurationError(
        fmt::format("Rendezvous at {}:{} expects {} ranks, and timed out without ranks {}.",
                    options.main_address, options.main_port, options.world_size, missing));
  }
}

int port_of(const Descriptor& socket) {
  sockaddr_in address{};
  socklen_t size = sizeof address;
  ::getsockname(socket.get(), reinterpret_cast<sockaddr*>(&address), &size);
  return ntohs(address.sin_port);
}

std::vector<uint64_t> first_ranks(int count) {
  std::vector<uint64_t> ranks(count);
  std::iota(ranks.begin(), ranks.end(), 0);
  return ranks;
}

// NCCL refuses two ranks of one host on one GPU, so each process passes for a host of its own. NCCL
// reads these once, at its first use.
void pass_for_a_host(const Machine& machine, bool loopback_only) {
  const std::string id = fmt::format("{}-{}", machine.host_name(), ::getpid());
  ::setenv("NCCL_HOSTID", id.c_str(), /*overwrite=*/1);
  ::setenv("NCCL_IB_DISABLE", "1", /*overwrite=*/0);
  if (loopback_only) ::setenv("NCCL_SOCKET_IFNAME", "lo", /*overwrite=*/0);
}

}  // namespace

int free_port() { return port_of(bind_loopback(0)); }

c10::intrusive_ptr<c10d::TCPStore> serve_on_loopback(std::chrono::milliseconds timeout) {
  Descriptor socket = bind_loopback(0);
  const auto port = static_cast<uint16_t>(port_of(socket));
  return c10::make_intrusive<c10d::TCPStore>(
      "127.0.0.1", c10d::TCPStoreOptions{.port = port,
                                         .isServer = true,
                                         .waitWorkers = false,
                                         .timeout = timeout,
                                         .masterListenFd = socket.release()});
}

int Network::listen_on_loopback(std::chrono::milliseconds timeout) {
  const auto store = serve_on_loopback(timeout);
  meetings_[{"127.0.0.1", store->getPort()}].store = store;
  return store->getPort();
}

ProcessGroupPtr Network::make_group(const std::string& backend, BackendOptions options,
                                    bool is_subgroup, const Machine& machine) {
  options.interface = machine.env("GLOO_SOCKET_IFNAME");
  options.loopback_only = loopback_only_;
  if (backend == "nccl" && shared_gpu_count(machine.env(kShareGpu)) > 0)
    pass_for_a_host(machine, loopback_only_);
  if (!is_subgroup || !reporter_) {
    reporter_ = std::make_shared<TimeoutReporter>(*options.store, options.rank, options.size,
                                                  options.timeout);
  }
  const auto closer = std::make_shared<BackendCloser>(
      backend == "nccl" ? make_nccl_backend(options) : make_gloo_backend(options), reporter_);
  reporter_->recorder().note_backend(backend);
  std::erase_if(groups_, [](const auto& each) { return each.expired(); });
  groups_.push_back(closer);
  members_[options.name] = options.members;
  ProcessGroupPtr group = make_watched_group(closer, options.store, is_subgroup);
  group->setGroupName(options.name);
  return group;
}

std::vector<std::shared_ptr<BackendCloser>> Network::live_groups() {
  std::vector<std::shared_ptr<BackendCloser>> live;
  for (const auto& each : groups_) {
    if (auto closer = each.lock()) live.insert(live.begin(), std::move(closer));
  }
  return live;
}

void Network::note_step(int64_t step) {
  if (reporter_) reporter_->calls().note_step(step);
}

void Network::note_failure() {
  if (!reporter_ || live_groups().empty()) return;
  reporter_->note_failure();
  if (reporter_->await_nccl()) return;
  for (const auto& group : live_groups()) group->abort();
}

void Network::close(bool failed) {
  for (const auto& group : live_groups()) group->close(failed);
}

ProcessGroupPtr Network::connect(const ProcessGroupOptions& options, int64_t spawned_calls,
                                 const Machine& machine) {
  const std::chrono::milliseconds timeout = check_and_get_timeout(options);
  Meeting& meeting = meetings_[{options.main_address, options.main_port}];
  const std::string name =
      fmt::format("lockstep/{}/{}/{}", machine.env("TORCHELASTIC_RESTART_COUNT").value_or("0"),
                  options.main_port, meeting.groups);
  if (!meeting.store) meeting.store = open_own_store(options, name, spawned_calls, machine);
  meeting.store->setTimeout(timeout);
  ++meeting.groups;
  auto store = c10::make_intrusive<c10d::PrefixStore>(name, meeting.store);
  meet(*store, options);
  loopback_only_ = is_loopback(options.main_address);
  return make_group(options.backend,
                    {.store = store,
                     .rank = options.rank,
                     .size = options.world_size,
                     .timeout = timeout,
                     .name = name,
                     .members = first_ranks(options.world_size)},
                    /*is_subgroup=*/false, machine);
}

ProcessGroupPtr Network::subgroup(const ProcessGroupPtr& parent, const SubgroupOptions& options,
                                  const Machine& machine) {
  const std::optional<int> rank = rank_in_subgroup(*parent, options);
  if (!rank) return nullptr;
  const std::vector<uint64_t>& of_parent =
      members_.try_emplace(parent->getGroupName(), first_ranks(parent->getSize())).first->second;
  std::vector<uint64_t> members = options.ranks.empty() ? of_parent : std::vector<uint64_t>();
  // Every entry of the Flight Recorder holds the name, which therefore cannot list the ranks.
  Digest digest;
  for (const int each : options.ranks) digest.add(members.emplace_back(of_parent.at(each)));
  std::string name = fmt::format("{}/{:016x}/", parent->getGroupName(), digest.value());
  name += std::to_string(subgroups_[name]++);
  return make_group(options.backend.empty() ? parent->getBackendName() : options.backend,
                    {.store = c10::make_intrusive<c10d::PrefixStore>(name, parent->getStore()),
                     .rank = *rank,
                     .size = static_cast<int>(members.size()),
                     .timeout = parent->getStore()->getTimeout(),
                     .name = name,
                     .members = members},
                    /*is_subgroup=*/true, machine);
}

}  // namespace lockstep::internal
