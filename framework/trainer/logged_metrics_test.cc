// Metric objects that a module logs: computed over all ranks, reset per epoch, and resumed.

#include <functional>

#include <gmock/gmock.h>

#include "lockstep/framework/lockstep.h"
#include "lockstep/testing/matchers.h"
#include "lockstep/testing/run.h"
#include "lockstep/testing/scratch_folder.h"

namespace lockstep {
namespace {

using ::testing::DoubleEq;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::Pair;

// Its steps show their batch's "x" and "y" to functions that a test chooses.
class Scored : public Module {
 public:
  using Step = std::function<void(const at::Tensor& x, const at::Tensor& y)>;

  template <typename M>
  M& add(const std::string& name, const M& metric) {
    return *register_module(name, std::make_shared<M>(metric));
  }

  at::Tensor training_step(const Batch& batch, int64_t /*index*/) override {
    if (training) training(batch["x"], batch["y"]);
    return (weight_ * batch["x"]).mean();
  }
  void validation_step(const Batch& batch, int64_t /*index*/) override {
    validation(batch["x"], batch["y"]);
  }
  void on_train_epoch_end() override { train_epoch_end(); }
  void on_validation_epoch_end() override { validation_epoch_end(); }
  Optimizers configure_optimizers() override { return torch::optim::SGD(parameters(), 0.1); }

  /// A step that updates `metric` and logs it.
  Step logging(const std::string& name, Accumulator& metric, int inputs = 1,
               LogOptions options = {}) {
    return [=, this, &metric](const at::Tensor& x, const at::Tensor& y) {
      inputs == 1 ? metric.update(x) : metric.update(x, y);
      log(name, metric, options);
    };
  }

  Step training;
  Step validation;
  std::function<void()> train_epoch_end = [] {};
  std::function<void()> validation_epoch_end = [] {};

