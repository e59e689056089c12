#include "lockstep/framework/trainer/internal/fit_loop.h"

#include <csignal>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "lockstep/framework/callbacks/model_checkpoint.h"
#include "lockstep/framework/callbacks/monitors.h"
#include "lockstep/framework/checkpoint/internal/generators.h"
#include "lockstep/framework/errors.h"
#include "lockstep/framework/trainer/internal/checkpoint_paths.h"
#include "lockstep/framework/trainer/internal/checkpoints.h"
#include "lockstep/framework/trainer/internal/evaluation.h"
#include "lockstep/framework/trainer/internal/optimization.h"
#include "lockstep/framework/trainer/internal/settings.h"
#include "lockstep/framework/trainer/internal/trainable_parameters.h"

namespace lockstep::internal {
namespace {

class FitLoop {
 public:
  FitLoop(RunningJob& job, const FitOptions& inputs, CallSite site)
      : job_(job), options_(job.options), position_(job.position), inputs_(inputs), site_(site) {}

  void run() {
    set_up();
    job_.call(&Hooks::on_fit_start);
    check_sanity();
    fetch_loaders();
    job_.call(&Hooks::on_train_start);
    if (resume_) resume_->restore_generators();
    if (position_.epoch_finished) next_epoch();
    job_.vote->agree();
    while (!finished() && !is_zero(options_.limit_train_batches)) {
      if (job_.vote->signal() != 0) preempt();
      run_epoch();
      if (!position_.epoch_finished) break;
      next_epoch();
      job_.vote->agree();
    }
    job_.call_without_logs(&Hooks::on_train_end);
  }

 private:
  void set_up() {
    refuse_conflicts();
    job_.configured = job_.module().configure_optimizers();
    job_.first_ckpt_path = inputs_.ckpt_path.string();
    job_.step_began_at.reset();
    job_.state_from_workers.reset();
    job_.log_book.metrics.resume(job_.module());
    const std::filesystem::path path = checkpoint_to_resume(job_, inputs_.ckpt_path);
    if (!path.empty()) resume_.emplace(job_, path).restore_weights();
    job_.strategy->wrap(job_.configured, site_);
    job_.log_book.ranks_may_sit_out = joins();
    if (job_.plan().strategy.name != "single") {
      trainable_.emplace(job_.module(), job_.strategy->options().find_unused_parameters);
    }
    if (resume_) resume_->restore_the_rest();
    if (resume_ && job_.is_global_zero()) {
      current_host().print(
          fmt::format("Resuming from {} at step {}.\n", path.string(), position_.global_step));
    }
    current_host().observer().on_global_step(position_.global_step);
    job_.vote.emplace(job_.communicator(), job_.side_group);
  }

  void refuse_conflicts() const {
    if (options_.sync_batchnorm && (joins() || job_.plan().own_gpus.size() > 1)) {
      throw MisconfigurationError(
          fmt::format("sync_batchnorm needs every device to run each batch norm at the same time, "
                      "which {} rules out.",
                      joins() ? "join_uneven_inputs" : "strategy=" + job_.plan().strategy.name));
    }
    if (joins() && !callbacks_of_type<GpuMemoryProfile>(options_).empty()) {
      throw MisconfigurationError(
          "GpuMemoryProfile needs every rank at every batch, which join_uneven_inputs rules out.");
    }
    if (job_.module().automatic_optimization) return;
    const char* option = options_.accumulate_grad_batches > 1 ? "accumulate_grad_batches"
                         : joins()                            ? "join_uneven_inputs"
                                                              : nullptr;
    if (option == nullptr) return;
    throw MisconfigurationError(fmt::format(
        "{} needs automatic optimization, but the module's is manual. Remove one.", option));
  }

  bool joins() const { return job_.strategy->options().join_uneven_inputs; }

