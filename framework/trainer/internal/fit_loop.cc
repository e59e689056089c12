#include "lockstep/framework/trainer/internal/fit_loop.h"

#include <csignal>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "lockstep/framework/checkpoint/internal/generators.h"
#include "lockstep/framework/errors.h"
#include "lockstep/framework/trainer/internal/checkpoint_paths.h"
#include "lockstep/framework/trainer/internal/evaluation.h"
#include "lockstep/framework/trainer/internal/optimization.h"
#include "lockstep/framework/trainer/internal/resume.h"
#include "lockstep/framework/trainer/internal/settings.h"
#include "lockstep/framework/trainer/internal/trainable_parameters.h"

namespace lockstep::internal {
namespace {

class FitLoop {
 public:
  FitLoop(Call& job, const FitOptions& inputs, CallSite site)
      : job_(job),
        options_(job.options()),
        state_(job.state()),
        position_(state_.position),
        inputs_(inputs),
        site_(site) {}

  void run() {
    set_up();
    job_.notify(&Hooks::on_fit_start);
    check_sanity();
    fetch_loaders();
    if (options_.seed_each_rank)
      fork_generators(job_.data_communicator().rank(), job_.plan().own_gpus);
    job_.notify(&Hooks::on_train_start);
    if (resume_) resume_->restore_generators();
    if (position_.epoch_finished) next_epoch();
    vote_->agree();
    warn_if_nothing_is_left();
    while (!finished() && !is_zero(options_.limit_train_batches)) {
      if (vote_->signal() != 0) preempt();
      run_epoch();
      if (!position_.epoch_finished) break;
      next_epoch();
      vote_->agree();
    }
    write_last_step_values();
    state_.stop_requested = false;
    job_.finish_saving();
    job_.notify_without_logs(&Hooks::on_train_end);
    job_.finish_saving();
  }

 private:
  void set_up() {
    refuse_conflicts();
    state_.optimizers = job_.module().configure_optimizers();
    const std::vector<Repeats> repeats = drop_repeated_parameters(job_.module(), state_.optimizers);
    check_trained_tensors(job_.module(), state_.optimizers, job_.setup());
    state_.fit.ckpt_path = inputs_.ckpt_path.string();
    state_.stop_requested = false;
    state_.from_workers.reset();
    job_.logs().metrics.resume(job_.module());
    const std::filesystem::path path = checkpoint_to_resume(job_, inputs_.ckpt_path);
    if (!path.empty()) resume_.emplace(job_, path, repeats).restore_weights();
    job_.strategy().wrap(state_.optimizers, site_);
    if (const StrategyNeeds needs = job_.plan().strategy.needs();
        needs.process_group || needs.several_gpus) {
      trainable_.emplace(job_.module(), job_.strategy().options().find_unused_parameters);
    }
    if (resume_) resume_->restore_the_rest();
    if (resume_ && job_.is_global_zero()) {
      current_host().print(
          fmt::format("Resuming from {} at step {}.\n", path.string(), position_.global_step));
    }
    current_host().observer().on_global_step(position_.global_step);
    optimization_.emplace(job_, vote_.emplace(job_));
  }

  void refuse_conflicts() const {
    if (options_.sync_batchnorm && (joins() || job_.plan().own_gpus.size() > 1)) {
      throw MisconfigurationError(
          fmt::format("sync_batchnorm needs every device to run each batch norm at the same time, "
                      "which {} rules out.",
                      joins() ? "join_uneven_inputs" : "strategy=" + job_.plan().strategy.name));
    }
    if (job_.module().automatic_optimization) return;
    const char* option = options_.accumulate_grad_batches > 1 ? "accumulate_grad_batches"
                         : joins()                            ? "join_uneven_inputs"
                                                              : nullptr;
    if (option == nullptr) return;
    throw MisconfigurationError(fmt::format(
        "{} needs automatic optimization, but the module's is manual. Remove one.", option));
  }

  bool joins() const { return job_.joins_uneven_inputs(); }

  void fetch_validation_loaders() {
    if (validation_) return;
    validation_ = inputs_.val_dataloaders;
    if (validation_->empty()) validation_ = job_.module().val_dataloader();
    state_.fit.validates = !validation_->empty() && !is_zero(options_.limit_val_batches);
  }

  void fetch_loaders() {
    training_ =
        inputs_.train_dataloader ? inputs_.train_dataloader : job_.module().train_dataloader();
    if (!training_) {
      throw MisconfigurationError(
          "There is no training data. Give fit a loader, or override train_dataloader.");
    }
    state_.fit.batch_size = training_->batch_size();
    if (resume_) resume_->fit_position_to(*training_);
    fetch_validation_loaders();
  }

