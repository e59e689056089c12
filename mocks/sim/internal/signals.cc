#include "lockstep/mocks/sim/internal/signals.h"

#include <csignal>
#include <cstring>

#include <fmt/format.h>

namespace lockstep::test::internal {
namespace {

using namespace std::chrono_literals;

constexpr Time kKillWait = 30s;  // Slurm's default.

std::string name_of(int signal) {
  const char* name = ::sigabbrev_np(signal);
  return name != nullptr ? fmt::format("SIG{}", name) : fmt::format("signal {}", signal);
}

}  // namespace

void deliver_signal(SimulatedProcess& process, int signal, std::string_view occasion) {
  if (process.record.killed || process.record.finished || process.record.failure) return;
  if (process.lane_recorder) process.lane_recorder->mark(name_of(signal));
  if (signal != SIGKILL && process.caught_signals.contains(signal)) {
    process.pending_signal = signal;
  } else if (signal != SIGCHLD && signal != SIGCONT && signal != SIGURG && signal != SIGWINCH) {
    process.kill(fmt::format("It was killed by {}{}.", name_of(signal), occasion));
  }
}

void schedule_time_limit(World& world, Time elapsed) {
  if (!world.launch.time_limit) return;
  const TimeLimit& limit = *world.launch.time_limit;
  const auto send_at = [&](Time time, int signal, const char* occasion, bool to_children) {
    world.scheduler.set_alarm(time - elapsed, [&world, signal, occasion, to_children] {
      const size_t count = to_children ? world.processes.size() : world.launch.processes.size();
      for (size_t i = 0; i < count; ++i) deliver_signal(*world.processes[i], signal, occasion);
    });
  };
  // Slurm looks at its jobs now and then, so it warns up to a minute early, and never at once.
  const std::chrono::seconds early(lockstep::internal::Digest().add(world.seed).value() % 61);
  const Time warning = std::max<Time>(limit.length - limit.warning_lead - early, 1s);
  if (limit.warning_signal != 0 && warning > elapsed) {
    send_at(warning, limit.warning_signal, ", which --signal asked for", limit.warns_children);
  }
  send_at(limit.length, SIGTERM, " at the job's time limit", true);
  send_at(limit.length + kKillWait, SIGKILL, ", 30 s after SIGTERM at the job's time limit", true);
}

}  // namespace lockstep::test::internal
