// States, syncing, saving and composing. A test on several ranks is a function of a Communicator.

#include <gmock/gmock.h>
#include <torch/torch.h>

#include "lockstep/framework/host/host.h"
#include "lockstep/framework/metrics/metrics.h"
#include "lockstep/framework/state/pickle.h"
#include "lockstep/testing/internal/support.h"
#include "lockstep/testing/matchers.h"
#include "lockstep/testing/pool.h"

namespace lockstep {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::IsEmpty;

std::vector<double> numbers(const at::Tensor& tensor) {
  const at::Tensor flat = tensor.to(at::kCPU, at::kDouble).flatten().contiguous();
  return {flat.data_ptr<double>(), flat.data_ptr<double>() + flat.numel()};
}

template <typename M>
M on(const Communicator& ranks, M metric) {
  metric.to(ranks.device());
  metric.set_communicator(ranks);
  return metric;
}

// Keeps the last input in a state with the given reduction.
class Last : public MetricOf<Last> {
 public:
  explicit Last(const Reduction& reduction, const at::Tensor& initial = torch::zeros({})) {
    add_state("last", initial, reduction);
  }
  using Accumulator::Reduction;

 private:
  void accumulate(const MetricInputs& inputs) override {
    mutable_state("last") = inputs.take<1>()[0].to(device());
  }
  at::Tensor evaluate() const override { return state("last"); }
};

class Items : public MetricOf<Items> {
 public:
  explicit Items(const Reduction& reduction) { add_list_state("items", reduction); }

 private:
  void accumulate(const MetricInputs& inputs) override { append("items", inputs.take<1>()[0]); }
  at::Tensor evaluate() const override { return concatenated("items"); }
};

class Tracker : public MetricOf<Tracker> {
 public:
  Tracker() {
    add_state("sum", torch::zeros({}, at::kLong), Reduce::kSum, {.persistent = true});
    add_state("count", torch::zeros({}, at::kLong), Reduce::kSum, {.persistent = true});
    add_list_state("seen");
  }

