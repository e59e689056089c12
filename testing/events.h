// Mistakes in user code and faults of the machine, which strike a Trainer's job at chosen steps.
//
//   const Events events({{.step = 5, .ranks = {1}, .action = actions::kill()}});
//   const auto run = test::run({.restarts = 1}, [&] {
//     Trainer({.devices = 2, .callbacks = {events.callback()}}).fit(model);
//   });
#pragma once

#include <chrono>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "lockstep/framework/callbacks/callback.h"
#include "lockstep/mocks/report/report.h"

namespace lockstep::test {

/// What an action can reach.
struct EventContext {
  Callback& callback;
  CallSite site;
  /// Tensors that the process holds for as long as its Trainer.
  std::vector<at::Tensor>& held;
  /// Applied in place to the loss of the coming backward pass.
  std::vector<std::function<void(const at::Tensor&)>>& spoilers;
  /// Whether the event strikes every rank of the job.
  bool strikes_all = false;
  /// For an action whose effect comes later, or not at all. The event has then not happened on this
  /// rank until what this returns is called. `until_then` is a string literal that says why not.
  std::function<std::function<void()>(const char* until_then)> postpone;
};

using Action = std::function<void(const EventContext&)>;

struct Event {
  /// It fires just before the training batch that follows so many optimizer steps.
  int64_t step = 0;
  std::vector<int> ranks;  ///< Empty means all.
  Action action;
  /// The call site of its collectives.
  std::string file = "event";
  int line = 0;
  std::string name;  ///< What it does, for messages.
};

/// Make it outside the program, which is how each event fires in only one attempt of a job.
class Events {
 public:
  explicit Events(std::vector<Event> events);

  /// A new callback for one process's Trainer.
  CallbackPtr callback() const;
  /// Those that have happened on no rank in any attempt so far.
  std::vector<Event> unfired() const;
  /// The finding `event_never_fired`, with the reason, for each of those, and for each event that
  /// missed one of its ranks though the run gave it the chance.
  std::vector<Finding> missed(const Report& run) const;

 private:
  struct Shared;
  class Firing;
  std::shared_ptr<Shared> shared_;
};

struct TensorSpec {
  std::vector<int64_t> shape{1};
  at::ScalarType dtype = at::kFloat;
  std::optional<at::Device> device;  ///< By default the rank's own.
};

namespace actions {

// Plain collectives, as user code would call them.
Action barrier(std::optional<at::Device> device = std::nullopt);
Action all_reduce(TensorSpec tensor = {});
Action all_gather(TensorSpec tensor = {});

/// For the epoch, synced across ranks unless `rank_zero_only`.
Action log(std::string key, double value, bool rank_zero_only = false);
/// Into "checkpoints" under the job's log folder.
Action save_checkpoint();
Action stop();

Action detach_loss();
Action nan_loss();
Action perturb_weights();

/// Holds GPU memory, by default on the rank's own GPU.
Action allocate(int64_t bytes, std::optional<at::Device> device = std::nullopt);
Action throw_exception();
Action kill();
Action signal(int number);
Action stall(std::chrono::nanoseconds duration);
/// The ranks can no longer reach the others.
Action partition();
/// The process dies partway through its next write of a checkpoint.
Action kill_during_checkpoint();

}  // namespace actions
}  // namespace lockstep::test
