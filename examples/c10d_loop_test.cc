// A training loop written against c10d alone, under test, as docs/own-loop.md shows it. It owes
// Lockstep its process group, and note_step, which does nothing outside the harness.

#include "lockstep/testing/testing.h"

namespace {

namespace test = lockstep::test;
using ::testing::HasSubstr;

enum class Mistake { kNone, kForgetsTheBias, kLogsOnRankZeroOnly };

void train_by_hand(c10d::ProcessGroup& group, torch::Device device, Mistake mistake) {
  torch::manual_seed(0);
  torch::nn::Linear model(4, 1);
  model->to(device);
  torch::optim::SGD optimizer(model->parameters(), 0.1);
  torch::manual_seed(1 + group.getRank());
  const auto average = [&](const torch::Tensor& tensor) {
    std::vector tensors{tensor.detach()};
    group.allreduce(tensors)->wait();
    tensors[0] /= group.getSize();
  };

  for (int step = 0; step < 5; ++step) {
    const torch::Tensor x = torch::randn({8, 4}, device);
    const torch::Tensor loss = torch::mse_loss(model(x), x.sum(1, /*keepdim=*/true));
    optimizer.zero_grad();
    loss.backward();
    average(model->weight.grad());
    if (mistake != Mistake::kForgetsTheBias) average(model->bias.grad());
    optimizer.step();
    lockstep::note_step(*model, {.loss = loss});
  }
  if (mistake == Mistake::kLogsOnRankZeroOnly && group.getRank() == 0)
    average(torch::ones({1}, device));
}

void program(Mistake mistake = Mistake::kNone) {
  lockstep::Host& host = lockstep::current_host();
  const auto number = [&](const char* name) { return std::stoi(host.env(name).value()); };
  const torch::Device device(torch::kCUDA, number("LOCAL_RANK"));
  const c10::intrusive_ptr<c10d::ProcessGroup> group =
      host.init_process_group({.backend = "nccl",
                               .rank = number("RANK"),
                               .world_size = number("WORLD_SIZE"),
                               .main_address = host.env("MASTER_ADDR").value(),
                               .main_port = number("MASTER_PORT")});
  train_by_hand(*group, device, mistake);
}

TEST(C10dLoop, KeepsItsReplicasEqual) {
  const test::TorchrunLauncher torchrun{.options = "--nproc-per-node 4"};
  const auto report = test::run({.gpus_per_node = 4, .launcher = torchrun}, [] { program(); });
  EXPECT_THAT(report, test::Completed());
}

test::Report on_four_gpus(Mistake mistake) {
  const test::TorchrunLauncher torchrun{.options = "--nproc-per-node 4"};
  return test::run({.gpus_per_node = 4, .launcher = torchrun}, [&] { program(mistake); });
}

TEST(C10dLoop, AGradientThatIsNotAveragedIsNamed) {
  EXPECT_THAT(on_four_gpus(Mistake::kForgetsTheBias),
              test::EndedIn(test::Outcome::kDiverged, HasSubstr("bias differs")));
}

TEST(C10dLoop, ACollectiveOnOneRankIsADeadlockAtOnce) {
  EXPECT_THAT(on_four_gpus(Mistake::kLogsOnRankZeroOnly),
              test::EndedIn(test::Outcome::kDeadlock, HasSubstr("ranks 1-3  finished")));
}

TEST(C10dLoop, DdpAveragesTheGradientsForIt) {
  const auto report =
      test::run_ranks({.world_size = 2, .backend = "nccl"}, [](const lockstep::Communicator& all) {
        const auto& group = all.process_group();
        const torch::Device device = all.device();
        torch::nn::Linear model(1, 1);
        model->to(device);
        const torch::Tensor x = torch::full({1}, 1.0 + all.rank(), device);

        lockstep::DistributedDataParallel ddp(*model, lockstep::Communicator(group, device));
        const torch::Tensor loss = model(x).sum();
        ddp.backward(loss);
        EXPECT_EQ(model->weight.grad().item<float>(), 1.5);
      });
  EXPECT_THAT(report, test::Completed());
}

}  // namespace