  // It leaves no trace: neither logged values nor used-up random numbers.
  void check_sanity() {
    if (options_.num_sanity_val_steps == 0 || position_.total_batches > 0) return;
    job_.loop().phase = Phase::kSanityCheck;
    fetch_validation_loaders();
    if (job_.validates()) {
      const State generators = save_generators(job_.plan().own_gpus);
      const LogBook logs = job_.logs();
      job_.notify(&Hooks::on_sanity_check_start);
      evaluate(job_, *validation_, Phase::kSanityCheck);
      job_.notify(&Hooks::on_sanity_check_end);
      job_.logs() = logs;
      load_generators(generators, job_.plan().own_gpus);
    }
    job_.loop().phase = Phase::kTrain;
  }

  bool finished() const {
    return (options_.max_epochs && position_.epoch >= *options_.max_epochs) ||
           (options_.max_steps && position_.global_step >= *options_.max_steps) ||
           (vote_->stop() && minimum_reached(options_, position_));
  }

  void warn_if_nothing_is_left() const {
    if (resume_ || position_.total_batches == 0 || vote_->stop() || !finished()) return;
    if (!job_.is_global_zero()) return;
    current_host().warn(
        {"nothing_to_fit",
         fmt::format("This Trainer has reached its max_epochs or max_steps already, at step {}, so "
                     "fit trains nothing. To fit another model, make another Trainer.",
                     position_.global_step)});
  }

  void run_epoch() {
    job_.notify(&Hooks::on_train_epoch_start);
    if (resume_ && position_.samples > 0) resume_->restore_generators();
    resume_.reset();
    open_epoch();
    validate_if_due();
    while (!position_.data_finished && !finished()) {
      run_step();
      preempt_if_signalled();
      validate_if_due();
      preempt_if_signalled();
    }
    end_epoch();
  }

  void open_epoch() {
    if (position_.data_finished) return;
    const Communicator& ranks = job_.data_communicator();
    batches_ = training_->open({ranks.rank(), ranks.world_size(), position_.epoch},
                               Reading::kTraining, {position_.batch, position_.samples});
    current_host().observer().on_pass_start(batches_.pass());
    std::optional<int64_t> total = batches_.remaining();
    if (total) *total += position_.batch;
    job_.loop().num_batches =
        batches_in(options_.limit_train_batches, total, "limit_train_batches");
    choose_validation_interval();
    look_ahead(position_.batch);
    if (!more_batches_) finish_data();
  }

  void choose_validation_interval() {
    if (!job_.validates()) return;
    const BatchCount& interval = options_.val_check_interval;
    if (const auto* count = std::get_if<int64_t>(&interval.value)) {
      validate_every_ = *count;
    } else if (std::get<double>(interval.value) < 1) {
      validate_every_ = batches_in(interval, job_.loop().num_batches, "val_check_interval");
    }
    if (options_.check_val_every_n_epoch && job_.loop().num_batches &&
        validate_every_ > job_.loop().num_batches) {
      throw MisconfigurationError(
          fmt::format("val_check_interval is {}, but an epoch has {} batches. Lower it, or unset "
                      "check_val_every_n_epoch to count batches across epochs.",
                      *validate_every_, *job_.loop().num_batches));
    }
  }

  // The last batch of an epoch takes an optimizer step, so it must be known as such beforehand.
  void look_ahead(int64_t index) {
    const auto& limit = job_.loop().num_batches;
    has_batch_ = (!limit || index < *limit) && !batches_.done();
    more_batches_ = joins() ? vote_->any(has_batch_, "who has data left") : has_batch_;
  }

  /// Runs the batches of one optimizer step.
  void run_step() {
    if (trainable_) trainable_->check();
    optimization_->begin_step(site_);
    try {
      for (int64_t i = 1; run_batch(i); ++i) {
      }
    } catch (const std::exception&) {
      optimization_->abandon_step();  // The caller may yet save a checkpoint.
      throw;
    }
    vote_->collect();
  }

  /// Returns whether the step has another.
  bool run_batch(int64_t number_in_step) {
    const int64_t index = position_.batch;
    const int64_t step = position_.global_step;
    current_host().observer().on_train_batch(index);
    std::optional<Batch> batch;
    if (has_batch_) {
      const Batch loaded = *batches_.next();
      current_host().observer().on_samples(/*training=*/true, loaded, batches_.last_indices());
      batch = job_.begin_batch(loaded);
    }
    look_ahead(index + 1);
    const PlaceInStep place{
        .first = number_in_step == 1,
        .last = number_in_step == options_.accumulate_grad_batches || !more_batches_};

    at::Tensor loss;
    if (batch) {
      job_.notify(&Hooks::on_train_batch_start, *batch, index);
      loss = optimization_->run_batch(*batch, place, site_);
    } else {
      optimization_->sit_out(place, site_);
    }
    count_batch(job_.logs().context.batch_size.value_or(0));
    if (place.last) optimization_->end_step();
    if (batch) {
      optimization_->watching_gradients(
          [&] { job_.notify(&Hooks::on_train_batch_end, loss, *batch, index); });
    } else {
      for (const CallbackPtr& each : options_.callbacks) each->on_train_batch_sat_out(index);
    }
    job_.end_batch();
    if (position_.global_step / options_.log_every_n_steps > step / options_.log_every_n_steps) {
      job_.write_logs(/*per_step=*/true, position_.epoch);
      wrote_step_values_ = true;
    }
    epoch_of_last_batch_ = position_.epoch;
    return !place.last;
  }

