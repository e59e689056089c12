#include "lockstep/framework/host/internal/gloo.h"

#include <csignal>
#include <sstream>

#define USE_C10D_GLOO
#include <torch/csrc/distributed/c10d/ProcessGroupGloo.hpp>

namespace lockstep::internal {

c10::intrusive_ptr<c10d::Backend> make_gloo_backend(const BackendOptions& options) {
  // Gloo writes to a dead peer's socket, which would kill this rank without a word on the cause.
  struct sigaction on_broken_pipe{};
  ::sigaction(SIGPIPE, nullptr, &on_broken_pipe);
  if (on_broken_pipe.sa_handler == SIG_DFL) std::signal(SIGPIPE, SIG_IGN);

  using Gloo = c10d::ProcessGroupGloo;
  auto settings = Gloo::Options::create(options.timeout);
  std::istringstream interfaces(options.interface.value_or(""));
  for (std::string each; std::getline(interfaces, each, ',');) {
    settings->devices.push_back(Gloo::createDeviceForInterface(each));
  }
  if (settings->devices.empty()) {
    settings->devices.push_back(options.loopback_only ? Gloo::createDeviceForHostname("127.0.0.1")
                                                      : Gloo::createDefaultDevice());
  }
  return c10::make_intrusive<Gloo>(options.store, options.rank, options.size, settings);
}

}  // namespace lockstep::internal
