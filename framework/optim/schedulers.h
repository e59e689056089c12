// PyTorch's learning-rate schedulers, under its names and with its defaults. Each constructor
// throws MisconfigurationError for an option that is out of range.
//
//   auto scheduler = std::make_shared<StepLR>(optimizer, StepLROptions{.step_size = 10});
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "lockstep/framework/optim/scheduler.h"

namespace lockstep {

struct StepLROptions {
  int64_t step_size = 1;
  double gamma = 0.1;
};

class StepLR final : public Scheduler {
 public:
  StepLR(OptimizerPtr optimizer, StepLROptions options);
  std::string name() const override { return "StepLR"; }

 private:
  double next_lr(double current_lr, double base_lr) const override;
  StepLROptions options_;
};

struct MultiStepLROptions {
  std::vector<int64_t> milestones;
  double gamma = 0.1;
};

class MultiStepLR final : public Scheduler {
 public:
  MultiStepLR(OptimizerPtr optimizer, MultiStepLROptions options);
  std::string name() const override { return "MultiStepLR"; }

 private:
  double next_lr(double current_lr, double base_lr) const override;
  MultiStepLROptions options_;
};

struct ExponentialLROptions {
  double gamma = 1;
};

class ExponentialLR final : public Scheduler {
 public:
  ExponentialLR(OptimizerPtr optimizer, ExponentialLROptions options);
  std::string name() const override { return "ExponentialLR"; }

 private:
  double next_lr(double current_lr, double base_lr) const override;
  ExponentialLROptions options_;
};

struct CosineAnnealingLROptions {
  int64_t t_max = 0;
  double eta_min = 0;
};

class CosineAnnealingLR final : public Scheduler {
 public:
  CosineAnnealingLR(OptimizerPtr optimizer, CosineAnnealingLROptions options);
  std::string name() const override { return "CosineAnnealingLR"; }

 private:
  double next_lr(double current_lr, double base_lr) const override;
  CosineAnnealingLROptions options_;
};

struct LinearLROptions {
  double start_factor = 1.0 / 3;
  double end_factor = 1;
  int64_t total_iters = 5;
};

class LinearLR final : public Scheduler {
 public:
  LinearLR(OptimizerPtr optimizer, LinearLROptions options);
  std::string name() const override { return "LinearLR"; }

 private:
  double next_lr(double current_lr, double base_lr) const override;
  LinearLROptions options_;
};

enum class Annealing { kCos, kLinear };

struct OneCycleLROptions {
  double max_lr = 0;
  int64_t total_steps = 0;  ///< Beyond them the last rate holds.
  double pct_start = 0.3;
  Annealing anneal_strategy = Annealing::kCos;
  bool cycle_momentum = true;  ///< Of SGD or RMSprop, or the first beta of Adam or AdamW.
  double base_momentum = 0.85;
  double max_momentum = 0.95;
  double div_factor = 25;
  double final_div_factor = 1e4;
  bool three_phase = false;
};

class OneCycleLR final : public Scheduler {
 public:
  OneCycleLR(OptimizerPtr optimizer, OneCycleLROptions options);
  std::string name() const override { return "OneCycleLR"; }
  void load_state_dict(const State& state) override;

 private:
  double next_lr(double current_lr, double base_lr) const override;
  void apply() override;
  void apply_momentum();
  double along_cycle(double start, double peak, double end) const;
  OneCycleLROptions options_;
};

/// Whether lower or higher values of something monitored are better.
enum class Mode { kMin, kMax };

enum class ThresholdMode { kRel, kAbs };

struct ReduceLROnPlateauOptions {
  Mode mode = Mode::kMin;
  double factor = 0.1;
  int64_t patience = 10;
  double threshold = 1e-4;
  ThresholdMode threshold_mode = ThresholdMode::kRel;
  int64_t cooldown = 0;
  double min_lr = 0;
  double eps = 1e-8;
};

class ReduceLROnPlateau final : public Scheduler {
 public:
  ReduceLROnPlateau(OptimizerPtr optimizer, ReduceLROnPlateauOptions options);
  std::string name() const override { return "ReduceLROnPlateau"; }
  void step(double metric) override;
  bool follows_metric() const override { return true; }
  State state_dict() const override;
  void load_state_dict(const State& state) override;

 private:
  double next_lr(double current_lr, double base_lr) const override;
  ReduceLROnPlateauOptions options_;
  double best_;
  int64_t bad_epochs_ = 0;
  int64_t cooldown_left_ = 0;
};

}  // namespace lockstep
