#include "lockstep/framework/trainer/internal/resume.h"

#include <set>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "lockstep/framework/checkpoint/internal/generators.h"
#include "lockstep/framework/errors.h"
#include "lockstep/framework/trainer/internal/checkpoints.h"

namespace lockstep::internal {

Resume::Resume(Call& job, std::filesystem::path path, const std::vector<Repeats>& repeats)
    : job_(job),
      path_(std::move(path)),
      reader_(std::in_place, placed_of(job), path_,
              job.listeners().any_overrides(&Hooks::on_load_checkpoint)),
      checkpoint_(reader_->contents()) {
  naming_file(path_, [&] { check(); });
  reader_->check_weights({.optional = {}});
  reader_->check_optimizers(repeats);
}

void Resume::check() {
  if (!checkpoint_.contains(kFormatKey) || !checkpoint_.contains("loops")) {
    throw CheckpointError(
        "It is not a Lockstep checkpoint that a Trainer saved, so fitting cannot resume from it. "
        "To "
        "start from its weights, use load_weights.");
  }
  position_ = read_position(checkpoint_);
  ranks_ = checkpoint_.get_list<State>("ranks");
  if (ranks_.empty()) throw CheckpointError("It holds the state of no rank.");

  std::vector<std::string> names;
  std::vector<std::string> saved_names;
  for (const auto& rate : job_.optimizers().schedulers()) names.push_back(rate.scheduler->name());
  for (const State& state : checkpoint_.get_list<State>("lr_schedulers")) {
    saved_names.push_back(state.get<std::string>("type"));
  }
  if (names != saved_names) {
    throw CheckpointError(fmt::format("It holds the schedulers {}, but the module configures {}.",
                                      saved_names, names));
  }
}

void Resume::restore_weights() {
  job_.notify(&Hooks::on_load_checkpoint, checkpoint_);
  reader_->load_weights();
}

void Resume::restore_the_rest() {
  reader_->load_optimizers();
  naming_file(path_, [&] {
    const auto schedulers = checkpoint_.get_list<State>("lr_schedulers");
    for (size_t i = 0; i < schedulers.size(); ++i) {
      job_.optimizers().schedulers()[i].scheduler->load_state_dict(schedulers[i]);
    }
    job_.precision().load_state_dict(checkpoint_.get<State>("precision"));
    restore_callbacks(job_, checkpoint_);
    restore_logs();
  });
  job_.state().position = position_;
  job_.state().stop_requested = std::ranges::any_of(
      ranks_, [](const State& rank) { return rank.contains("stop_requested"); });
  // Only the generators and the position are still needed, and the rest may be large.
  checkpoint_ = checkpoint_.get<State>("loops");
  reader_.reset();
}

void Resume::restore_logs() {
  LogBook& logs = job_.logs();
  logs.forget_values();
  logs.load_state_dict(ranks_[job_.global_rank() % ranks_.size()].get<State>("logged"));
  // Each old shard's totals go to exactly one new one.
  const Communicator& shards = job_.data_communicator();
  std::set<int64_t> taken;
  std::vector<State> metrics;
  for (const State& rank : ranks_) {
    const auto shard = rank.get<int64_t>("data_rank");
    if (shard % shards.world_size() == shards.rank() && taken.insert(shard).second) {
      logs.training.merge(rank.get<State>("epoch_totals"));
      metrics.push_back(rank.get<State>("metrics"));
    }
  }
  logs.metrics.restore(job_.module(), metrics);
}

void Resume::restore_generators() {
  const int rank = job_.global_rank();
  const auto saved = ranks_[rank % ranks_.size()].get<State>("generators");
  load_generators(rank < std::ssize(ranks_) ? saved : derive_generators(saved, rank),
                  job_.plan().own_gpus);
  if (!job_.options().seed_each_rank) return;
  // The checkpoint may be that of a run in which all ranks had one stream.
  const int shard = job_.data_communicator().rank();
  const auto first = ranks_[0].get<State>("generators");
  if (shard > 0 && rank < std::ssize(ranks_) &&
      saved.get<at::Tensor>("cpu").equal(first.get<at::Tensor>("cpu"))) {
    fork_generators(shard, job_.plan().own_gpus);
  }
}

void Resume::fit_position_to(const DataLoader& loader) {
  const State& loops = checkpoint_;
  const std::array before{loops.get<int64_t>("data_world_size"), loops.get<int64_t>("batch_size"),
                          loops.get<int64_t>("accumulate_grad_batches")};
  const std::array<int64_t, 3> now{job_.data_communicator().world_size(),
                                   loader.batch_size().value_or(0),
                                   job_.options().accumulate_grad_batches};
  if (before == now) return;
  const auto samples_per_step = [](const auto& factors) {
    return factors[0] * std::max<int64_t>(factors[1], 1) * factors[2];
  };
  Progress& position = job_.state().position;
  if (loader.batch_size()) position.batch = position.samples / samples_per_step(now) * now[2];
  if (samples_per_step(before) == samples_per_step(now) || !job_.is_global_zero()) return;
  current_host().warn(
      {"global_batch_changed",
       fmt::format("The global batch changed from {} {} on {} ranks to {} on {}, so this run will "
                   "not retrace the one that saved {}. The learning rate may need to follow.",
                   samples_per_step(before), loader.batch_size() ? "samples" : "batches", before[0],
                   samples_per_step(now), now[0], path_.filename().string())});
}

void load_weights(Call& job, const std::filesystem::path& path) {
  const bool hooked = job.listeners().any_overrides(&Hooks::on_load_checkpoint);
  CheckpointReader reader(placed_of(job), path, hooked);
  reader.check_weights({});
  if (reader.saved().is_checkpoint()) {
    naming_file(path, [&] { job.notify(&Hooks::on_load_checkpoint, reader.contents()); });
  }
  reader.load_weights();
}

}  // namespace lockstep::internal
