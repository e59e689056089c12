// Saves checkpoints while fitting, and keeps the best or the newest of them.
#pragma once

#include <filesystem>
#include <optional>
#include <vector>

#include "lockstep/framework/callbacks/callback.h"
#include "lockstep/framework/module/monitor.h"
#include "lockstep/framework/optim/schedulers.h"

namespace lockstep {

struct ModelCheckpointOptions {
  std::filesystem::path dirpath;  ///< By default "checkpoints" in the logger's folder.
  std::string monitor;            ///< Without one, newer is better.
  Mode mode = Mode::kMin;
  int64_t save_top_k = 1;  ///< -1 keeps all.
  bool save_last = false;  ///< Also keeps the newest as last.ckpt.
  /// By default it saves after each epoch, and after a validation in the middle of one.
  std::optional<int64_t> every_n_train_steps;
  int64_t every_n_epochs = 1;
};

/// Files are named "epoch=1-step=20.ckpt", with "-v1" and so on if that exists. It removes only
/// files that it wrote, and only once a better one is safely on disk.
class ModelCheckpoint : public Callback {
 public:
  explicit ModelCheckpoint(ModelCheckpointOptions options = {});

  /// Known from the setup hook on.
  const std::filesystem::path& dirpath() const { return options_.dirpath; }
  /// Empty until there is one.
  std::filesystem::path best_model_path() const;
  std::optional<double> best_model_score() const;
  const std::filesystem::path& last_model_path() const { return last_; }

  Turn turn() const override { return Turn::kLast; }
  std::string state_key() const override { return "ModelCheckpoint{" + options_.monitor + "}"; }
  State state_dict() const override;
  void load_state_dict(const State& state) override;

  void setup(Stage stage) override;
  void on_train_start() override { step_seen_ = job().global_step(); }
  void on_train_batch_end(const at::Tensor& loss, const Batch& batch, int64_t index) override;
  void on_train_batch_sat_out(int64_t index) override { on_train_batch_end({}, {}, index); }
  void on_validation_end() override;
  void on_train_epoch_end() override;

 private:
  struct Kept {
    std::filesystem::path path;
    double score = 0;
  };

  void save();
  /// Returns whether it has saved last.ckpt too.
  bool save_among_best(double score);
  std::filesystem::path unused_path() const;

  ModelCheckpointOptions options_;
  Monitor monitor_;
  std::vector<Kept> kept_;  ///< Best first.
  std::filesystem::path last_;
  int64_t step_seen_ = 0;
};

}  // namespace lockstep
