#include "lockstep/framework/trainer/internal/checkpoints.h"

#include <fmt/format.h>

#include "lockstep/framework/checkpoint/internal/generators.h"
#include "lockstep/framework/checkpoint/internal/together.h"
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

/// All but the weights and the optimizers.
State gather_the_rest(Call& job, CallSite site, bool keeps_stop) {
  // First, so that a rank that saves alone is caught in a collective that says what it was doing.
  const std::vector<c10::IValue> ranks = job.communicator().gather_values(
      state_of_rank(job, keeps_stop).value(), 0, kSavePurpose, site);
  State checkpoint;
  checkpoint.set("epoch", job.current_epoch());
  checkpoint.set("global_step", job.global_step());
  checkpoint.set("loops", state_of_loops(job));
  checkpoint.set("callbacks", state_of_callbacks(job));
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

Placed placed_of(const Call& job) {
  return {job.strategy(), job.module(), job.optimizers().optimizers()};
}

State gather_job_state(Call& job, CallSite site) {
  State checkpoint = gather_the_rest(job, site, /*keeps_stop=*/false);
  checkpoint.set(kOptimizersKey, whole_optimizer_states(placed_of(job)));
  return checkpoint;
}

void write_checkpoint(Call& job, SaveRequest request) {
  const bool snapshot = is_hpc_snapshot(request.path);
  // Whoever resumes from where a job stopped wants it to go on. Only a stop that has yet to happen
  // is saved.
  const bool keeps_stop = snapshot || !minimum_reached(job.options(), job.progress());
  const std::optional<State>& from_workers = job.state().from_workers;
  State checkpoint =
      from_workers ? shallow_copy(*from_workers) : gather_the_rest(job, request.site, keeps_stop);
  if (snapshot && !job.running()) {  // It is for whichever fit comes next.
    State loops = shallow_copy(checkpoint.get<State>("loops"));
    FitIdentity().save(loops);
    checkpoint.set("loops", loops);
  }
  // The caller of another node's workers is rank 0 of a world of one.
  request.writes = job.is_global_zero() || job.communicator().world_size() > 1;
  const SaveSteps steps{
      .amend = [&](State& contents) { job.notify(&Hooks::on_save_checkpoint, contents); },
      .needs_tensors = job.options().strategy.object ||
                       job.listeners().any_overrides(&Hooks::on_save_checkpoint)};
  save_checkpoint(placed_of(job), checkpoint, std::move(request),
                  {job.options().checkpoint.format, job.saves_in_background()}, job.writer(),
                  steps);
}

}  // namespace lockstep::internal
