#include "lockstep/testing/metric_checker.h"

#include <gmock/gmock.h>
#include <torch/torch.h>

namespace lockstep::test {
namespace {

using ::testing::AllOf;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::IsEmpty;
using ::testing::SizeIs;
using ::testing::UnorderedElementsAre;

// A mean, with a choice of the mistakes that people make.
enum class Mistake { kNone, kMeanOfRanks, kMeanOfBatches, kOffByOne, kNeedsDataOnEveryRank };

class SampleMean : public MetricOf<SampleMean> {
 public:
  explicit SampleMean(Mistake mistake) : mistake_(mistake) {
    add_state("sum", torch::zeros({}, at::kDouble), Reduce::kNone);
    add_state("count", torch::zeros({}, at::kLong), Reduce::kNone);
  }

 private:
  void accumulate(const MetricInputs& inputs) override {
    const auto [values] = inputs.take<1>();
    mutable_state("sum") += mistake_ == Mistake::kMeanOfBatches ? values.mean() : values.sum();
    mutable_state("count") += mistake_ == Mistake::kMeanOfBatches ? 1 : values.numel();
  }
  at::Tensor evaluate() const override {
    if (mistake_ == Mistake::kMeanOfRanks) return (state("sum") / state("count")).nanmean();
    if (mistake_ == Mistake::kNeedsDataOnEveryRank)
      TORCH_CHECK(state("count").all().item<bool>(), "idle");
    return state("sum").sum() / (state("count").sum() + (mistake_ == Mistake::kOffByOne ? 1 : 0));
  }

  Mistake mistake_;
};

MetricCheck check(Mistake mistake, const MetricCheckOptions& options = {}) {
  return check_metric(
      SampleMean(mistake), {torch::arange(1, 41, at::kDouble).square()},
      [](const auto& data) { return data[0].mean(); }, options);
}

TEST(MetricChecker, PassesARightMetric) {
  for (const std::string backend : {"gloo", "nccl"}) {
    const MetricCheck result = check(Mistake::kNone, {.backend = backend});
    EXPECT_TRUE(result.passed) << result.message;
    EXPECT_THAT(result.message, HasSubstr("48 splits"));
  }
}

// Two means of equal weight are right, so one sample against two is the least that can be wrong.
TEST(MetricChecker, ShrinksAMeanOfMeansToThreeSamplesOnTwoRanks) {
  for (uint64_t seed = 0; seed < 5; ++seed) {
    const MetricCheck result = check(Mistake::kMeanOfRanks, {.seed = seed});
    EXPECT_FALSE(result.passed);
    EXPECT_THAT(result.smallest,
                UnorderedElementsAre(ElementsAre(SizeIs(1)), ElementsAre(SizeIs(2))));
    EXPECT_THAT(result.message,
                AllOf(HasSubstr("depends on how its data is split"), HasSubstr("rank 1  samples ["),
                      HasSubstr("Rank 0 computes")));
    EXPECT_EQ(check(Mistake::kMeanOfRanks, {.seed = seed}).message, result.message);
  }
}

TEST(MetricChecker, ShowsTheSplitAndBothValues) {
  const MetricCheck result =
      check_metric(SampleMean(Mistake::kMeanOfRanks), {torch::tensor({1.0, 2.0, 6.0})},
                   [](const auto& data) { return data[0].mean(); });
  EXPECT_EQ(result.message,
            "The metric depends on how its data is split (seed 0):\n"
            "  rank 0  samples [0]\n"
            "  rank 1  samples [1, 2]\n"
            "Rank 0 computes 2.5, but the reference gives 3.");
}

TEST(MetricChecker, ShrinksAMeanOfBatchesToOneRank) {
  EXPECT_THAT(check(Mistake::kMeanOfBatches).smallest,
              ElementsAre(UnorderedElementsAre(SizeIs(1), SizeIs(2))));
}

TEST(MetricChecker, FindsACrashOnAnIdleRank) {
  const MetricCheck result = check(Mistake::kNeedsDataOnEveryRank);
  EXPECT_THAT(result.smallest, UnorderedElementsAre(IsEmpty(), ElementsAre(SizeIs(1))));
  EXPECT_THAT(result.message, AllOf(HasSubstr("no data"), HasSubstr("crashed: ranks 0-1: idle")));
}

TEST(MetricChecker, SaysWhenSplittingIsNotToBlame) {
  const MetricCheck result = check(Mistake::kOffByOne);
  EXPECT_THAT(result.smallest, ElementsAre(ElementsAre(SizeIs(1))));
  EXPECT_THAT(result.message, HasSubstr("wrong even for one batch on one rank"));
}

TEST(MetricChecker, RefusesColumnsOfDifferentLengths) {
  EXPECT_THAT(
      [] {
        check_metric(SampleMean(Mistake::kNone), {torch::ones({3}), torch::ones({4})},
                     [](const auto& data) { return data[0]; });
      },
      ::testing::ThrowsMessage<MisconfigurationError>(HasSubstr("[3, 4]")));
  EXPECT_THROW(check(Mistake::kNone, {.max_world_size = 0}), MisconfigurationError);
}

}  // namespace
}  // namespace lockstep::test
