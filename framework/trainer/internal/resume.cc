#include "lockstep/framework/trainer/internal/resume.h"

#include <set>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "lockstep/framework/checkpoint/internal/file.h"
#include "lockstep/framework/checkpoint/internal/fit.h"
#include "lockstep/framework/checkpoint/internal/generators.h"
#include "lockstep/framework/errors.h"
#include "lockstep/framework/optim/internal/optimizer_state.h"
#include "lockstep/framework/trainer/internal/checkpoints.h"

namespace lockstep::internal {

Resume::Resume(Call& job, std::filesystem::path path, const std::vector<Repeats>& repeats)
    : job_(job), path_(std::move(path)), checkpoint_(read_dictionary(path_, job.communicator())) {
  naming_file(path_, [&] { check(repeats); });
}

void Resume::check(const std::vector<Repeats>& repeats) {
  if (!checkpoint_.contains(kFormatKey)) {
    throw CheckpointError(
        "It is not a Lockstep checkpoint, so fitting cannot resume from it. To start from its "
        "weights, use load_from_checkpoint.");
  }
  position_ = read_position(checkpoint_);
  ranks_ = checkpoint_.get_list<State>("ranks");
  if (ranks_.empty()) throw CheckpointError("It holds the state of no rank.");
  check_state_dict(job_.module(), checkpoint_.get<State>("state_dict"));

  const auto& optimizers = job_.optimizers().optimizers();
  optimizers_ = checkpoint_.get_list<State>("optimizer_states");
  if (optimizers_.size() != optimizers.size()) {
    throw CheckpointError(fmt::format("It holds {} optimizers, but the module configures {}.",
                                      optimizers_.size(), optimizers.size()));
  }
  for (size_t i = 0; i < optimizers.size(); ++i) {
    // A checkpoint may list a parameter once for each of its names.
    optimizers_[i] = without_parameters(optimizers_[i], repeats[i]);
    check_optimizer_state(*optimizers[i], optimizers_[i]);
  }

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
  job_.strategy().load_weights(checkpoint_.get<State>("state_dict"));
}

void Resume::restore_the_rest() {
  naming_file(path_, [&] {
    for (size_t i = 0; i < optimizers_.size(); ++i) {
      torch::optim::Optimizer& optimizer = *job_.optimizers().optimizers()[i];
      job_.strategy().load_optimizer_state(optimizer, optimizers_[i]);
      const auto lost = what_is_not_restored(optimizer, optimizers_[i]);
      if (lost && job_.is_global_zero()) current_host().warn({"optimizer_state_lost", *lost});
    }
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
  optimizers_.clear();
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
  const State file = read_dictionary(path, job.communicator());
  const bool whole = file.contains("state_dict");
  naming_file(path, [&] {
    const State weights = whole ? file.get<State>("state_dict") : file;
    check_state_dict(job.module(), weights);
    if (whole) job.notify(&Hooks::on_load_checkpoint, file);
    job.strategy().load_weights(weights);
  });
}

}  // namespace lockstep::internal
