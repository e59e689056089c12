// A program for the real host's tests: two real processes train, and rank 1 or 0 has the mishap
// that the first argument names. The second is the strategy, and the third the accelerator, by
// default cpu.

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
  explicit Model(std::string mishap) : mishap_(std::move(mishap)) {
    for (const torch::Tensor& parameter : parameters()) parameter.detach().fill_(0.5);
  }

  torch::Tensor training_step(const lockstep::Batch& batch, int64_t index) override {
    const int rank = job().global_rank();
    if (index == 0) {
      std::cout << fmt::format("{0} has {1} threads\n{0} trains with {2}\n", rank,
                               at::get_num_threads(),
                               job().communicator().process_group()->getBackendName())
                << std::flush;
    }
    if (index == 2 && mishap_ == "strand") strand(rank);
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
  // Rank 1 fails with its GPU waiting for a collective that rank 0 never joins.
  void strand(int rank) {
    if (rank == 0) ::pause();
    std::vector<torch::Tensor> tensors{torch::ones({1}, job().device())};
    const auto work = job().communicator().process_group()->allreduce(tensors);
    if (job().device().is_cuda()) work->wait();
    throw std::runtime_error("Out of luck.");
  }

  std::string mishap_;
  torch::nn::Linear layer_ = register_module("layer", torch::nn::Linear(1, 1));
};

// After more collectives than the Flight Recorder keeps, rank 1 leaves before the last.
void leave_early(const lockstep::Communicator& all) {
  const lockstep::Communicator reversed(
      lockstep::current_host().new_group(all.process_group(), {.ranks = {1, 0}}), torch::kCPU);
  for (int i = all.rank(); i < 2100; ++i) reversed.all_reduce(torch::ones({1}));
}

}  // namespace

int main(int count, char** arguments) try {
  const std::string mishap = arguments[1];
  std::cout << "began with " << at::get_num_threads() << " threads"
            << std::endl;  // NOLINT(performance-avoid-endl)
  Model model(mishap);
  const bool two_nodes = mishap == "linger";
  LingeringHost lingering;
  const lockstep::ScopedHost scope(two_nodes ? lingering : lingering.target());
  const std::string accelerator = count > 3 ? arguments[3] : "cpu";
  // It is also the time that the ranks have to start and connect.
  const auto brief = accelerator == "cpu" ? 6s : 25s;
  const auto timeout = mishap == "stall" || mishap == "outlive" ? brief : 60s;
  lockstep::Trainer trainer(
      {.accelerator = accelerator,
       .devices = 2,
       .num_nodes = two_nodes ? 2 : 1,
       .strategy = lockstep::StrategyOptions{.name = arguments[2], .timeout = timeout},
       .max_steps = 4,
       .logger = false,
       .enable_checkpointing = false});
  const lockstep::DataLoader data(lockstep::Batch{{"inputs", torch::arange(8.0).view({8, 1}) / 8}},
                                  {.batch_size = 1});
  trainer.fit(model, data);
  if (trainer.is_global_zero()) {
    std::cout << fmt::format("weight {} bias {}\n", model.parameters()[0].item<double>(),
                             model.parameters()[1].item<double>());
  }
  if (mishap == "leave") leave_early(trainer.strategy().communicator());
  if (two_nodes) std::cout << fmt::format("predicted {}\n", trainer.predict(model, data).size());
  if (mishap == "outlive" && trainer.is_global_zero()) std::this_thread::sleep_for(timeout + 500ms);
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
