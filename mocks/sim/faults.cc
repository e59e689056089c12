#include "lockstep/mocks/sim/faults.h"

#include <csignal>
#include <cstring>

#include <fmt/format.h>

#include "lockstep/mocks/sim/internal/process.h"

namespace lockstep::test {

using internal::Process;

void raise_signal(int signal) {
  Process& process = Process::current();
  if (signal != SIGKILL && process.caught_signals.contains(signal)) {
    process.pending_signal = signal;
  } else if (signal != SIGCHLD && signal != SIGCONT && signal != SIGURG && signal != SIGWINCH) {
    const char* name = ::sigabbrev_np(signal);
    process.die(name != nullptr ? fmt::format("It was killed by SIG{}.", name)
                                : fmt::format("It was killed by signal {}.", signal));
  }
}

void cut_off() { Process::current().record.cut_off = true; }

void kill_during_next_checkpoint() { Process::current().dies_in_next_write = true; }

}  // namespace lockstep::test
