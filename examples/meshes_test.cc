// The code of docs/meshes.md.

#include "lockstep/testing/testing.h"

namespace {

namespace test = lockstep::test;

struct BlockImpl : torch::nn::Module {
  torch::Tensor forward(const torch::Tensor& x) { return x + down(torch::relu(up(x))); }

  lockstep::SplitLinear up = register_module("up", lockstep::SplitLinear(32, 64));
  lockstep::SplitLinear down =
      register_module("down", lockstep::SplitLinear(64, 32, lockstep::SplitOptions{.rows = true}));
};
using Block = lockstep::Unit<BlockImpl>;  // In place of TORCH_MODULE(Block).

struct Tower : lockstep::Module {
  Tower() {
    for (int i = 0; i < 4; ++i) blocks->push_back(Block());
  }
  torch::Tensor training_step(const lockstep::Batch& batch, int64_t /*index*/) override {
    torch::Tensor x = batch["inputs"];
    for (const auto& block : *blocks) x = block->as<Block>()->forward(x);
    return x.square().mean();
  }
  lockstep::Optimizers configure_optimizers() override { return torch::optim::AdamW(parameters()); }

  torch::nn::ModuleList blocks = register_module("blocks", torch::nn::ModuleList());
};

TEST(Manual, TrainsOnAMesh) {
  const auto run = test::run({.gpus_per_node = 8}, [] {
    const lockstep::DataLoader loader(test::random_data({}), {.batch_size = 4});
    const auto model = lockstep::without_storage([] { return std::make_shared<Tower>(); });
    lockstep::recompute(*model->blocks, lockstep::Recompute::kSelective);
    const lockstep::StrategyOptions mesh{
        .name = "mesh", .microbatches = 4, .shard = 2, .tensor = 2, .pipeline = 2};
    lockstep::Trainer trainer({.strategy = mesh, .max_steps = 3});
    trainer.fit(*model, loader);
  });
  EXPECT_THAT(run, test::Completed());
  EXPECT_THAT(run.findings, testing::IsEmpty());
  EXPECT_EQ(run.rank(7).steps, 3);
}

TEST(Manual, TrainsInALoopOfItsOwn) {
  const auto run = test::run({.gpus_per_node = 2}, [] {
    const torch::Tensor inputs = test::random_data({.samples = 24})["inputs"];
    lockstep::Fabric fabric({.strategy = "mesh", .precision = "bf16-mixed"});
    const auto net = std::make_shared<lockstep::Sequential>();
    for (int i = 0; i < 2; ++i) net->push_back(Block());
    fabric.setup(net);
    const auto adam = std::make_shared<torch::optim::AdamW>(net->parameters());
    fabric.setup(adam);

    const lockstep::Communicator& ranks = fabric.data_communicator();
    for (const torch::Tensor& rows : inputs.split(8)) {
      const lockstep::Batch own{{"inputs", rows.chunk(ranks.world_size())[ranks.rank()]}};
      fabric.forward_backward(own, [&](const lockstep::Batch& batch) {
        return net->forward(batch["inputs"]).square().mean();
      });
      fabric.clip_gradients(*adam, 1.0);
      fabric.step(*adam);
    }
    fabric.save("last.ckpt");
    EXPECT_TRUE(lockstep::current_host().files().exists("last.ckpt"));
  });
  EXPECT_THAT(run, test::Completed());
  EXPECT_THAT(run.findings, testing::IsEmpty());
  EXPECT_EQ(run.rank(1).steps, 3);
}

}  // namespace