  // A run that is shorter than log_every_n_steps would leave no trace of them.
  void write_last_step_values() {
    if (wrote_step_values_ || !epoch_of_last_batch_) return;
    job_.write_logs(/*per_step=*/true, *epoch_of_last_batch_);
  }

  void count_batch(int64_t samples) {
    ++position_.batch;
    ++position_.total_batches;
    position_.samples += samples * job_.data_communicator().world_size();
    const int64_t count =
        options_.check_val_every_n_epoch ? position_.batch : position_.total_batches;
    if (validate_every_ && count % *validate_every_ == 0) ask_for_validation();
    if (!more_batches_) finish_data();
  }

  void finish_data() {
    position_.data_finished = true;
    current_host().observer().on_train_data_end(position_.batch);
    optimization_->step_schedulers(Interval::kEpoch, /*on_plateau=*/false);
    if (!validate_every_) ask_for_validation();
  }

  void ask_for_validation() {
    position_.validation_due |=
        (position_.epoch + 1) % options_.check_val_every_n_epoch.value_or(1) == 0 &&
        job_.validates();
  }

  void validate_if_due() {
    if (!position_.validation_due || !job_.validates()) return;
    evaluate(job_, *validation_, Phase::kValidate);
    vote_->agree();
  }

  void end_epoch() {
    current_host().observer().on_pass_end(/*training=*/true, batches_.remaining() == 0);
    batches_ = {};  // Ends a prefetch, since the hooks may change the dataset.
    // An epoch that is cut short keeps its totals, for the run that will finish it.
    LogBook& logs = job_.logs();
    const State totals = position_.data_finished ? State() : logs.training.state_dict();
    logs.finish_epoch(job_.module(), job_.data_communicator());
    if (position_.batch == 0 && position_.samples == 0) {
      throw MisconfigurationError("The training loader gave no batch in this epoch.");
    }
    job_.listeners().notify_around(&Hooks::on_train_epoch_end, [&] {
      logs.finish_epoch(job_.module(), job_.data_communicator());
      logs.training.merge(totals);
      if (position_.data_finished) logs.metrics.reset(job_.module(), /*evaluating=*/false);
      position_.epoch_finished = position_.data_finished;
      if (position_.epoch_finished)
        optimization_->step_schedulers(Interval::kEpoch, /*on_plateau=*/true);
    });
    job_.write_logs(/*per_step=*/false, position_.epoch);
  }

  void next_epoch() {
    position_ = {.epoch = position_.epoch + 1,
                 .global_step = position_.global_step,
                 .total_batches = position_.total_batches,
                 .validations = position_.validations};
  }

  void preempt_if_signalled() {
    if (vote_->signal() != 0 && !finished()) preempt();
  }

  [[noreturn]] void preempt() {
    Host& host = current_host();
    const std::filesystem::path path = hpc_snapshot_path(job_);
    job_.save_checkpoint(path, site_);
    job_.finish_saving();
    write_last_step_values();
    const auto environment = options_.environment ? options_.environment : detect_environment(host);
    // SIGTERM is what scancel sends, and a requeue would undo that.
    const bool terminated = vote_->signal() == SIGTERM;
    const auto requeue =
        terminated ? std::vector<std::string>() : environment->requeue_command(host);
    if (job_.is_global_zero() && !requeue.empty() && host.run_command(requeue) != 0) {
      host.warn({"requeue_failed", fmt::format("`{}` failed. Submit the job again to resume it.",
                                               fmt::join(requeue, " "))});
    }
    // A launcher ends the whole job as soon as one process has exited.
    job_.communicator().barrier("requeue", site_);
    throw Preempted(fmt::format("{} stopped the job at step {}. The next run resumes from {}.",
                                terminated ? "SIGTERM" : "SIGUSR1", position_.global_step,
                                path.string()));
  }

  Call& job_;
  const TrainerOptions& options_;
  TrainingState& state_;
  Progress& position_;
  const FitOptions& inputs_;
  CallSite site_;
  std::optional<Resume> resume_;
  std::optional<TrainableParameters> trainable_;
  std::optional<StopVote> vote_;
  std::optional<Optimization> optimization_;
  std::optional<DataLoader> training_;
  std::optional<DataLoaders> validation_;
  std::optional<int64_t> validate_every_;  ///< Unset means at the end of the epoch's data.
  Batches batches_;
  std::optional<int64_t> epoch_of_last_batch_;
  bool wrote_step_values_ = false;
  bool has_batch_ = false;     ///< On this rank.
  bool more_batches_ = false;  ///< The same, or on any rank if uneven inputs are joined.
};

}  // namespace

void fit(Call& job, const FitOptions& inputs, CallSite site) { FitLoop(job, inputs, site).run(); }

}  // namespace lockstep::internal
