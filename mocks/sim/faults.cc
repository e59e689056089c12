#include "lockstep/mocks/sim/faults.h"

#include "lockstep/mocks/internal/rank/rank.h"

namespace lockstep::test {

using internal::Rank;

void raise_signal(int signal) { Rank::current().raise_signal(signal); }

void cut_off() { Rank::current().record.cut_off = true; }

void kill_during_next_checkpoint(std::function<void()> last_act) {
  Rank::current().before_death_in_checkpoint.push_back(std::move(last_act));
}

}  // namespace lockstep::test
