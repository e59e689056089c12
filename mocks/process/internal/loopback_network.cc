#include "lockstep/mocks/process/internal/loopback_network.h"

#include <cstdlib>

namespace lockstep::test::internal {
namespace {

// The supervisor keeps the job's timeouts, in virtual time. A short one must not strike in real
// time too, while CUDA starts or other ranks have the cores.
constexpr std::chrono::milliseconds kShortestRealTimeout = std::chrono::minutes(10);

}  // namespace

int LoopbackNetwork::listen() { return network_.listen_on_loopback(kShortestRealTimeout); }

ProcessGroupPtr LoopbackNetwork::connect(ProcessGroupOptions options) {
  // The judge gives the verdict, so there are dumps only where a folder was named for them.
  if (!env("TORCH_FR_DUMP_TEMP_FILE")) ::setenv("TORCH_NCCL_DUMP_ON_TIMEOUT", "0", /*overwrite=*/1);
  options.main_address = "127.0.0.1";
  options.timeout = std::max(options.timeout.value(), kShortestRealTimeout);
  return network_.connect(options, /*spawned_calls=*/0, *this);
}

std::optional<std::string> LoopbackNetwork::env(const std::string& name) const {
  return name == "GLOO_SOCKET_IFNAME" ? std::nullopt : target().env(name);
}

}  // namespace lockstep::test::internal
