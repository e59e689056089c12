// Faults of the machine, which a process of a run calls down on itself.
//
//   void on_train_batch_start(const Batch&, int64_t) override {
//     if (job().global_rank() == 1 && job().global_step() == 5) test::raise_signal(SIGKILL);
//   }
//
// Each throws Error outside a run. To stall, use the host's sleep_for.
#pragma once

#include <functional>

namespace lockstep::test {

/// Delivers a signal to the calling process, which dies unless its host catches that signal.
void raise_signal(int signal);

/// From now on the calling process reaches only those that have been cut off as well.
void cut_off();

/// The calling process will die halfway through the next checkpoint that it writes, if it writes
/// one. `last_act` is called just before.
void kill_during_next_checkpoint(std::function<void()> last_act = [] {});

}  // namespace lockstep::test
