#include "lockstep/framework/host/internal/gloo.h"

#include <sched.h>

#include <csignal>
#include <sstream>

#include <fmt/format.h>

#ifndef USE_C10D_GLOO
#define USE_C10D_GLOO
#endif
#include <torch/csrc/distributed/c10d/ProcessGroupGloo.hpp>

#include "lockstep/framework/errors.h"

namespace lockstep::internal {
namespace {

// Gloo's event thread spins on a connection's lock. If its waking preempts the sender that holds
// the lock, it spins for a whole time slice. Threads that start in this scope preempt no other.
class PoliteThreads {
 public:
  PoliteThreads() : changed_(::sched_getscheduler(0) == SCHED_OTHER && set_policy(SCHED_BATCH)) {}
  PoliteThreads(const PoliteThreads&) = delete;
  PoliteThreads& operator=(const PoliteThreads&) = delete;
  ~PoliteThreads() {
    if (changed_) set_policy(SCHED_OTHER);
  }

 private:
  static bool set_policy(int policy) {
    const sched_param none{};
    return ::sched_setscheduler(0, policy, &none) == 0;
  }

  bool changed_;
};

using Gloo = c10d::ProcessGroupGloo;

auto make_devices(const BackendOptions& options) {
  const PoliteThreads polite;
  decltype(Gloo::Options::devices) devices;
  std::istringstream interfaces(options.interface.value_or(""));
  for (std::string each; std::getline(interfaces, each, ',');) {
    devices.push_back(Gloo::createDeviceForInterface(each));
  }
  if (devices.empty()) {
    devices.push_back(options.loopback_only ? Gloo::createDeviceForHostname("127.0.0.1")
                                            : Gloo::createDefaultDevice());
  }
  return devices;
}

[[noreturn]] void fail_to_connect(const BackendOptions& options, std::string_view cause) {
  throw MisconfigurationError(fmt::format(
      "Gloo, which a job on NCCL needs too, cannot connect the ranks: {}\nGLOO_SOCKET_IFNAME is "
      "{}. Set it to a network interface on which the nodes reach each other.",
      cause, options.interface ? fmt::format("\"{}\"", *options.interface) : "unset"));
}

}  // namespace

c10::intrusive_ptr<c10d::Backend> make_gloo_backend(const BackendOptions& options) {
  // Gloo writes to a dead peer's socket, which would kill this rank without a word on the cause.
  struct sigaction on_broken_pipe{};
  ::sigaction(SIGPIPE, nullptr, &on_broken_pipe);
  if (on_broken_pipe.sa_handler == SIG_DFL) std::signal(SIGPIPE, SIG_IGN);

  auto settings = Gloo::Options::create(options.timeout);
  settings->group_name = options.name;
  settings->global_ranks_in_group = options.members;
  try {
    settings->devices = make_devices(options);
    return c10::make_intrusive<Gloo>(options.store, options.rank, options.size, settings);
  } catch (const c10::Error& error) {
    fail_to_connect(options, error.what_without_backtrace());
  } catch (const std::exception& error) {
    fail_to_connect(options, error.what());
  }
}

void on_gloo_failure(c10d::Work& work, std::function<void()> callback) {
  if (dynamic_cast<Gloo::AsyncWork*>(&work) == nullptr) return;
  work.getFuture()->addCallback(
      [failed = std::move(callback)](c10::ivalue::Future& result) {
        if (result.hasError()) failed();
      },
      /*uses_future=*/false);
}

}  // namespace lockstep::internal
