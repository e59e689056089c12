#include "lockstep/framework/trainer/internal/checkpoints.h"

#include <fmt/format.h>

#include "lockstep/framework/checkpoint/internal/file.h"
#include "lockstep/framework/checkpoint/internal/generators.h"
#include "lockstep/framework/checkpoint/weights.h"
#include "lockstep/framework/trainer/internal/checkpoint_paths.h"
#include "lockstep/framework/trainer/internal/settings.h"

namespace lockstep::internal {
namespace {

void visit_position(auto& position, const auto& visit) {
  visit("epoch", position.epoch);
  visit("global_step", position.global_step);
  visit("batch", position.batch);
  visit("total_batches", position.total_batches);
  visit("samples", position.samples);
  visit("validations", position.validations);
  visit("validation_due", position.validation_due);
  visit("data_finished", position.data_finished);
  visit("epoch_finished", position.epoch_finished);
}

void for_each_keyed_callback(const Call& job,
                             const std::function<void(const std::string&, Callback&)>& visit) {
  std::map<std::string, int> seen;
  for (const CallbackPtr& callback : job.options().callbacks) {
    std::string key = callback->state_key();
    if (const int earlier = seen[key]++; earlier > 0) key += fmt::format("#{}", earlier + 1);
    visit(key, *callback);
  }
}

State state_of_rank(const Call& job, bool keeps_stop) {
  const LogBook& logs = job.state().logs;
  State state;
  state.set("data_rank", int64_t{job.data_communicator().rank()});
  state.set("generators", save_generators(job.plan().own_gpus));
  state.set("logged", logs.state_dict());
  state.set("epoch_totals", logs.training.state_dict());
  state.set("metrics", logs.metrics.state_dict(job.module()));
  if (keeps_stop && job.state().stop_requested) state.set("stop_requested", true);
  return state;
}

State copy_of(const State& state) { return State(state.value().toGenericDict().copy()); }

}  // namespace

State state_of_loops(const Call& job) {
  const FitRecord& fit = job.state().fit;
  State loops;
  visit_position(job.progress(), [&](const char* key, auto value) { loops.set(key, value); });
  loops.set("data_world_size", int64_t{job.data_communicator().world_size()});
  loops.set("batch_size", fit.batch_size.value_or(0));
  loops.set("accumulate_grad_batches", job.options().accumulate_grad_batches);
  loops.set("ckpt_path", fit.ckpt_path);
  fit.identity.save(loops);
  return loops;
}

Progress read_position(const State& checkpoint) {
  const auto loops = checkpoint.get<State>("loops");
  Progress position;
  visit_position(position,
                 [&]<typename T>(const char* key, T& field) { field = loops.get<T>(key); });
  return position;
}

void restore_callbacks(const Call& job, const State& checkpoint) {
  const auto saved = checkpoint.get<State>("callbacks");
  for_each_keyed_callback(job, [&](const std::string& key, Callback& callback) {
    if (saved.contains(key)) callback.load_state_dict(saved.get<State>(key));
  });
}

State state_of_callbacks(const Call& job) {
  State callbacks;
  for_each_keyed_callback(job, [&](const std::string& key, const Callback& callback) {
    if (const State state = callback.state_dict(); !state.keys().empty()) callbacks.set(key, state);
  });
  return callbacks;
}

State gather_job_state(Call& job, CallSite site, DeferredTensors* deferred, bool keeps_stop) {
  // First, so that a rank that saves alone is caught in a collective that says what it was doing.
  const std::vector<c10::IValue> ranks = job.communicator().gather_values(
      state_of_rank(job, keeps_stop).value(), 0, kSavePurpose, site);
  State checkpoint;
  checkpoint.set(kFormatKey, kFormatVersion);
  checkpoint.set("epoch", job.current_epoch());
  checkpoint.set("global_step", job.global_step());
  checkpoint.set("loops", state_of_loops(job));
  checkpoint.set("callbacks", state_of_callbacks(job));

  std::vector<State> optimizers;
  for (const OptimizerPtr& optimizer : job.optimizers().optimizers()) {
    const ScopedDeferral scope(deferred);
    optimizers.push_back(job.strategy().optimizer_state(*optimizer));
  }
  checkpoint.set("optimizer_states", optimizers);
  std::vector<State> schedulers;
  for (const ScheduledRate& rate : job.optimizers().schedulers()) {
    schedulers.push_back(rate.scheduler->state_dict());
    schedulers.back().set("type", rate.scheduler->name());
  }
  checkpoint.set("lr_schedulers", schedulers);
  checkpoint.set("precision", job.precision().state_dict());
  checkpoint.set("ranks", ranks);
  return checkpoint;
}

void write_checkpoint(Call& job, const std::filesystem::path& path, CallSite site) {
  // A hook, or a user's strategy, may read the tensors, and then needs them all at once.
  const bool streams =
      !job.options().strategy.object && !job.listeners().any_overrides(&Hooks::on_save_checkpoint);
  DeferredTensors tensors;
  DeferredTensors* const deferred = streams ? &tensors : nullptr;
  // Whoever resumes from where a job stopped wants it to go on. Only a stop that has yet to happen
  // is saved.
  const bool keeps_stop = is_hpc_snapshot(path) || !minimum_reached(job.options(), job.progress());

  const std::optional<State>& from_workers = job.state().from_workers;
  State checkpoint =
      from_workers ? copy_of(*from_workers) : gather_job_state(job, site, deferred, keeps_stop);
  if (is_hpc_snapshot(path) && !job.running()) {  // It is for whichever fit comes next.
    State loops = copy_of(checkpoint.get<State>("loops"));
    FitIdentity().save(loops);
    checkpoint.set("loops", loops);
  }
  {
    const ScopedDeferral scope(deferred);
    checkpoint.set("state_dict",
                   job.strategy().placed() ? job.strategy().weights() : state_dict(job.module()));
  }
  job.notify(&Hooks::on_save_checkpoint, checkpoint);
  // The caller of another node's workers is rank 0 of a world of one.
  write_dictionary(path, checkpoint, tensors, job.communicator(), job.is_global_zero(), site);
}

}  // namespace lockstep::internal
