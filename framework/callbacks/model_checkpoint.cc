#include "lockstep/framework/callbacks/model_checkpoint.h"

#include <cmath>

#include <fmt/format.h>

#include "lockstep/framework/checkpoint/internal/writer.h"
#include "lockstep/framework/host/host.h"
#include "lockstep/framework/internal/require.h"

namespace lockstep {

ModelCheckpoint::ModelCheckpoint(ModelCheckpointOptions options)
    : options_(std::move(options)), monitor_(options_.monitor) {
  using internal::require;
  const int64_t steps = options_.every_n_train_steps.value_or(1);
  require(options_.save_top_k >= -1, "save_top_k", options_.save_top_k, "at least -1");
  require(steps > 0, "every_n_train_steps", steps, "at least 1");
  require(options_.every_n_epochs > 0, "every_n_epochs", options_.every_n_epochs, "at least 1");
}

std::filesystem::path ModelCheckpoint::best_model_path() const {
  return kept_.empty() ? std::filesystem::path() : kept_.front().path;
}

std::optional<double> ModelCheckpoint::best_model_score() const {
  if (kept_.empty() || options_.monitor.empty()) return std::nullopt;
  return kept_.front().score;
}

State ModelCheckpoint::state_dict() const {
  std::vector<State> kept(kept_.size());
  for (size_t i = 0; i < kept_.size(); ++i) {
    kept[i].set("path", kept_[i].path.string());
    kept[i].set("score", kept_[i].score);
  }
  State state;
  state.set("dirpath", options_.dirpath.string());
  state.set("best_k_models", kept);
  state.set("last_model_path", last_.string());
  monitor_.save(state);
  return state;
}

void ModelCheckpoint::load_state_dict(const State& state) {
  monitor_.load(state);
  if (options_.dirpath.empty()) options_.dirpath = state.get<std::string>("dirpath");
  last_ = state.get<std::string>("last_model_path");
  kept_.clear();
  for (const State& kept : state.get_list<State>("best_k_models")) {
    kept_.push_back({kept.get<std::string>("path"), kept.get<double>("score")});
  }
}

void ModelCheckpoint::setup(Stage /*stage*/) {
  if (options_.dirpath.empty()) options_.dirpath = job().log_dir() / "checkpoints";
}

void ModelCheckpoint::on_train_batch_end(const at::Tensor& /*loss*/, const Batch& /*batch*/,
                                         int64_t /*index*/) {
  if (!options_.every_n_train_steps) return;
  // Manual optimization may take several steps in one batch.
  const int64_t every = *options_.every_n_train_steps;
  const int64_t before = std::exchange(step_seen_, job().global_step());
  if (step_seen_ / every > before / every) save();
}

void ModelCheckpoint::on_validation_end() {
  if (job().validating_mid_epoch()) on_train_epoch_end();
}

void ModelCheckpoint::on_train_epoch_end() {
  if (options_.every_n_train_steps) return;
  if ((job().current_epoch() + 1) % options_.every_n_epochs == 0) save();
}

void ModelCheckpoint::save() {
  const std::optional<double> score =
      options_.monitor.empty() ? static_cast<double>(job().global_step()) : monitor_.fresh(job());
  if (options_.save_last) last_ = options_.dirpath / "last.ckpt";
  const bool saved_last = score && save_among_best(*score);
  if (options_.save_last && !saved_last) job().save_checkpoint(last_);
}

bool ModelCheckpoint::save_among_best(double score) {
  const auto place = std::ranges::find_if(kept_, [&](const Kept& kept) {
    if (options_.monitor.empty()) return true;
    if (std::isnan(kept.score)) return !std::isnan(score);
    return options_.mode == Mode::kMin ? score < kept.score : score > kept.score;
  });
  const bool limited = options_.save_top_k >= 0;
  if (limited && place - kept_.begin() >= options_.save_top_k) return false;

  auto& saver = dynamic_cast<internal::SavesCheckpoints&>(job());
  saver.finish_saving();
  internal::SaveRequest request{.path = unused_path(),
                                .on_failure = [this, before = kept_] { kept_ = before; },
                                .site = std::source_location::current()};
  if (options_.save_last && saver.saves_in_background()) request.copy = last_;
  // The file holds this callback's state, so that must already be as it will be afterwards.
  kept_.insert(place, {request.path, score});
  for (; limited && std::ssize(kept_) > options_.save_top_k; kept_.pop_back()) {
    // Those in another folder belong to the run that this one resumed.
    const std::filesystem::path& old = kept_.back().path;
    if (old == options_.dirpath / old.filename() && old != request.path) {
      request.displaces.push_back(old);
    }
  }
  try {
    saver.save(request);
  } catch (const IoError&) {
    request.on_failure();
    throw;
  }
  return !request.copy.empty();
}

std::filesystem::path ModelCheckpoint::unused_path() const {
  const std::string stem =
      fmt::format("epoch={}-step={}", job().current_epoch(), job().global_step());
  std::string name = stem + ".ckpt";
  if (job().is_global_zero()) {
    for (int version = 1; current_host().files().exists(options_.dirpath / name); ++version) {
      name = fmt::format("{}-v{}.ckpt", stem, version);
    }
  }
  return options_.dirpath / job().communicator().broadcast_text(name, 0, "checkpoint name");
}

}  // namespace lockstep
