// A training loop written against c10d alone, under test. The only line that it owes to Lockstep is
// note_step, which does nothing outside the harness.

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

test::Report on_four_gpus(Mistake mistake) {
  return test::run_ranks({.world_size = 4, .backend = "nccl"},
                         [&](const lockstep::Communicator& ranks) {
                           train_by_hand(*ranks.process_group(), ranks.device(), mistake);
                         });
}

TEST(C10dLoop, KeepsItsReplicasEqual) {
  EXPECT_THAT(on_four_gpus(Mistake::kNone), test::Completed());
}

TEST(C10dLoop, AGradientThatIsNotAveragedIsNamed) {
  EXPECT_THAT(on_four_gpus(Mistake::kForgetsTheBias),
              test::EndedIn(test::Outcome::kDiverged, HasSubstr("bias differs")));
}

TEST(C10dLoop, ACollectiveOnOneRankIsADeadlockAtOnce) {
  EXPECT_THAT(on_four_gpus(Mistake::kLogsOnRankZeroOnly),
              test::EndedIn(test::Outcome::kDeadlock, HasSubstr("ranks 1-3  finished")));
}

}  // namespace