 private:
  void accumulate(const MetricInputs& inputs) override {
    const auto [value] = inputs.take<1>();
    mutable_state("sum") += value;
    mutable_state("count") += 1;
    append("seen", value);
  }
  at::Tensor evaluate() const override { return state("sum"); }
};

class TwoRanks : public ::testing::TestWithParam<test::RanksOptions> {
 protected:
  static void on_each(void (*body)(const Communicator&)) {
    if (GetParam().mode == test::RunMode::kSim) {
      EXPECT_THAT(test::run_ranks(GetParam(), body), test::Completed());
      return;
    }
    static test::Pool pool(GetParam());
    EXPECT_THAT(pool.run(body), test::Completed());
  }
};

TEST_P(TwoRanks, OneMetricSumsOneStateAndConcatenatesAnother) {
  on_each([](const Communicator& ranks) {
    Tracker metric = on(ranks, Tracker());
    metric.update(1);
    metric.sync();
    EXPECT_THAT(numbers(metric.state("sum")), ElementsAre(2));
    EXPECT_THAT(numbers(metric.list_state("seen").at(0)), ElementsAre(1, 1));
    EXPECT_EQ(metric.state("sum").device(), ranks.device());
    EXPECT_EQ(metric.list_state("seen").at(0).device(), ranks.device());
  });
}

TEST_P(TwoRanks, EachReductionCombinesATensorState) {
  on_each([](const Communicator& ranks) {
    const auto reduced = [&](const Last::Reduction& reduction) {
      Last metric = on(ranks, Last(reduction));
      metric.update(ranks.rank() == 0 ? 5 : 2);
      return numbers(metric.compute());
    };
    EXPECT_THAT(reduced(Reduce::kSum), ElementsAre(7));
    EXPECT_THAT(reduced(Reduce::kMean), ElementsAre(3.5));
    EXPECT_THAT(reduced(Reduce::kMin), ElementsAre(2));
    EXPECT_THAT(reduced(Reduce::kMax), ElementsAre(5));
    EXPECT_THAT(reduced(Reduce::kCat), ElementsAre(5, 2));
    EXPECT_THAT(reduced(Reduce::kNone), ElementsAre(5, 2));
    EXPECT_THAT(reduced([](const auto& each) { return each[0] - each[1]; }), ElementsAre(3));
  });
}

TEST_P(TwoRanks, AListKeepsItsItemsOrGoesThroughAFunction) {
  on_each([](const Communicator& ranks) {
    Items kept = on(ranks, Items(Reduce::kNone));
    Items maxima = on(
        ranks, Items([](const auto& each) { return at::stack({each[0].max(), each[1].max()}); }));
    for (int length = 1; length <= 1 + ranks.rank(); ++length) {
      kept.update(torch::ones({length, length}, ranks.device()));
      maxima.update(torch::full({length}, 10 * length, ranks.device()));
    }
    kept.sync();
    std::vector<int64_t> sizes;
    for (const at::Tensor& item : kept.list_state("items")) sizes.push_back(item.size(1));
    EXPECT_THAT(sizes, ElementsAre(1, 1, 2));
    EXPECT_THAT(numbers(maxima.compute()), ElementsAre(10, 20));
  });
}

TEST_P(TwoRanks, ANonContiguousStateWithNoReductionIsStacked) {
  on_each([](const Communicator& ranks) {
    Last metric = on(ranks, Last(Reduce::kNone));
    metric.update((torch::arange(4, ranks.device()) + 10 * ranks.rank()).view({2, 2}).t());
    const at::Tensor value = metric.compute();
    EXPECT_THAT(value.sizes(), ElementsAre(2, 2, 2));
    EXPECT_THAT(numbers(value), ElementsAre(0, 2, 1, 3, 10, 12, 11, 13));
  });
}

TEST_P(TwoRanks, ClonesAddedTogetherCountEveryUpdateTwice) {
  on_each([](const Communicator& ranks) {
    const metrics::Sum sum = on(ranks, metrics::Sum());
    MetricExpression both = *sum.clone() + *sum.clone();
    both.update(1);
    EXPECT_THAT(numbers(both.compute()), ElementsAre(4));
  });
}

TEST_P(TwoRanks, SyncShowsTheGlobalStateAndUnsyncTheLocal) {
  on_each([](const Communicator& ranks) {
    Tracker metric = on(ranks, Tracker());
    const int own = 1 + ranks.rank();
    metric.update(own);
    metric.sync();
    EXPECT_THAT(numbers(metric.state("sum")), ElementsAre(3));
    if (ranks.rank() == 0) EXPECT_THAT(numbers(metric.compute()), ElementsAre(3));
    metric.unsync();
    EXPECT_THAT(numbers(metric.state("sum")), ElementsAre(own));
    {
      const ScopedSync scope(metric);
      EXPECT_THAT(numbers(metric.state("sum")), ElementsAre(3));
    }
    EXPECT_THAT(numbers(metric.state("sum")), ElementsAre(own));
    ScopedSync(metric).stay_synced();
    EXPECT_TRUE(metric.is_synced());
    EXPECT_THAT(numbers(metric.state("sum")), ElementsAre(3));
  });
}

TEST_P(TwoRanks, EachMisuseOfSyncHasItsOwnError) {
  on_each([](const Communicator& ranks) {
    Tracker metric = on(ranks, Tracker());
    metric.update(1);
    metric.sync();
    EXPECT_THAT([&] { metric.sync(); },
                test::Refuses<MetricError>("Tracker cannot sync again while it is synced"));
    EXPECT_THAT([&] { metric.forward(1); },
                test::Refuses<MetricError>("cannot run forward while it is synced"));
    EXPECT_THAT([&] { metric.update(1); },
                test::Refuses<MetricError>("cannot update while it is synced"));
    metric.unsync();
    EXPECT_THAT([&] { metric.unsync(); },
                test::Refuses<MetricError>("cannot unsync, since it is not synced"));
    EXPECT_THAT(numbers(metric.compute()), ElementsAre(2));
  });
}

TEST_P(TwoRanks, PersistentStatesAreGlobalWhileSyncedAndLocalOtherwise) {
  on_each([](const Communicator& ranks) {
    const auto through_a_file = [&](const Tracker& metric) {
      const std::string path = fmt::format("metric{}.pt", ranks.rank());
      current_host().files().write(path, to_bytes(metric.state_dict().value()));
      Tracker loaded = on(ranks, Tracker());
      loaded.load_state_dict(State(from_bytes(current_host().read_file(path))));
      EXPECT_EQ(loaded.state("sum").device(), ranks.device());
      return numbers(at::stack({loaded.state("sum"), loaded.state("count")}));
    };
    Tracker metric = on(ranks, Tracker());
    for (int value = 0; value < 5; ++value) metric.update(value);
    EXPECT_THAT(metric.state_dict().keys(), ElementsAre("sum", "count"));
    metric.sync();
    EXPECT_THAT(through_a_file(metric), ElementsAre(20, 10));
    metric.unsync();
    EXPECT_THAT(through_a_file(metric), ElementsAre(10, 5));
  });
}

TEST_P(TwoRanks, SyncOnComputeDecidesWhoseDataCounts) {
  on_each([](const Communicator& ranks) {
    MetricCollection both =
        on(ranks, MetricCollection{{"sum", metrics::Sum()}, {"list", metrics::Cat()}});
    const int own = 1 + ranks.rank();
    both.update(own);
    EXPECT_THAT(numbers(both.at("sum").compute()), ElementsAre(3));
    EXPECT_THAT(numbers(both.compute().at("list")), ElementsAre(1, 2));
    both.sync_on_compute = both.at("sum").sync_on_compute = false;
    EXPECT_THAT(numbers(both.at("sum").compute()), ElementsAre(own));
    EXPECT_THAT(numbers(both.compute().at("list")), ElementsAre(own));
  });
}

TEST_P(TwoRanks, EmptyListsOnEveryRankComputeAnEmptyTensor) {
  on_each([](const Communicator& ranks) {
    EXPECT_THAT(on(ranks, metrics::Cat()).compute().sizes(), ElementsAre(0));
  });
}

TEST_P(TwoRanks, ARankWithoutDataGetsTheOthers) {
  on_each([](const Communicator& ranks) {
    metrics::Cat metric = on(ranks, metrics::Cat());
    if (ranks.rank() == 0) metric.update(torch::tensor({0, 0}).to(ranks.device()));
    const at::Tensor value = metric.compute();
    EXPECT_THAT(numbers(value), ElementsAre(0, 0));
    EXPECT_EQ(value.scalar_type(), at::kLong);
  });
}

TEST_P(TwoRanks, ForwardGivesTheBatchsOwnValueAndAccumulates) {
  on_each([](const Communicator& ranks) {
    metrics::Mean mean = on(ranks, metrics::Mean());
    if (ranks.rank() == 0) {
      EXPECT_THAT(numbers(mean.forward(2)), ElementsAre(2));
      EXPECT_THAT(numbers(mean.forward(torch::full({3}, 6, ranks.device()))), ElementsAre(6));
    }
    EXPECT_THAT(numbers(mean.compute()), ElementsAre(5));
  });
}

TEST_P(TwoRanks, LargeSumsAreExactAndKeepTheirDtype) {
  on_each([](const Communicator& ranks) {
    constexpr int64_t kBeyondDouble = (int64_t{1} << 53) + 1;
    Last counts = on(ranks, Last(Reduce::kSum, torch::zeros({40, 40}, at::kLong)));
    counts.update(torch::full({40, 40}, ranks.rank() == 0 ? kBeyondDouble : 2, ranks.device()));
    EXPECT_TRUE(counts.compute().cpu().equal(torch::full({40, 40}, kBeyondDouble + 2)));
    EXPECT_EQ(counts.state("last")[0][0].item<int64_t>(), ranks.rank() == 0 ? kBeyondDouble : 2);
    Last sums = on(ranks, Last(Reduce::kSum, torch::full({1000}, 0.25F)));
    EXPECT_TRUE(sums.compute().cpu().equal(torch::full({1000}, 0.5F)));
  });
}

TEST_P(TwoRanks, StatesThatCannotBeCombinedFailAlikeOnEveryRank) {
  on_each([](const Communicator& ranks) {
    metrics::Cat metric = on(ranks, metrics::Cat());
    metric.update(torch::ones({1, 2 + ranks.rank()}, ranks.device()));
    EXPECT_THAT([&] { metric.compute(); },
                test::Refuses<MetricError>("cannot combine shapes [1, 2] and [1, 3]"));
    EXPECT_FALSE(metric.is_synced());
  });
}

INSTANTIATE_TEST_SUITE_P(
    Simulated, TwoRanks,
    ::testing::Values(test::RanksOptions{.mode = test::RunMode::kSim, .backend = "gloo"},
                      test::RanksOptions{.mode = test::RunMode::kSim, .backend = "nccl"}),
    [](const auto& each) { return each.param.backend; });
INSTANTIATE_TEST_SUITE_P(Pool, TwoRanks,
                         ::testing::Values(test::RanksOptions{.mode = test::RunMode::kProcess}),
                         [](const auto& each) { return each.param.backend; });

TEST(Metric, ACollectionOfAnySizeCostsAFixedNumberOfCollectives) {
  for (const int copies : {1, 10}) {
    // The verdict on a barrier that only one rank joins gives its number in the sequence.
    const test::Report report = test::run_ranks({}, [&](const Communicator& ranks) {
      MetricCollection all = on(ranks, MetricCollection());
      for (int i = 0; i < copies; ++i) {
        all.add(fmt::format("auroc{}", i), metrics::Auroc({.num_classes = 20}));
        all.add(fmt::format("error{}", i), 1 - metrics::Accuracy({.num_classes = 20}));
        all.add(fmt::format("matrix{}", i), metrics::ConfusionMatrix({.num_classes = 20}));
      }
      all.update(torch::eye(20), torch::arange(20));
      all.compute();
      if (ranks.rank() == 0) ranks.barrier();
    });
    EXPECT_THAT(report, test::EndedIn(test::Outcome::kDeadlock, HasSubstr("barrier #4 ")));
  }
}

TEST(Metric, RanksThatComputeDifferentMetricsAreAMismatch) {
  const test::Report report = test::run_ranks({}, [](const Communicator& ranks) {
    ranks.rank() == 0 ? on(ranks, metrics::Min()).compute() : on(ranks, metrics::Max()).compute();
  });
  EXPECT_THAT(report, test::EndedIn(test::Outcome::kCollectiveMismatch, HasSubstr("(metric Max)")));
}

TEST(Metric, FollowsItsModuleBetweenDevicesButNotDtypes) {
  const test::Report report =
      test::run_ranks({.world_size = 1, .backend = "nccl"}, [](const Communicator& ranks) {
        torch::nn::Module model;
        const auto metric = model.register_module("tracker", std::make_shared<Tracker>());
        metric->update(3);
        const at::Tensor on_gpu = torch::tensor(4).to(ranks.device());
        EXPECT_THAT([&] { metric->update(on_gpu); },
                    test::Refuses<MetricError>("An input is on cuda:0, but the metric is on cpu"));
        model.to(at::kCUDA, at::kHalf);
        metric->update(on_gpu);
        EXPECT_EQ(metric->list_state("seen").front().device(), ranks.device());
        EXPECT_EQ(metric->state("sum").scalar_type(), at::kLong);
        EXPECT_THAT(model.buffers(), IsEmpty());
        model.to(at::kCPU);
        EXPECT_THAT(numbers(metric->compute()), ElementsAre(7));
      });
  EXPECT_THAT(report, test::Completed());
  EXPECT_EQ(report.rank(0).gpu_bytes_at_exit, 0);
}

TEST(Metric, ResetClonesAndResultsShareNothing) {
  Tracker metric;
  at::Tensor input = torch::tensor(1);
  metric.update(input);
  input.fill_(100);
  const at::Tensor earlier = metric.compute();
  const std::shared_ptr<Tracker> clone = metric.clone();
  metric.update(2);
  EXPECT_THAT(numbers(earlier), ElementsAre(1));
  EXPECT_THAT(numbers(clone->compute()), ElementsAre(1));
  EXPECT_THAT(numbers(metric.list_state("seen").front()), ElementsAre(1));
  for (int round = 0; round < 2; ++round) {
    metric.reset();
    metric.update(5);
    EXPECT_THAT(numbers(metric.compute()), ElementsAre(5));
  }
}

TEST(Metric, IsCopiedWithACloneableModule) {
  struct Model : torch::nn::Cloneable<Model> {
    Model() { Model::reset(); }
    void reset() override { sum = register_module("sum", std::make_shared<metrics::Sum>()); }
    std::shared_ptr<metrics::Sum> sum;
  };
  const Model model;
  model.sum->update(2);
  const auto clone = std::dynamic_pointer_cast<Model>(model.clone());
  model.sum->update(1);
  EXPECT_THAT(numbers(clone->sum->compute()), ElementsAre(2));
}

TEST(Metric, KeepsNoGraphAndOutlivesInferenceMode) {
  metrics::Sum sum;
  {
    const c10::InferenceMode inference;
    sum.reset();
    sum.update(torch::ones({2}));
  }
  sum.update(torch::ones({3}, torch::requires_grad()) * 2);
  EXPECT_FALSE(sum.state("sum").requires_grad());
  EXPECT_THAT(numbers(sum.compute()), ElementsAre(8));
}

TEST(Metric, ARefusedBatchLosesNothing) {
  metrics::Sum sum;
  sum.update(2);
  EXPECT_THAT([&] { sum.forward(1, 2); },
              test::Refuses<MetricError>("Sum: Expected 1 input, but got 2."));
  EXPECT_THAT([&] { sum.update(at::Tensor()); }, test::Refuses<MetricError>("undefined"));
  EXPECT_THAT([&] { sum.state("total"); },
              test::Refuses<MetricError>("Sum has no tensor state \"total\""));
  EXPECT_THAT(numbers(sum.compute()), ElementsAre(2));
}

TEST(Metric, RestoresTheSnapshotsOfSeveralRanksAsOne) {
  Tracker one;
  Tracker other;
  one.update(1);
  other.update(2);
  other.update(3);
  Tracker merged;
  merged.update(99);
  merged.restore({one.snapshot(), Tracker().snapshot(), other.snapshot()});
  merged.update(4);
  merged.sync();
  EXPECT_THAT(numbers(merged.state("sum")), ElementsAre(10));
  EXPECT_THAT(numbers(merged.list_state("seen").at(0)), ElementsAre(1, 2, 3, 4));

  Last mean(Reduce::kMean);
  EXPECT_THROW(mean.restore({mean.snapshot(), mean.snapshot()}), CheckpointError);
}

TEST(Metric, RefusesTheStateOfAnotherMetric) {
  metrics::Accuracy three({.num_classes = 3});
  metrics::Accuracy four({.num_classes = 4});
  three.persistent();
  four.persistent();
  EXPECT_THAT(
      [&] { four.load_state_dict(three.state_dict()); },
      ::testing::ThrowsMessage<CheckpointError>(HasSubstr("[3, 3], but the metric's has [3, 4]")));
  EXPECT_THROW(four.load_state_dict(State()), CheckpointError);
}

TEST(MetricExpression, DoesArithmeticOnMetricsAndNumbers) {
  const metrics::Min low;
  const metrics::Max high;
  MetricCollection all{{"range", high - low},
                       {"product", low * high},
                       {"ratio", high / low},
                       {"inverse", 1 / low},
                       {"square", pow(high, 2)},
                       {"negated", -low},
                       {"nested", (low + high) / 2 + low}};
  all.update(2);
  EXPECT_THAT(numbers(all.forward(8).at("range")), ElementsAre(0));
  std::map<std::string, double> values;
  for (const auto& [name, value] : all.compute()) values[name] = value.item<double>();
  EXPECT_EQ(values, (std::map<std::string, double>{{"range", 6},
                                                   {"product", 16},
                                                   {"ratio", 4},
                                                   {"inverse", 0.5},
                                                   {"square", 64},
                                                   {"negated", -2},
                                                   {"nested", 7}}));
}

TEST(MetricCollection, NamesWhatItHasAndRefusesBadNames) {
  MetricCollection all{{"sum", metrics::Sum()}};
  EXPECT_THAT([&] { all.at("mean"); },
              test::Refuses<MetricError>("no metric \"mean\", only [\"sum\"]"));
  EXPECT_THAT([&] { all.add("sum", metrics::Sum()); }, test::Refuses<MetricError>("\"sum\""));
  all.persistent();
  EXPECT_THAT(all.state_dict().keys(), ElementsAre("sum.sum"));
}

}  // namespace
}  // namespace lockstep
