#include "lockstep/framework/trainer/internal/checkpoints.h"

#include <set>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "lockstep/framework/checkpoint/internal/file.h"
#include "lockstep/framework/checkpoint/internal/fit.h"
#include "lockstep/framework/checkpoint/internal/generators.h"
#include "lockstep/framework/checkpoint/weights.h"
#include "lockstep/framework/errors.h"
#include "lockstep/framework/optim/internal/optimizer_state.h"
#include "lockstep/framework/state/pickle.h"

namespace lockstep::internal {
namespace {

constexpr std::string_view kPurpose = "save_checkpoint";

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

void for_each_keyed_callback(RunningJob& job,
                             const std::function<void(const std::string&, Callback&)>& visit) {
  std::map<std::string, int> seen;
  for (const CallbackPtr& callback : job.options.callbacks) {
    std::string key = callback->state_key();
    if (const int earlier = seen[key]++; earlier > 0) key += fmt::format("#{}", earlier + 1);
    visit(key, *callback);
  }
}

State state_of_rank(const RunningJob& job) {
  State state;
  state.set("data_rank", int64_t{job.data_communicator().rank()});
  state.set("generators", save_generators(job.plan().own_gpus));
  state.set("logged", job.log_book.state_dict());
  state.set("epoch_totals", job.log_book.training.state_dict());
  state.set("metrics", job.log_book.metrics.state_dict(job.module()));
  return state;
}

State state_of_loops(const RunningJob& job, const Progress& position) {
  State loops;
  visit_position(position, [&](const char* key, auto value) { loops.set(key, value); });
  loops.set("data_world_size", int64_t{job.data_communicator().world_size()});
  loops.set("batch_size", job.train_batch_size.value_or(0));
  loops.set("accumulate_grad_batches", job.options.accumulate_grad_batches);
  loops.set("ckpt_path", job.first_ckpt_path);
  return loops;
}

Progress read_position(const State& checkpoint) {
  const auto loops = checkpoint.get<State>("loops");
  Progress position;
  visit_position(position,
                 [&]<typename T>(const char* key, T& field) { field = loops.get<T>(key); });
  return position;
}

void restore_callbacks(RunningJob& job, const State& checkpoint) {
  const auto saved = checkpoint.get<State>("callbacks");
  for_each_keyed_callback(job, [&](const std::string& key, Callback& callback) {
    if (saved.contains(key)) callback.load_state_dict(saved.get<State>(key));
  });
}

State state_of_callbacks(RunningJob& job) {
  State callbacks;
  for_each_keyed_callback(job, [&](const std::string& key, const Callback& callback) {
    if (const State state = callback.state_dict(); !state.keys().empty()) callbacks.set(key, state);
  });
  return callbacks;
}

}  // namespace

State gather_job_state(RunningJob& job, CallSite site) {
  // First, so that a rank that saves alone is caught in a collective that says what it was doing.
  const std::vector<c10::IValue> ranks =
      job.communicator().gather_values(state_of_rank(job).value(), 0, kPurpose, site);
  const Progress& position = job.step_began_at ? *job.step_began_at : job.position;
  State checkpoint;
  checkpoint.set(kFormatKey, kFormatVersion);
  checkpoint.set("epoch", position.epoch);
  checkpoint.set("global_step", position.global_step);
  checkpoint.set("loops", state_of_loops(job, position));
  checkpoint.set("callbacks", state_of_callbacks(job));

  std::vector<State> optimizers;
  for (const OptimizerPtr& optimizer : job.configured.optimizers()) {
    optimizers.push_back(job.strategy->optimizer_state(*optimizer));
  }
  checkpoint.set("optimizer_states", optimizers);
  std::vector<State> schedulers;
  for (const ScheduledRate& rate : job.configured.schedulers()) {
    schedulers.push_back(rate.scheduler->state_dict());
    schedulers.back().set("type", rate.scheduler->name());
  }
  checkpoint.set("lr_schedulers", schedulers);
  checkpoint.set("precision", job.precision->state_dict());
  checkpoint.set("ranks", ranks);
  return checkpoint;
}

void write_checkpoint(RunningJob& job, const std::filesystem::path& path, CallSite site) {
  State checkpoint = job.state_from_workers
                         ? State(job.state_from_workers->value().toGenericDict().copy())
                         : gather_job_state(job, site);
  checkpoint.set("state_dict",
                 job.strategy->placed() ? job.strategy->weights() : state_dict(job.module()));
  job.call(&Hooks::on_save_checkpoint, checkpoint);
  on_rank_zero(job.communicator(), kPurpose, site, [&] {
    if (!job.is_global_zero()) return;  // The caller of another node's workers.
    write_atomically(current_host().files(), path, to_bytes(checkpoint.value()));
  });
}

State make_handover(RunningJob& job) {
  State state;
  state.set("state_dict", state_dict(job.module()));
  state.set("generators", save_generators({}));
  state.set("loops", state_of_loops(job, job.position));
  state.set("logged", job.log_book.state_dict());
  state.set("callbacks", state_of_callbacks(job));
  state.set("precision", job.precision->state_dict());
  return state;
}

void load_handover(RunningJob& job, const State& handover) {
  job.precision->convert_module(job.module());
  load_state_dict(job.module(), handover.get<State>("state_dict"));
  load_generators(handover.get<State>("generators"), {});
  job.position = read_position(handover);
  job.log_book.load_state_dict(handover.get<State>("logged"));
  restore_callbacks(job, handover);
  job.precision->load_state_dict(handover.get<State>("precision"));
}

Resume::Resume(RunningJob& job, std::filesystem::path path)
    : job_(job), path_(std::move(path)), checkpoint_(read_dictionary(path_)) {
  naming_file(path_, [&] { check(); });
}

void Resume::check() {
  if (!checkpoint_.contains(kFormatKey)) {
    throw CheckpointError(
        "It is not a Lockstep checkpoint, so fitting cannot resume from it. To start from its "
        "weights, use load_from_checkpoint.");
  }
  position_ = read_position(checkpoint_);
  ranks_ = checkpoint_.get_list<State>("ranks");
  if (ranks_.empty()) throw CheckpointError("It holds the state of no rank.");
  check_state_dict(job_.module(), checkpoint_.get<State>("state_dict"));

  const auto& optimizers = job_.configured.optimizers();
  const auto saved = checkpoint_.get_list<State>("optimizer_states");
  if (saved.size() != optimizers.size()) {
    throw CheckpointError(fmt::format("It holds {} optimizers, but the module configures {}.",
                                      saved.size(), optimizers.size()));
  }
  for (size_t i = 0; i < saved.size(); ++i) check_optimizer_state(*optimizers[i], saved[i]);

  std::vector<std::string> names;
  std::vector<std::string> saved_names;
  for (const auto& rate : job_.configured.schedulers()) names.push_back(rate.scheduler->name());
  for (const State& state : checkpoint_.get_list<State>("lr_schedulers")) {
    saved_names.push_back(state.get<std::string>("type"));
  }
  if (names != saved_names) {
    throw CheckpointError(fmt::format("It holds the schedulers {}, but the module configures {}.",
                                      saved_names, names));
  }
}

void Resume::restore_weights() {
  job_.call(&Hooks::on_load_checkpoint, checkpoint_);
  job_.strategy->load_weights(checkpoint_.get<State>("state_dict"));
}

void Resume::restore_the_rest() {
  naming_file(path_, [&] {
    const auto optimizers = checkpoint_.get_list<State>("optimizer_states");
    for (size_t i = 0; i < optimizers.size(); ++i) {
      job_.strategy->load_optimizer_state(*job_.configured.optimizers()[i], optimizers[i]);
    }
    const auto schedulers = checkpoint_.get_list<State>("lr_schedulers");
    for (size_t i = 0; i < schedulers.size(); ++i) {
      job_.configured.schedulers()[i].scheduler->load_state_dict(schedulers[i]);
    }
    job_.precision->load_state_dict(checkpoint_.get<State>("precision"));
    restore_callbacks(job_, checkpoint_);

    job_.log_book = {};
    job_.log_book.load_state_dict(ranks_[job_.global_rank() % ranks_.size()].get<State>("logged"));
    // Each old shard's totals go to exactly one new one.
    const Communicator& shards = job_.data_communicator();
    std::set<int64_t> taken;
    std::vector<State> metrics;
    for (const State& rank : ranks_) {
      const auto shard = rank.get<int64_t>("data_rank");
      if (shard % shards.world_size() == shards.rank() && taken.insert(shard).second) {
        job_.log_book.training.merge(rank.get<State>("epoch_totals"));
        metrics.push_back(rank.get<State>("metrics"));
      }
    }
    job_.log_book.metrics.restore(job_.module(), metrics);
  });
  job_.position = position_;
  // Only the generators and the position are still needed, and the rest may be large.
  checkpoint_ = checkpoint_.get<State>("loops");
}

void Resume::restore_generators() {
  const int rank = job_.global_rank();
  const auto saved = ranks_[rank % ranks_.size()].get<State>("generators");
  load_generators(rank < std::ssize(ranks_) ? saved : derive_generators(saved, rank),
                  job_.plan().own_gpus);
}

void Resume::fit_position_to(const DataLoader& loader) {
  const State& loops = checkpoint_;
  const std::array before{loops.get<int64_t>("data_world_size"), loops.get<int64_t>("batch_size"),
                          loops.get<int64_t>("accumulate_grad_batches")};
  const std::array<int64_t, 3> now{job_.data_communicator().world_size(),
                                   loader.batch_size().value_or(0),
                                   job_.options.accumulate_grad_batches};
  if (before == now) return;
  const auto samples_per_step = [](const auto& factors) {
    return factors[0] * std::max<int64_t>(factors[1], 1) * factors[2];
  };
  Progress& position = job_.position;
  if (loader.batch_size()) position.batch = position.samples / samples_per_step(now) * now[2];
  if (samples_per_step(before) == samples_per_step(now) || !job_.is_global_zero()) return;
  current_host().warn(
      {"global_batch_changed",
       fmt::format("The global batch changed from {} {} on {} ranks to {} on {}, so this run will "
                   "not retrace the one that saved {}. The learning rate may need to follow.",
                   samples_per_step(before), loader.batch_size() ? "samples" : "batches", before[0],
                   samples_per_step(now), now[0], path_.filename().string())});
}

void load_weights(RunningJob& job, const std::filesystem::path& path) {
  const State file = read_dictionary(path);
  const bool whole = file.contains("state_dict");
  naming_file(path, [&] {
    const State weights = whole ? file.get<State>("state_dict") : file;
    check_state_dict(job.module(), weights);
    if (whole) job.call(&Hooks::on_load_checkpoint, file);
    job.strategy->load_weights(weights);
  });
}

}  // namespace lockstep::internal
