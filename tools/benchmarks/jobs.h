// The jobs that the benchmarks time. They do what the scripts in peers/ do.
#pragma once

#include <chrono>

#include "lockstep/framework/lockstep.h"

namespace lockstep::benchmarks {

using Clock = std::chrono::steady_clock;
using Widths = std::span<const int64_t>;

inline constexpr std::array<int64_t, 2> kSmall{32, 2};
inline constexpr std::array<int64_t, 3> kMlp{784, 256, 10};
inline constexpr std::array<int64_t, 5> kFourMillion{1024, 1024, 1024, 1024, 1024};
inline constexpr double kRate = 0.01;
inline constexpr int64_t kWarmUpSteps = 3;

inline double seconds_since(Clock::time_point start) {
  return std::chrono::duration<double>(Clock::now() - start).count();
}

/// Once the device has done all that is queued.
inline Clock::time_point now_on(at::Device device) {
  if (device.is_cuda()) torch::cuda::synchronize(device.index());
  return Clock::now();
}

inline Batch samples(Widths widths, int64_t count) {
  return {{"inputs", at::randn({count, widths.front()})}};
}

class Regression : public Module {
 public:
  explicit Regression(Widths widths) {
    for (size_t i = 1; i < widths.size(); ++i) {
      layers_.push_back(
          register_module(std::to_string(i), torch::nn::Linear(widths[i - 1], widths[i])));
    }
  }

  at::Tensor loss(at::Tensor x) {
    for (size_t i = 0; i < layers_.size(); ++i) x = layers_[i](i > 0 ? x.relu() : x);
    return x.square().mean();
  }
  at::Tensor training_step(const Batch& batch, int64_t /*index*/) override {
    return loss(batch["inputs"]);
  }
  Optimizers configure_optimizers() override { return torch::optim::SGD(parameters(), kRate); }

 private:
  std::vector<torch::nn::Linear> layers_;
};

/// The seconds that each step of one shuffled epoch takes after the warm-up, without the Trainer.
inline double timed_by_hand(Regression& model, const Batch& data, int64_t batch_size,
                            at::Device device) {
  model.to(device);
  torch::optim::SGD sgd(model.parameters(), kRate);
  Clock::time_point start;
  const std::vector<at::Tensor> order = at::randperm(data.size()).split(batch_size);
  for (int64_t step = 0; step < std::ssize(order); ++step) {
    if (step == kWarmUpSteps) start = now_on(device);
    const at::Tensor loss = model.loss(data["inputs"].index_select(0, order[step]).to(device));
    sgd.zero_grad();
    loss.backward();
    sgd.step();
  }
  const std::chrono::duration<double> taken = now_on(device) - start;
  return taken.count() / static_cast<double>(order.size() - kWarmUpSteps);
}

/// On rank 0, the seconds that each of `steps` steps takes after the warm-up.
inline std::optional<double> timed_fit(TrainerOptions options, Module& model,
                                       const DataLoader& loader, int64_t steps) {
  struct Stopwatch : Callback {
    void on_train_batch_end(const at::Tensor& /*loss*/, const Batch& /*batch*/,
                            int64_t index) override {
      if (index == kWarmUpSteps - 1) start = now_on(job().device());
      if (job().progress().data_finished) taken = now_on(job().device()) - start;
    }
    Clock::time_point start;
    std::chrono::duration<double> taken{};
  };
  const auto stopwatch = std::make_shared<Stopwatch>();
  options.max_epochs = 1;
  options.limit_train_batches = steps + kWarmUpSteps;
  options.callbacks = {stopwatch};
  options.logger = options.enable_checkpointing = options.enable_progress_bar =
      options.enable_model_summary = false;
  Trainer trainer(std::move(options));
  trainer.fit(model, loader);
  if (!trainer.is_global_zero()) return std::nullopt;
  return stopwatch->taken.count() / static_cast<double>(steps);
}

}  // namespace lockstep::benchmarks
