// The manual's code, at work. docs_test.cc requires that each block of it stands in this folder.

#include "lockstep/framework/metrics/metrics.h"
#include "lockstep/mocks/gpu/virtual_gpus.h"
#include "lockstep/scenarios/explore.h"
#include "lockstep/scenarios/registry.h"
#include "lockstep/testing/testing.h"

namespace {

using namespace lockstep;
using namespace lockstep::test;

class Classifier : public ToyModel {};

void train() {
  Classifier model;
  Trainer({.strategy = "ddp", .max_steps = 4}).fit(model);
}

TEST(Classifier, TrainsOnGpusWithGaps) {
  const Report report = run({.gpus_per_node = 4}, [] {
    Classifier model;
    lockstep::Trainer({.devices = {1, 3}, .strategy = "ddp", .max_steps = 4}).fit(model);
  });
  EXPECT_THAT(report, Completed());
  EXPECT_THAT(report.rank(1), UsedOnlyGpu(3));
}

LOCKSTEP_GPU_TEST(Classifier, Learns, /*gpus=*/2) {
  EXPECT_THAT(run({.gpus_per_node = 2}, train), Completed());
}

TEST(Manual, ASumThatIsHalvedTooEarlyIsNamed) {
  const Report report = run_ranks({.backend = "nccl"}, [](const Communicator& ranks) {
    std::vector tensors{torch::ones({4}, ranks.device())};
    const auto sum = ranks.process_group()->allreduce(tensors);
    tensors[0] /= 2;
    sum->wait();
  });
  EXPECT_THAT(report, HasFinding("unordered_access"));
}

TEST(Manual, APoolSumsItsArguments) {
  static Pool pool({.world_size = 2});
  const PoolResult result = pool.map(
      [](const Communicator& ranks, const c10::IValue& own) {
        ranks.all_reduce(own.toTensor());
        return own;
      },
      {torch::tensor(1), torch::tensor(2)});
  EXPECT_EQ(result.values[0].toTensor().item<int>(), 3);
}

TEST(Manual, AKilledJobRestarts) {
  const test::Events events({{.step = 5, .ranks = {1}, .action = test::actions::kill()}});
  const auto run = test::run({.gpus_per_node = 2, .restarts = 1}, [&] {
    Classifier model;
    Trainer({.strategy = "ddp", .max_steps = 8, .callbacks = {events.callback()}})
        .fit(model, {.ckpt_path = "last"});
  });
  EXPECT_THAT(run, Completed());
  EXPECT_EQ(run.attempts.size(), 2);
}

struct WithNorm : ToyModel {
  void on_before_optimizer_step(torch::optim::Optimizer&) override {
    log("gradient_norm", job().gradient_norm());
  }
};

TEST(Manual, TheGradientNormIsTheSameUnderZero) {
  const auto norm_under = [](const char* strategy) {
    return run({.gpus_per_node = 2},
               [&] {
                 seed_everything(0);
                 WithNorm model;
                 Trainer({.strategy = strategy, .max_steps = 1}).fit(model);
               })
        .metrics.at("gradient_norm");
  };
  EXPECT_NEAR(norm_under("zero"), norm_under("ddp"), 1e-5);
}

const test::RegisterModel kClassifier("classifier", [] { return std::make_shared<Classifier>(); });

TEST(Classifier, SurvivesFaults) {
  const auto search = test::explore(test::parse_scenario(R"(
    cluster: {gpus_per_node: 4}
    trainer: {strategy: ddp, max_steps: 8}
    model: {registered: classifier}
  )"));
  EXPECT_TRUE(search.passed()) << search;
}

TEST(Manual, TheTwoAssertionsHold) {
  EXPECT_TRUE(test::trains_like_one_process<Classifier>({.ranks = 4}));
  EXPECT_TRUE(test::resumes_exactly<Classifier>());
}

TEST(Manual, VirtualGpusWorkAlone) {
  auto node = std::make_shared<GpuNode>(GpuNodeOptions{.gpus = 4, .memory_bytes = 1 << 30});
  auto process = std::make_shared<GpuProcess>(
      node, GpuProcessOptions{.visible_devices = [] { return "1,3"; }});
  const ScopedGpuProcess scope(process);

  const auto x = torch::ones({10}, "cuda:1");
  EXPECT_THAT(process->touched(), ::testing::ElementsAre(3));
  EXPECT_EQ(process->allocated_bytes(), 40);
}

TEST(Manual, AMetricWorksOnAProcessGroup) {
  const Report report = run_ranks({.world_size = 2}, [](const Communicator& ranks) {
    const auto& process_group = ranks.process_group();
    const torch::Device device = ranks.device();
    // Rank 0 is always right, and rank 1 never.
    const std::vector batches{
        std::pair(torch::eye(10, device), torch::arange(10, device).roll(ranks.rank()))};

    lockstep::metrics::Accuracy accuracy({.num_classes = 10});
    accuracy.to(device);
    accuracy.set_communicator(lockstep::Communicator(process_group, device));
    for (const auto& [logits, classes] : batches) accuracy.update(logits, classes);
    const torch::Tensor value = accuracy.compute();
    EXPECT_EQ(value.item<double>(), 0.5);
  });
  EXPECT_THAT(report, Completed());
}

struct Validated : lockstep::Module {
  torch::nn::Identity layer_;

  void validation_step(const lockstep::Batch& batch, int64_t) override {
    accuracy_->update(layer_(batch["x"]), batch["y"]);
    log("val_accuracy", *accuracy_, {.prog_bar = true});
  }
  std::shared_ptr<lockstep::metrics::Accuracy> accuracy_ =
      register_module("accuracy", lockstep::metrics::Accuracy({.num_classes = 10}).clone());
};

TEST(Manual, AMetricObjectIsLogged) {
  const Report report = run({}, [] {
    Validated model;
    const DataLoader loader(Batch{{"x", torch::eye(10)}, {"y", torch::arange(10).clamp_max(4)}});
    EXPECT_EQ(Trainer().validate(model, loader).at("val_accuracy"), 0.5);
  });
  EXPECT_THAT(report, Completed());
}

class MeanError : public lockstep::MetricOf<MeanError> {
 public:
  MeanError() {
    add_state("total", torch::zeros({}, torch::kDouble), lockstep::Reduce::kSum);
    add_state("count", torch::zeros({}, torch::kLong), lockstep::Reduce::kSum);
  }

 private:
  void accumulate(const lockstep::MetricInputs& inputs) override {
    const auto [preds, target] = inputs.take<2>();
    mutable_state("total") += (preds - target).sum();
    mutable_state("count") += target.numel();
  }
  torch::Tensor evaluate() const override { return state("total") / state("count"); }
};

TEST(Manual, MetricsComposeAndCanBeChecked) {
  const torch::Tensor preds = torch::tensor({0.25, 0.75, 0.625, 0.875});
  const torch::Tensor target = torch::tensor({0, 1, 0, 1});

  auto error_rate = 1 - metrics::Accuracy({.num_classes = 10});
  MetricCollection scores{{"accuracy", metrics::Accuracy()}, {"auroc", metrics::Auroc()}};
  scores.update(preds, target);
  const torch::Tensor auroc = scores.compute().at("auroc");
  EXPECT_EQ(auroc.item<double>(), 1);
  EXPECT_EQ(error_rate.forward(torch::eye(10), torch::arange(10)).item<double>(), 0);

  const auto check = lockstep::test::check_metric(
      MeanError(), {preds, target}, [](auto data) { return (data[0] - data[1]).mean(); });
  EXPECT_TRUE(check.passed) << check.message;
}

}  // namespace