 private:
  at::Tensor weight_ = register_parameter("weight", torch::ones({1}));
};

// x is 1, 2, ... `samples`, and y is 1 where x is a multiple of 3.
DataLoader counting(int samples, int batch_size = 1) {
  const at::Tensor x = torch::arange(1, samples + 1, at::kFloat);
  return DataLoader(Batch{{"x", x}, {"y", x % 3 == 0}}, {.batch_size = batch_size});
}

TrainerOptions on_gpus(int devices, TrainerOptions options = {}) {
  options.accelerator = "gpu";
  options.devices = devices;
  options.strategy = "ddp";
  if (!options.max_epochs) options.max_epochs = 1;
  options.logger = false;
  options.enable_checkpointing = options.enable_progress_bar = options.enable_model_summary = false;
  return options;
}

test::Report run(const std::function<void()>& program, const std::filesystem::path& folder = {}) {
  return test::run({.gpus_per_node = 8, .working_directory = folder}, program);
}

TEST(LoggedMetric, CountsEachSampleOnceOnAnyNumberOfRanks) {
  // With 8 ranks, three have no batch and so never log.
  for (const int devices : {1, 2, 3, 8}) {
    const test::Report report = run([&] {
      Scored model;
      model.validation =
          model.logging("val_accuracy", model.add("accuracy", metrics::Accuracy()), 2);
      const DataLoader only_the_first_right(
          Batch{{"x", torch::tensor({1, 0, 0, 0, 0})}, {"y", torch::ones({5})}}, {.batch_size = 2});
      EXPECT_THAT(Trainer(on_gpus(devices)).validate(model, only_the_first_right),
                  ElementsAre(Pair("val_accuracy", DoubleEq(0.2))));
    });
    EXPECT_THAT(report, test::Completed());
  }
}

TEST(LoggedMetric, StartsAfreshEachEpochAndAfterTheSanityCheck) {
  const test::Report report = run([] {
    Scored model;
    auto& validated = model.add("validated", metrics::Sum());
    model.training = model.logging("train", model.add("trained", metrics::Sum()));
    model.validation = model.logging("val", validated);
    std::vector<double> seen;
    model.validation_epoch_end = [&] { seen.push_back(validated.compute().item<double>()); };
    model.train_epoch_end = [&] { seen.push_back(model.job().callback_metrics().at("train")); };
    Trainer trainer(on_gpus(2, {.max_epochs = 2}));
    trainer.fit(model, counting(8), counting(5));
    // The sanity check sees two batches on each rank.
    EXPECT_THAT(seen, ElementsAre(10, 15, 36, 15, 36));
    EXPECT_EQ(trainer.callback_metrics().at("val"), 15);
    EXPECT_EQ(validated.device(), at::kCPU);
    EXPECT_EQ(validated.communicator().world_size(), 1);
    EXPECT_EQ(validated.compute().item<double>(), 0);
  });
  EXPECT_THAT(report, test::Completed());
  EXPECT_EQ(report.rank(1).gpu_bytes_at_exit, 0);
}

TEST(LoggedMetric, CanBeACollectionLoggedAtTheEndOfTheEpoch) {
  const test::Report report = run([] {
    Scored model;
    auto& all =
        model.add("all", MetricCollection{{"min", metrics::Min()}, {"max", metrics::Max()}});
    model.validation = [&](const at::Tensor& x, const at::Tensor&) { all.update(x); };
    model.validation_epoch_end = [&] { model.log("val_", all); };
    Trainer trainer(on_gpus(3));
    EXPECT_THAT(trainer.validate(model, counting(7)),
                ElementsAre(Pair("val_max", 7), Pair("val_min", 1)));
    EXPECT_EQ(trainer.validate(model, counting(2)).at("val_max"), 2);
  });
  EXPECT_THAT(report, test::Completed());
}

TEST(LoggedMetric, CoversOneRankIfNotSynced) {
  const test::Report report = run([] {
    Scored model;
    model.validation =
        model.logging("own", model.add("sum", metrics::Sum()), 1, {.sync_dist = false});
    Trainer trainer(on_gpus(2));
    const double own = trainer.validate(model, counting(4)).at("own");
    EXPECT_EQ(own, trainer.global_rank() == 0 ? 1 + 3 : 2 + 4);
  });
  EXPECT_THAT(report, test::Completed());
}

// Rank 0 updates only one metric and rank 1 only the other, from the sanity check on.
TEST(LoggedMetric, ThatOnlyOneRankUpdatesHasThatRanksValueEverywhere) {
  const test::Report report = run([] {
    Scored model;
    const std::array steps{model.logging("a", model.add("a", metrics::Auroc()), 2),
                           model.logging("b", model.add("b", metrics::Auroc()), 2)};
    model.validation = [&](const at::Tensor& x, const at::Tensor& y) {
      steps.at(model.job().global_rank())(x, y);
    };
    Trainer trainer(on_gpus(2));
    trainer.fit(model, counting(2), counting(6));
    EXPECT_EQ(trainer.callback_metrics().at("a"), 0.5);  // 3 is above 1 and below 5.
    EXPECT_EQ(trainer.callback_metrics().at("b"), 1);    // 6 is above 2 and 4.
  });
  EXPECT_THAT(report, test::Completed());
}

void expect_whole_epoch_after_resuming(int devices_before, int devices_after, bool save_in_hook) {
  const test::ScratchFolder folder;
  const auto fit = [&](int devices, bool resuming) {
    return run(
        [&] {
          Scored model;
          auto& unlogged = model.add("unlogged", metrics::Sum());
          const std::array steps{model.logging("sum", model.add("sum", metrics::Sum())),
                                 model.logging("auroc", model.add("auroc", metrics::Auroc()), 2)};
          model.training = [&](const at::Tensor& x, const at::Tensor& y) {
            if (save_in_hook && !resuming && model.job().global_step() == 12 / devices) {
              model.job().save_checkpoint("half.ckpt");
            }
            for (const Scored::Step& step : steps) step(x, y);
            unlogged.update(x);
          };
          if (resuming) {
            model.train_epoch_end = [&] { EXPECT_EQ(unlogged.compute().item<double>(), 300); };
            Trainer(on_gpus(devices))
                .fit(model, {.train_dataloader = counting(24), .ckpt_path = "half.ckpt"});
            return;
          }
          Trainer trainer(on_gpus(devices, {.max_steps = save_in_hook ? -1 : 12 / devices}));
          trainer.fit(model, counting(24));
          if (!save_in_hook) trainer.save_checkpoint("half.ckpt");
        },
        folder.path());
  };
  ASSERT_THAT(fit(devices_before, /*resuming=*/false), test::Completed());
  const test::Report resumed = fit(devices_after, /*resuming=*/true);
  ASSERT_THAT(resumed, test::Completed());
  // The positive 3k is above 2k of the 16 negatives, for k from 1 to 8.
  EXPECT_THAT(resumed.metrics, ElementsAre(Pair("auroc", 72.0 / (8 * 16)), Pair("sum", 300)));
}

TEST(LoggedMetric, ResumesHalfwayThroughAnEpochOnAnyNumberOfRanks) {
  for (const auto [before, after] : {std::pair(2, 2), {3, 1}, {3, 2}, {2, 4}}) {
    for (const bool save_in_hook : {false, true}) {
      SCOPED_TRACE(fmt::format("from {} to {}, saved in a hook: {}", before, after, save_in_hook));
      expect_whole_epoch_after_resuming(before, after, save_in_hook);
    }
  }
}

TEST(LoggedMetric, AnEpochCutShortGoesOnInItsOwnTrainerAndNotInAnother) {
  const test::Report report = run([] {
    Scored model;
    const Scored::Step step = model.logging("sum", model.add("sum", metrics::Sum()));
    bool stopped = false;
    model.training = [&](const at::Tensor& x, const at::Tensor& y) {
      step(x, y);
      if (x.item<int>() == 2 && !std::exchange(stopped, true)) model.job().request_stop();
    };
    Trainer first(on_gpus(1));
    first.fit(model, counting(4));
    EXPECT_EQ(first.callback_metrics().at("sum"), 1 + 2);
    Trainer second(on_gpus(1));
    second.fit(model, counting(3));
    EXPECT_EQ(second.callback_metrics().at("sum"), 1 + 2 + 3);
    first.fit(model, counting(4));
    EXPECT_EQ(first.callback_metrics().at("sum"), 1 + 2 + 3 + 4);
  });
  EXPECT_THAT(report, test::Completed());
}

TEST(LoggedMetric, AValidationSavedHalfwayStartsOver) {
  const test::ScratchFolder folder;
  for (const std::string resume_from : {"", "half.ckpt"}) {
    const test::Report report = run(
        [&] {
          Scored model;
          const Scored::Step step = model.logging("val", model.add("sum", metrics::Sum()));
          model.validation = [&](const at::Tensor& x, const at::Tensor& y) {
            step(x, y);
            if (resume_from.empty() && x.item<int>() == 2) model.job().save_checkpoint("half.ckpt");
          };
          Trainer(on_gpus(1, {.num_sanity_val_steps = 0}))
              .fit(model, {counting(2), counting(4), resume_from});
        },
        folder.path());
    EXPECT_THAT(report.metrics, ElementsAre(Pair("val", 10))) << report;
  }
}

void expect_refused(const std::function<void(Scored&)>& arrange, const std::string& cause) {
  const test::Report report = run([&] {
    Scored model;
    model.validation = [](const at::Tensor&, const at::Tensor&) {};
    arrange(model);
    Trainer(on_gpus(2)).fit(model, counting(4), {counting(4), counting(4)});
  });
  EXPECT_THAT(report, test::EndedIn(test::Outcome::kMisconfigured, HasSubstr(cause)));
}

TEST(LoggedMetric, MisuseIsRefusedWithItsCause) {
  expect_refused(
      [](Scored& model) {
        model.training = [&](const at::Tensor&, const at::Tensor&) {
          model.log("stray", metrics::Sum());
        };
      },
      "\"stray\" is not part of the module");
  expect_refused(
      [](Scored& model) {
        model.training =
            model.logging("sum", model.add("sum", metrics::Sum()), 1, {.on_step = true});
      },
      "logged per epoch");
  expect_refused(
      [](Scored& model) {
        model.validation = model.logging("val", model.add("sum", metrics::Sum()));
      },
      "as \"val/dataloader_idx_0\" and as \"val/dataloader_idx_1\", which would mix");
  expect_refused(
      [](Scored& model) {
        auto& shared = model.add("sum", metrics::Sum());
        model.training = model.logging("train", shared);
        model.validation_epoch_end = [&] { model.log("val", shared); };
      },
      "as \"train\" and as \"val\", which would mix");
  expect_refused(
      [](Scored& model) {
        model.training = [&, sum = &model.add("sum", metrics::Sum())](const at::Tensor&,
                                                                      const at::Tensor&) {
          model.log("both", *sum);
          model.log("both", 1.0, {.on_epoch = true});
        };
      },
      "\"both\" is logged both as a metric and as a number");
  expect_refused(
      [](Scored& model) {
        model.training = model.logging("all", model.add("all", metrics::Cat()));
      },
      "\"all\" must be logged as one number, but has shape [4]");
}

}  // namespace
}  // namespace lockstep
