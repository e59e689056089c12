#include "lockstep/framework/host/internal/network.h"

#include <netinet/in.h>
#include <sys/socket.h>

#include <cerrno>
#include <cstring>
#include <thread>

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>

#include "lockstep/framework/errors.h"
#include "lockstep/framework/host/internal/descriptor.h"
#include "lockstep/framework/host/internal/group_options.h"
#include "lockstep/framework/host/internal/nccl.h"
#include "lockstep/framework/host/internal/timeout_reporter.h"
#include "lockstep/framework/host/process_group.h"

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

c10::intrusive_ptr<c10d::Backend> make_backend(const std::string& name,
                                               const BackendOptions& options) {
  return name == "nccl" ? make_nccl_backend(options) : make_gloo_backend(options);
}

ProcessGroupPtr Network::make_group(const std::string& name, const std::string& backend,
                                    const BackendOptions& options, bool is_subgroup) {
  const auto made = make_backend(backend, options);
  if (!is_subgroup) {
    reporter_ = std::make_shared<TimeoutReporter>(options.store, options.rank, options.size,
                                                  options.timeout);
  }
  ProcessGroupPtr group = reporter_ ? reporter_->watch(made, options.store, is_subgroup)
                                    : make_process_group(made, options.store);
  group->setGroupName(name);
  return group;
}

void Network::note_step(int64_t step) {
  if (reporter_) reporter_->note_step(step);
}

void Network::explain_failure() {
  if (reporter_) reporter_->explain_failure();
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
  return make_group(name, options.backend,
                    {.store = store,
                     .rank = options.rank,
                     .size = options.world_size,
                     .timeout = timeout,
                     .interface = machine.env("GLOO_SOCKET_IFNAME"),
                     .loopback_only = loopback_only_},
                    /*is_subgroup=*/false);
}

ProcessGroupPtr Network::subgroup(const ProcessGroupPtr& parent, const SubgroupOptions& options,
                                  const Machine& machine) {
  const std::optional<int> rank = rank_in_subgroup(*parent, options);
  if (!rank) return nullptr;
  std::string name = fmt::format("{}/{}", parent->getGroupName(), options.ranks);
  name += std::to_string(subgroups_[name]++);
  return make_group(
      name, options.backend.empty() ? parent->getBackendName() : options.backend,
      {.store = c10::make_intrusive<c10d::PrefixStore>(name, parent->getStore()),
       .rank = *rank,
       .size = options.ranks.empty() ? parent->getSize() : static_cast<int>(options.ranks.size()),
       .timeout = parent->getStore()->getTimeout(),
       .interface = machine.env("GLOO_SOCKET_IFNAME"),
       .loopback_only = loopback_only_},
      /*is_subgroup=*/true);
}

}  // namespace lockstep::internal
