// The code of docs/estimate.md.

#include "lockstep/scenarios/estimate.h"

#include "lockstep/scenarios/registry.h"
#include "lockstep/testing/testing.h"

namespace {

using namespace lockstep::test;
using ::testing::AllOf;
using ::testing::ElementsAre;
using ::testing::HasSubstr;

/// Two billion parameters, which no test could hold.
struct Wide : lockstep::Module {
  torch::Tensor training_step(const lockstep::Batch& batch, int64_t /*index*/) override {
    return loss_of(net->forward(batch["inputs"]));
  }
  lockstep::Optimizers configure_optimizers() override { return torch::optim::AdamW(parameters()); }

  std::function<torch::Tensor(const torch::Tensor&)> loss_of = [](auto& y) { return y.mean(); };
  std::shared_ptr<lockstep::Sequential> net = register_module(
      "net", std::make_shared<lockstep::Sequential>(torch::nn::Linear(32, 1 << 15),
                                                    torch::nn::Linear(1 << 15, 1 << 15),
                                                    torch::nn::Linear(1 << 15, 1 << 15)));
};

const RegisterModel kWide("wide", [] { return std::make_shared<Wide>(); });

TEST(Wide, FitsOnOneNode) {
  const Estimate plan = estimate(parse_scenario(R"(
      cluster: {gpus_per_node: 8, gpu: a100-sxm-40gb}
      trainer: {strategy: mesh, precision: bf16-mixed}
      model: {registered: wide}
      data: {batch_size: 64})"));
  EXPECT_TRUE(plan.fits) << plan;
}

Estimate with_loss(const std::function<torch::Tensor(const torch::Tensor&)>& loss) {
  const RegisterModel changed("changed", [=] {
    auto model = std::make_shared<Wide>();
    model->loss_of = loss;
    return model;
  });
  return estimate(parse_scenario(
      "{cluster: {gpus_per_node: 1, gpu_memory: 24GiB}, model: {registered: changed}}"));
}

TEST(Wide, CodeThatNeedsAValueIsNamedWithItsLine) {
  const auto here = [](int line) { return "estimate_test.cc:" + std::to_string(line); };
  const Estimate read = with_loss([](const torch::Tensor& y) {
    const auto largest = y.max().item<float>();
    return y.mean() * largest;
  });
  EXPECT_THAT(read.warnings, ElementsAre(HasSubstr(here(__LINE__ - 3))));
  EXPECT_FALSE(read.fits);

  const auto select = [](const torch::Tensor& y) { return y.masked_select(y > 0).mean(); };
  EXPECT_THAT([&] { with_loss(select); },
              ::testing::ThrowsMessage<lockstep::Error>(
                  AllOf(HasSubstr("aten::masked_select"), HasSubstr(here(__LINE__ - 3)))));
}

}  // namespace
