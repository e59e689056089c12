// The life of a real process, which begins as a copy of a simulated one: it has that one's
// environment, generators, virtual GPUs and record.
#pragma once

#include <functional>

#include "lockstep/framework/host/host.h"
#include "lockstep/mocks/process/internal/fork.h"
#include "lockstep/mocks/process/mode.h"
#include "lockstep/mocks/sim/internal/process.h"

namespace lockstep::test::internal {

/// Runs `program` under a host that leaves whatever concerns other processes to the proxy at the
/// other end of `channel`, and signals to `real_host`.
[[noreturn]] void run_forked(Process& process, Channel& channel, Host& real_host, RunMode mode,
                             const std::function<void()>& program);

}  // namespace lockstep::test::internal
