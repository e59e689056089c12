// Behaviour that is added to the Trainer, apart from any one module.
//
//   class StopAtTen : public lockstep::Callback {
//     void on_train_batch_start(const lockstep::Batch&, int64_t) override {
//       if (job().global_step() == 9) job().request_stop();
//     }
//   };
#pragma once

#include <memory>
#include <string>

#include <c10/util/Type.h>

#include "lockstep/framework/module/hooks.h"

namespace lockstep {

class Callback : public Hooks {
 public:
  /// When a callback gets each hook. Those with the same turn go in the order given.
  enum class Turn {
    kBeforeModule,
    kAfterModule,  ///< For those that read what the module has logged.
    kLast,         ///< For those that save, so that a checkpoint holds what the others decided.
  };
  virtual Turn turn() const { return Turn::kBeforeModule; }

  /// Takes the place of the batch hooks on a rank whose data has run out under join_uneven_inputs,
  /// for a callback whose on_train_batch_end starts a collective.
  virtual void on_train_batch_sat_out(int64_t /*index*/) {}

  /// Names the callback's state in a checkpoint. Callbacks with the same key go by their order.
  virtual std::string state_key() const { return c10::demangle(typeid(*this).name()); }
  virtual State state_dict() const { return {}; }
  virtual void load_state_dict(const State& /*state*/) {}
};

using CallbackPtr = std::shared_ptr<Callback>;

}  // namespace lockstep
