#include "lockstep/mocks/sim/faults.h"

#include <csignal>

#include "lockstep/mocks/sim/internal/process.h"
#include "lockstep/mocks/sim/internal/signals.h"

namespace lockstep::test {

using internal::Process;

void raise_signal(int signal) {
  Process& process = Process::current();
  if (process.supervision != nullptr) {
    process.publish();
    ::raise(signal);
    return;
  }
  internal::deliver_signal(process, signal);
  process.world().scheduler.check_alive();
}

void cut_off() { Process::current().record.cut_off = true; }

void kill_during_next_checkpoint(std::function<void()> last_act) {
  Process::current().before_death_in_checkpoint.push_back(std::move(last_act));
}

}  // namespace lockstep::test
