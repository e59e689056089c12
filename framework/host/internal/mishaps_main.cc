// A program for host_test.cc: two real processes train, and rank 1 or 0 has the mishap that the
// first argument names. The second is the strategy.

#include <csignal>
#include <iostream>
#include <thread>

#include "lockstep/framework/host/forwarding_host.h"
#include "lockstep/framework/lockstep.h"

namespace {

using namespace std::chrono_literals;

// Rank 0 keeps its port for a while after each spawned call, while the other node is in the next.
class LingeringHost : public lockstep::ForwardingHost {
  std::string spawn(const lockstep::Spawn& spawn) override {
    return target().spawn({spawn.workers, spawn.input, [&](const std::string& input) {
                             std::string result = spawn.work(input);
                             if (env("RANK") == "0") std::this_thread::sleep_for(3s);
                             return result;
                           }});
  }
};

class Model : public lockstep::Module {
 public:
  explicit Model(std::string mishap) : mishap_(std::move(mishap)) {}

  torch::Tensor training_step(const lockstep::Batch& batch, int64_t index) override {
    const int rank = job().global_rank();
    if (index == 0)
      std::cout << fmt::format("{} has {} threads\n", rank, at::get_num_threads()) << std::flush;
    if (index == 2 && mishap_ == fmt::format("kill {}", rank)) ::raise(SIGKILL);
    if (index == 2 && rank == 1 && mishap_ == "throw") throw std::runtime_error("Out of luck.");
    if (index == 2 && rank == 1 && mishap_ == "stall") ::pause();
    if (index == 2 && rank == 1 && mishap_ == "kill 0") ::pause();
    return layer_(batch["inputs"]).square().mean();
  }
  lockstep::Batch predict_step(const lockstep::Batch& batch, int64_t /*index*/) override {
    return layer_(batch["inputs"]);
  }
  lockstep::Optimizers configure_optimizers() override {
    return torch::optim::SGD(parameters(), 0.1);
  }

 private:
  std::string mishap_;
  torch::nn::Linear layer_ = register_module("layer", torch::nn::Linear(2, 1));
};

}  // namespace

int main(int /*count*/, char** arguments) try {
  const std::string mishap = arguments[1];
  std::cout << "began with " << at::get_num_threads() << " threads"
            << std::endl;  // NOLINT(performance-avoid-endl)
  Model model(mishap);
  const bool two_nodes = mishap == "linger";
  LingeringHost lingering;
  const lockstep::ScopedHost scope(two_nodes ? lingering : lingering.target());
  const auto timeout = mishap == "stall" || mishap == "outlive" ? 6s : 60s;
  lockstep::Trainer trainer(
      {.accelerator = "cpu",
       .devices = 2,
       .num_nodes = two_nodes ? 2 : 1,
       .strategy = lockstep::StrategyOptions{.name = arguments[2], .timeout = timeout},
       .max_steps = 4,
       .logger = false,
       .enable_checkpointing = false});
  const lockstep::DataLoader data(lockstep::Batch{{"inputs", torch::ones({8, 2})}},
                                  {.batch_size = 1});
  trainer.fit(model, data);
  if (two_nodes) std::cout << fmt::format("predicted {}\n", trainer.predict(model, data).size());
  if (mishap == "outlive" && trainer.is_global_zero()) std::this_thread::sleep_for(timeout + 500ms);
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