  void fetch_validation_loaders() {
    if (validation_) return;
    validation_ = inputs_.val_dataloaders;
    if (validation_->empty()) validation_ = job_.module().val_dataloader();
    job_.has_validation = !validation_->empty() && !is_zero(options_.limit_val_batches);
  }

  void fetch_loaders() {
    training_ =
        inputs_.train_dataloader ? inputs_.train_dataloader : job_.module().train_dataloader();
    if (!training_) {
      throw MisconfigurationError(
          "There is no training data. Give fit a loader, or override train_dataloader.");
    }
    job_.train_batch_size = training_->batch_size();
    if (resume_) resume_->fit_position_to(*training_);
    fetch_validation_loaders();
  }

  // It leaves no trace: neither logged values nor used-up random numbers.
  void check_sanity() {
    if (options_.num_sanity_val_steps == 0 || position_.total_batches > 0) return;
    job_.loop.phase = Phase::kSanityCheck;
    fetch_validation_loaders();
    if (job_.has_validation) {
      const State generators = save_generators(job_.plan().own_gpus);
      const LogBook logs = job_.log_book;
      job_.call(&Hooks::on_sanity_check_start);
      evaluate(job_, *validation_, Phase::kSanityCheck);
      job_.call(&Hooks::on_sanity_check_end);
      job_.log_book = logs;
      load_generators(generators, job_.plan().own_gpus);
    }
    job_.loop.phase = Phase::kTrain;
  }

  bool finished() const {
    const bool may_stop =
        position_.epoch >= options_.min_epochs && position_.global_step >= options_.min_steps;
    return (options_.max_epochs && position_.epoch >= *options_.max_epochs) ||
           (options_.max_steps && position_.global_step >= *options_.max_steps) ||
           (job_.vote->stop() && may_stop);
  }

  void run_epoch() {
    job_.call(&Hooks::on_train_epoch_start);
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
    job_.loop.num_batches = batches_in(options_.limit_train_batches, total, "limit_train_batches");
    choose_validation_interval();
    look_ahead(position_.batch);
    if (!more_batches_) finish_data();
  }

  void choose_validation_interval() {
    if (!job_.has_validation) return;
    const BatchCount& interval = options_.val_check_interval;
    if (const auto* count = std::get_if<int64_t>(&interval.value)) {
      validate_every_ = *count;
    } else if (std::get<double>(interval.value) < 1) {
      validate_every_ = batches_in(interval, job_.loop.num_batches, "val_check_interval");
    }
    if (options_.check_val_every_n_epoch && job_.loop.num_batches &&
        validate_every_ > job_.loop.num_batches) {
      throw MisconfigurationError(
          fmt::format("val_check_interval is {}, but an epoch has {} batches. Lower it, or unset "
                      "check_val_every_n_epoch to count batches across epochs.",
                      *validate_every_, *job_.loop.num_batches));
    }
  }

  // The last batch of an epoch takes an optimizer step, so it must be known as such beforehand.
  void look_ahead(int64_t index) {
    const auto& limit = job_.loop.num_batches;
    has_batch_ = (!limit || index < *limit) && !batches_.done();
    more_batches_ = joins() ? job_.vote->any(has_batch_, "who has data left") : has_batch_;
  }

  /// Runs the batches of one optimizer step.
  void run_step() {
    if (trainable_) trainable_->check();
    job_.strategy->begin_step(site_);
    if (options_.accumulate_grad_batches > 1) job_.step_began_at = position_;
    for (int64_t i = 1; run_batch(i); ++i) {
    }
    job_.vote->collect();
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
      job_.call(&Hooks::on_train_batch_start, *batch, index);
      loss = optimize(job_, *batch, place, site_);
    } else {
      shadow(job_, place, site_);
    }
    count_batch(job_.log_book.context.batch_size.value_or(0));
    if (place.last) job_.step_began_at.reset();
    if (batch) {
      job_.call(&Hooks::on_train_batch_end, loss, *batch, index);
    } else {  // A rank without data gets no batch hooks, but a save needs every rank.
      for (const auto& saver : callbacks_of_type<ModelCheckpoint>(options_)) {
        static_cast<Hooks&>(*saver).on_train_batch_end({}, {}, index);
      }
    }
    job_.end_batch();
    if (position_.global_step / options_.log_every_n_steps > step / options_.log_every_n_steps) {
      job_.write_logs(/*per_step=*/true);
    }
    return !place.last;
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
    step_schedulers(job_, Interval::kEpoch, /*on_plateau=*/false);
    if (!validate_every_) ask_for_validation();
  }

