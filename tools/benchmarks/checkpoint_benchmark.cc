// Sharded checkpoints of 100M parameters with Adam, on four real processes. Each figure is the
// largest among them. Usage: checkpoint_benchmark save|background|load FOLDER

#include <malloc.h>

#include <fstream>
#include <iostream>

#include <fmt/format.h>

#include "lockstep/framework/checkpoint/internal/placed.h"
#include "lockstep/framework/lockstep.h"

namespace lockstep::benchmarks {
namespace {

constexpr int kRanks = 4;
constexpr int64_t kWidth = 2048;
constexpr int64_t kLayers = 24;
/// A quarter of the weights and of Adam's two moments.
constexpr double kOwnBytes = 3.0 * sizeof(float) * kLayers * kWidth * (kWidth + 1) / kRanks;

double status_bytes(const std::string& key) {
  const std::string status = DiskFileSystem().read("/proc/self/status");
  return 1024 * std::stod(status.substr(status.find(key) + key.size()));
}

/// Times `hold`. The rise in peak memory also covers what follows it.
void measure(const Communicator& ranks, const std::function<void()>& hold,
             const std::function<void()>& then) {
  ::malloc_trim(0);  // Or memory that training has freed would hide the rise.
  std::ofstream("/proc/self/clear_refs") << 5;
  const double before = status_bytes("VmRSS:");
  ranks.barrier();
  const auto start = current_host().now();
  const auto seconds = [&] {
    return std::chrono::duration<double>(current_host().now() - start).count();
  };
  hold();
  const double held = seconds();
  then();
  const std::vector<double> most = ranks.reduce_numbers(
      {held, seconds(), (status_bytes("VmHWM:") - before) / kOwnBytes}, Communicator::Op::MAX);
  if (ranks.rank() != 0) return;
  std::cout << fmt::format(R"({{"held_s": {}, "all_s": {}, "rise": {}}})", most[0], most[1],
                           most[2])
            << '\n';
}

struct Wide : Module {
  Wide() {
    for (int64_t i = 0; i < kLayers; ++i) layers->push_back(torch::nn::Linear(kWidth, kWidth));
  }
  at::Tensor training_step(const Batch& batch, int64_t /*index*/) override {
    return layers->forward(batch["inputs"]).square().mean();
  }
  Optimizers configure_optimizers() override { return torch::optim::Adam(parameters()); }
  void on_train_end() override { at_end(); }

  std::shared_ptr<Sequential> layers = register_module("layers", std::make_shared<Sequential>());
  std::function<void()> at_end;
};

void run(const std::string& what, const std::filesystem::path& path) {
  Wide model;
  Trainer trainer({.accelerator = "cpu",
                   .devices = kRanks,
                   .strategy = StrategyOptions{.name = "zero", .stage = 3},
                   .max_steps = what == "load" ? 0 : 1,
                   .logger = false,
                   .enable_checkpointing = false,
                   .enable_progress_bar = false,
                   .enable_model_summary = false,
                   .checkpoint = {CheckpointFormat::kSharded, what == "background"}});
  model.at_end = [&] {
    Job& job = model.job();
    const internal::Placed placed{trainer.strategy(), model, job.optimizers().optimizers()};
    measure(
        job.communicator(),
        [&] { what == "load" ? void(load_checkpoint(placed, path)) : job.save_checkpoint(path); },
        [&] { dynamic_cast<internal::SavesCheckpoints&>(job).finish_saving(); });
  };
  trainer.fit(model, DataLoader(Batch({{"inputs", at::ones({kRanks, kWidth})}})));
}

}  // namespace
}  // namespace lockstep::benchmarks

int main(int count, char** arguments) {
  if (count != 3) {
    std::cerr << "Usage: checkpoint_benchmark save|background|load FOLDER\n";
    return 2;
  }
  lockstep::benchmarks::run(arguments[1], arguments[2]);
}
