// Lets the harness check a hand-written loop as it checks the Trainer's. Outside the
// harness these do nothing, so they can stay in the program.
//
//   optimizer.step();
//   lockstep::note_step(*model, {.loss = loss, .epoch = epoch, .samples = batches.last_indices()});
#pragma once

#include "lockstep/framework/host/host.h"

namespace lockstep {

/// Every rank calls it after each optimizer step. It starts no collective.
inline void note_step(const torch::nn::Module& module, const StepNotes& notes = {}) {
  current_host().observer().on_noted_step(module, notes);
}

/// Together with StepNotes::batch, this shows a split that differs between ranks.
inline void note_validation(const Batch& batch) {
  current_host().observer().on_noted_validation(batch);
}

}  // namespace lockstep