  void ask_for_validation() {
    position_.validation_due |=
        (position_.epoch + 1) % options_.check_val_every_n_epoch.value_or(1) == 0 &&
        job_.has_validation;
  }

  void validate_if_due() {
    if (!position_.validation_due || !job_.has_validation) return;
    evaluate(job_, *validation_, Phase::kValidate);
    job_.vote->agree();
  }

  void end_epoch() {
    current_host().observer().on_pass_end(/*training=*/true, batches_.remaining() == 0);
    // An epoch that is cut short keeps its totals, for the run that will finish it.
    LogBook& logs = job_.log_book;
    const State totals = position_.data_finished ? State() : logs.training.state_dict();
    logs.finish_epoch(job_.module(), job_.data_communicator());
    if (position_.batch == 0 && position_.samples == 0) {
      throw MisconfigurationError("The training loader gave no batch in this epoch.");
    }
    job_.call_around(&Hooks::on_train_epoch_end, [&] {
      logs.finish_epoch(job_.module(), job_.data_communicator());
      logs.training.merge(totals);
      if (position_.data_finished) logs.metrics.reset(job_.module(), /*evaluating=*/false);
      position_.epoch_finished = position_.data_finished;
      if (position_.epoch_finished) step_schedulers(job_, Interval::kEpoch, /*on_plateau=*/true);
    });
    job_.write_logs(/*per_step=*/false);
  }

  void next_epoch() {
    position_ = {.epoch = position_.epoch + 1,
                 .global_step = position_.global_step,
                 .total_batches = position_.total_batches,
                 .validations = position_.validations};
  }

  void preempt_if_signalled() {
    if (job_.vote->signal() != 0 && !finished()) preempt();
  }

  [[noreturn]] void preempt() {
    Host& host = current_host();
    const std::filesystem::path path = hpc_snapshot_path(job_);
    job_.save_checkpoint(path, site_);
    const auto environment = options_.environment ? options_.environment : detect_environment(host);
    const std::vector<std::string> requeue = environment->requeue_command(host);
    if (job_.is_global_zero() && !requeue.empty() && host.run_command(requeue) != 0) {
      host.warn({"requeue_failed", fmt::format("`{}` failed. Submit the job again to resume it.",
                                               fmt::join(requeue, " "))});
    }
    // A launcher ends the whole job as soon as one process has exited.
    job_.communicator().barrier("requeue", site_);
    throw Preempted(fmt::format("{} stopped the job at step {}. The next run resumes from {}.",
                                job_.vote->signal() == SIGTERM ? "SIGTERM" : "SIGUSR1",
                                position_.global_step, path.string()));
  }

  RunningJob& job_;
  const TrainerOptions& options_;
  Progress& position_;
  const FitOptions& inputs_;
  CallSite site_;
  std::optional<Resume> resume_;
  std::optional<TrainableParameters> trainable_;
  std::optional<DataLoader> training_;
  std::optional<DataLoaders> validation_;
  std::optional<int64_t> validate_every_;  ///< Unset means at the end of the epoch's data.
  Batches batches_;
  bool has_batch_ = false;     ///< On this rank.
  bool more_batches_ = false;  ///< The same, or on any rank if uneven inputs are joined.
};

}  // namespace

void fit(RunningJob& job, const FitOptions& inputs, CallSite site) {
  FitLoop(job, inputs, site).run();
}

}  // namespace lockstep::internal
