// The built-in metrics against their definitions, at their edges, and with bad input.

#include <cmath>

#include <gmock/gmock.h>
#include <torch/torch.h>

#include "lockstep/framework/metrics/metrics.h"
#include "lockstep/mocks/gpu/virtual_gpus.h"
#include "lockstep/testing/internal/support.h"
#include "lockstep/testing/matchers.h"
#include "lockstep/testing/metric_checker.h"
#include "lockstep/testing/ranks.h"

namespace lockstep::metrics {
namespace {

using ::testing::IsNan;
using Columns = std::vector<at::Tensor>;

template <typename M>
double value_of(M metric, const at::Tensor& preds, const at::Tensor& target) {
  metric.update(preds, target);
  return metric.compute().template item<double>();
}

void expect_on_any_split(const Metric& metric, const Columns& data,
                         const test::ReferenceMetric& reference, double rtol = 1e-12) {
  const test::MetricCheck check = test::check_metric(
      metric, data, reference, {.splits_per_world_size = 3, .rtol = rtol, .atol = 0});
  EXPECT_TRUE(check.passed) << check.message;
}

at::Tensor correlation(const at::Tensor& one, const at::Tensor& other) {
  return at::corrcoef(at::stack({one, other}))[0][1];
}

TEST(AnySplit, AurocIsTheShareOfPairsInTheRightOrder) {
  torch::manual_seed(1);
  const Columns data = {torch::randint(8, {60}, at::kDouble), torch::randint(2, {60})};
  expect_on_any_split(Auroc(), data, [](const Columns& d) {
    const at::Tensor gaps = d[0].index({d[1] == 1}).unsqueeze(1) - d[0].index({d[1] == 0});
    return (gaps.sign().mean() + 1) / 2;
  });
}

TEST(AnySplit, AveragePrecisionIsTheMeanPrecisionAtEachPositive) {
  torch::manual_seed(2);
  const Columns data = {torch::randint(8, {60}, at::kDouble), torch::randint(2, {60}, at::kDouble)};
  expect_on_any_split(AveragePrecision(), data, [](const Columns& d) {
    const at::Tensor chosen = d[0] >= d[0].index({d[1] == 1}).unsqueeze(1);
    return ((chosen * d[1]).sum(1) / chosen.sum(1)).mean();
  });
}

TEST(AnySplit, SpearmanGivesTiesTheirMeanRank) {
  torch::manual_seed(3);
  const Columns data = {torch::randint(6, {40}, at::kDouble), torch::randint(6, {40}, at::kDouble)};
  expect_on_any_split(SpearmanCorrCoef(), data, [](const Columns& d) {
    const auto ranks = [](const at::Tensor& x) { return (x.unsqueeze(1) - x).sign().sum(1); };
    return correlation(ranks(d[0]), ranks(d[1]));
  });
}

// Around 1e9, sums of squares would have no digit left of a spread of 1.
TEST(AnySplit, MomentsSurviveAHugeMean) {
  torch::manual_seed(4);
  constexpr double kMean = 1e9;
  const at::Tensor target = torch::randn({50}, at::kDouble) + kMean;
  const Columns data = {target + torch::randn({50}, at::kDouble) / 2, target};
  expect_on_any_split(
      PearsonCorrCoef(), data,
      [](const Columns& d) { return correlation(d[0] - kMean, d[1] - kMean); }, 1e-6);
  expect_on_any_split(
      R2Score(), data,
      [](const Columns& d) {
        return 1 - (d[0] - d[1]).square().mean() / (d[1] - kMean).var(false);
      },
      1e-6);
}

TEST(AnySplit, AConstantTargetHasNoSpread) {
  const at::Tensor constant = torch::full({30}, 0.1, at::kDouble);
  expect_on_any_split(R2Score(), {constant + 1, constant},
                      [](const Columns&) { return torch::tensor(0.0); });
  EXPECT_EQ(value_of(R2Score(), constant, constant), 1);
  EXPECT_THAT(value_of(PearsonCorrCoef(), torch::arange(30), constant), IsNan());
}

// Only one score lies outside [0, 1], so most batches look like probabilities.
TEST(AnySplit, LogitsAreRecognizedOverAllTheData) {
  torch::manual_seed(5);
  const at::Tensor logits = torch::rand({40, 3}, at::kDouble);
  logits[17][0] = -3;
  expect_on_any_split(Accuracy({.num_labels = 3}), {logits, torch::randint(2, {40, 3})},
                      [](const Columns& d) { return ((d[0] > 0) == d[1]).mean(at::kDouble); });
  expect_on_any_split(
      Auroc({.num_classes = 3}), {logits, torch::arange(40) % 3}, [](const Columns& d) {
        const double value = value_of(Auroc({.num_classes = 3}), d[0].softmax(1), d[1]);
        return torch::tensor(value, at::kDouble);
      });
}

TEST(AnySplit, AccuracyCountsNoSampleTwice) {
  const Columns only_the_first_right = {torch::tensor({1, 0, 0, 0, 0}),
                                        torch::ones({5}, at::kLong)};
  expect_on_any_split(Accuracy({.num_classes = 2}), only_the_first_right,
                      [](const Columns&) { return torch::tensor(0.2, at::kDouble); });
}

TEST(Ranking, AveragePrecisionIsNotAMeanOverRanks) {
  const test::Report report = test::run_ranks({.backend = "nccl"}, [](const Communicator& ranks) {
    AveragePrecision metric;
    metric.to(ranks.device());
    metric.set_communicator(ranks);
    const at::Tensor scores =
        ranks.rank() == 0 ? torch::tensor({0.9, 0.8}) : torch::tensor({0.4, 0.3});
    const at::Tensor own =
        metric.forward(scores.to(ranks.device()), torch::tensor({1, 0}).to(ranks.device()));
    EXPECT_EQ(own.item<double>(), 1);
    EXPECT_DOUBLE_EQ(metric.compute().item<double>(), 5.0 / 6);
  });
  EXPECT_THAT(report, test::Completed());
}

TEST(Ranking, ARankThatNeverUpdatedAddsNoRowsAndIfNoneDidAllSaySo) {
  const test::Report report = test::run_ranks({.backend = "nccl"}, [](const Communicator& ranks) {
    Auroc metric;
    metric.to(ranks.device());
    metric.set_communicator(ranks);
    EXPECT_THAT([&] { metric.compute(); }, test::Refuses<MetricError>("Auroc has no samples"));
    if (ranks.rank() == 0) {
      metric.update(torch::tensor({0.1, 0.4, 0.35, 0.8}).to(ranks.device()),
                    torch::tensor({0, 0, 1, 1}).to(ranks.device()));
    }
    EXPECT_EQ(metric.compute().item<double>(), 0.75);
  });
  EXPECT_THAT(report, test::Completed());
}

TEST(Ranking, LargeLogitsDoNotTieAndNanShows) {
  EXPECT_EQ(value_of(Auroc(), torch::tensor({50.0, 60.0}), torch::tensor({0, 1})), 1);
  const at::Tensor spoiled = torch::tensor({0.2, std::nan(""), 0.7});
  EXPECT_THAT(value_of(Auroc(), spoiled, torch::tensor({0, 0, 1})), IsNan());
  EXPECT_EQ(value_of(Auroc({.ignore_index = -1}), spoiled, torch::tensor({0, -1, 1})), 1);
  EXPECT_THAT(value_of(SpearmanCorrCoef(), spoiled, torch::arange(3)), IsNan());
}

TEST(Classification, ThresholdAndLogitsOptionsDecideAPrediction) {
  const at::Tensor scores = torch::tensor({0.2, 0.4, 0.9});
  const at::Tensor ones = torch::ones({3});
  EXPECT_DOUBLE_EQ(value_of(Recall(), scores, ones), 1.0 / 3);
  EXPECT_DOUBLE_EQ(value_of(Recall({.threshold = 0.3}), scores, ones), 2.0 / 3);
  EXPECT_DOUBLE_EQ(value_of(Recall({.logits = true}), scores, ones), 1);
  // sigmoid(0.4) is 0.599.
  EXPECT_DOUBLE_EQ(value_of(Recall({.threshold = 0.6, .logits = true}), scores, ones), 1.0 / 3);
}

TEST(Classification, TakesLabelsOfAnyIntegerTypeAndExtraDimensions) {
  const at::Tensor classes = torch::tensor({{0, 1, 2}, {2, 255, 0}}, at::kByte);
  const at::Tensor guessed = torch::tensor({{0, 1, 1}, {2, 0, 0}});
  const ClassificationOptions options{.num_classes = 3, .ignore_index = 255};
  EXPECT_DOUBLE_EQ(value_of(Accuracy(options), guessed, classes), 0.8);
  const at::Tensor scores = torch::one_hot(guessed, 3).movedim(2, 1).to(at::kBFloat16);
  EXPECT_DOUBLE_EQ(value_of(Accuracy(options), scores, classes), 0.8);
  EXPECT_EQ(value_of(Accuracy(), torch::tensor({true, false}), torch::tensor({true, true})), 0.5);
}

// Small float32 batches on the CPU are counted by a loop of their own.
TEST(Classification, PredictsAsArgmaxDoesAmongTiesAndNans) {
  torch::manual_seed(6);
  const at::Tensor scores = torch::randint(3, {5, 300}, at::kFloat)
                                .masked_fill(torch::rand({5, 300}) < 0.1, std::nan(""))
                                .t();
  const at::Tensor target = torch::randint(-1, 5, {600}).slice(0, 0, 600, 2);
  const at::Tensor kept = target != -1;
  const at::Tensor predicted = scores.argmax(1).index({kept});
  const at::Tensor right = predicted.index({predicted == target.index({kept})});
  const at::Tensor expected =
      at::stack({right.bincount(), predicted.bincount(), target.index({kept}).bincount()});
  for (const at::ScalarType dtype : {at::kFloat, at::kDouble}) {
    F1Score metric({.num_classes = 5, .ignore_index = -1});
    metric.update(scores.to(dtype), target);
    EXPECT_TRUE(metric.state("counts").equal(expected)) << dtype;
  }
}

TEST(Classification, CountsPastWhatFloatsAndInt32Hold) {
  constexpr int64_t kMany = (int64_t{1} << 53) + 2;
  State saved;
  saved.set("counts", torch::full({2, 2}, kMany));
  ConfusionMatrix matrix({.num_classes = 2});
  matrix.restore({saved});
  matrix.update(1, 0);
  EXPECT_EQ(matrix.compute()[0][1].item<int64_t>(), kMany + 1);
}

TEST(EmptyBatch, ChangesNothing) {
  const at::Tensor none = torch::empty({0});
  const at::Tensor no_classes = torch::empty({0}, at::kLong);
  EXPECT_THAT(value_of(Accuracy(), none, none), IsNan());
  EXPECT_THAT(value_of(F1Score({.num_classes = 3}), torch::empty({0, 3}), no_classes), IsNan());
  EXPECT_THAT(value_of(Perplexity(), torch::empty({0, 3}), no_classes), IsNan());
  MetricCollection all{{"auroc", Auroc()}, {"r2", R2Score()}, {"rank", SpearmanCorrCoef()}};
  all.update(none, none);
  all.update(torch::tensor({0.0, 1.0}), torch::tensor({0.0, 1.0}));
  all.update(none, none);
  for (const auto& [name, value] : all.compute()) EXPECT_DOUBLE_EQ(value.item<double>(), 1) << name;
}

TEST(BadInput, IsNamedAndChangesNothing) {
  Accuracy accuracy({.num_classes = 3});
  accuracy.update(torch::eye(3), torch::arange(3));
  const auto update = [&](const at::Tensor& preds, const at::Tensor& target) {
    return [&accuracy, preds, target] { accuracy.update(preds, target); };
  };
  EXPECT_THAT(update(torch::eye(3), torch::tensor({1, 7, 0})),
              test::Refuses<MetricError>(
                  "Accuracy: target holds 7, but must hold whole numbers from 0 to 2."));
  EXPECT_THAT(update(torch::tensor({1, -100}), torch::tensor({0, 0})),
              test::Refuses<MetricError>("preds holds -100"));
  EXPECT_THAT(update(torch::eye(4), torch::arange(4)),
              test::Refuses<MetricError>("but got preds float32[4, 4] and target int64[4]"));
  EXPECT_THAT(update(torch::eye(3), torch::ones({3})),
              test::Refuses<MetricError>("integer classes"));
  EXPECT_EQ(accuracy.compute().item<double>(), 1);

  const at::Tensor two = torch::ones({2});
  EXPECT_THAT([&] { Accuracy().update(torch::eye(2), two); },
              test::Refuses<MetricError>("neither num_classes"));
  EXPECT_THAT([&] { Accuracy().update(two, two / 2); },
              test::Refuses<MetricError>("target holds 0.5"));
  EXPECT_THAT([&] { Accuracy().update(two, two * std::nan("")); },
              test::Refuses<MetricError>("target holds nan"));
  EXPECT_THAT([&] { Recall({.num_labels = 3}).update(torch::eye(2), torch::eye(2)); },
              test::Refuses<MetricError>("equal shapes [N, 3, ...]"));
  EXPECT_THAT([&] { Auroc().update(two.to(at::kLong), two); },
              test::Refuses<MetricError>("floating-point scores"));
  EXPECT_THAT([&] { MeanSquaredError().update(two.unsqueeze(1), two); },
              test::Refuses<MetricError>("preds [2, 1] and target [2]"));
  EXPECT_THAT([&] { R2Score().update(torch::eye(2), torch::eye(2)); },
              test::Refuses<MetricError>("got [2, 2]"));
  EXPECT_THAT([&] { Mean().update(two, torch::ones({3})); },
              test::Refuses<MetricError>("Weights of shape [3]"));
  EXPECT_THAT([&] { Perplexity().update(torch::eye(2), torch::tensor({0, 2})); },
              test::Refuses<MetricError>("target holds 2"));
}

TEST(BadOptions, AreRefused) {
  EXPECT_THROW(Accuracy({.num_classes = 1}), MisconfigurationError);
  EXPECT_THROW(Accuracy({.num_classes = 3, .num_labels = 3}), MisconfigurationError);
  EXPECT_THROW(F1Score({.average = Average::kMacro}), MisconfigurationError);
  EXPECT_THROW(Recall({.threshold = 1.5}), MisconfigurationError);
  EXPECT_THROW(Auroc({.num_classes = 3, .average = Average::kMicro}), MisconfigurationError);
}

TEST(OnAGpu, OnlyValidationMakesAnUpdateWait) {
  const auto process = std::make_shared<test::GpuProcess>(
      std::make_shared<test::GpuNode>(test::GpuNodeOptions{.gpus = 1}), test::GpuProcessOptions{});
  const test::ScopedGpuProcess scope(process);
  const auto waits = [&](MetricCollection all, const at::Tensor& preds, const at::Tensor& target) {
    all.to(at::kCUDA);
    const MetricInputs inputs(preds.cuda(), target.cuda());
    const int64_t before = process->host_synchronizations();
    all.update(inputs);
    return process->host_synchronizations() - before;
  };
  const ClassificationOptions classes{.num_classes = 3, .ignore_index = 1, .validate_args = false};
  EXPECT_EQ(waits({{"a", Accuracy(classes)},
                   {"b", ConfusionMatrix(classes)},
                   {"c", Auroc(classes)},
                   {"d", Perplexity({.ignore_index = 1, .validate_args = false})}},
                  torch::eye(3), torch::arange(3)),
            0);
  EXPECT_EQ(waits({{"a", F1Score({.validate_args = false})},
                   {"b", R2Score()},
                   {"c", SpearmanCorrCoef()},
                   {"d", MeanAbsoluteError()},
                   {"e", Mean()}},
                  torch::rand({3}), torch::ones({3})),
            0);
  EXPECT_EQ(waits({{"a", Accuracy({.num_classes = 3})}}, torch::eye(3), torch::arange(3)), 1);
}

}  // namespace
}  // namespace lockstep::metrics
