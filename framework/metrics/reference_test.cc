// Every value recorded from torchmetrics, on one rank and on three, on the CPU and on virtual GPUs.

#include "lockstep/testing/reference/reference.h"

#include <cmath>
#include <map>

#include <gmock/gmock.h>
#include <torch/torch.h>

#include "lockstep/framework/metrics/metrics.h"
#include "lockstep/testing/matchers.h"
#include "lockstep/testing/ranks.h"

namespace lockstep::metrics {
namespace {

using Json = nlohmann::json;

const Json& reference() {
  static const Json recorded = test::read_reference("metrics");
  return recorded;
}

at::Tensor tensor_of(const Json& json) {
  if (json.is_array()) {
    std::vector<at::Tensor> rows;
    for (const Json& row : json) rows.push_back(tensor_of(row));
    return at::stack(rows);
  }
  if (json.is_number_integer()) return at::scalar_tensor(json.get<int64_t>(), at::kLong);
  return at::scalar_tensor(json == "nan" ? std::nan("") : json.get<double>(), at::kDouble);
}

std::shared_ptr<Metric> make_metric(std::string name, const Json& args) {
  const auto number = [&](const char* key) {
    return args.contains(key) ? std::optional(args[key].get<int64_t>()) : std::nullopt;
  };
  ClassificationOptions options{.num_classes = number("num_classes"),
                                .num_labels = number("num_labels"),
                                .ignore_index = number("ignore_index")};
  const std::map<std::string, Average> averages = {{"micro", Average::kMicro},
                                                   {"macro", Average::kMacro},
                                                   {"weighted", Average::kWeighted},
                                                   {"none", Average::kNone}};
  if (args.contains("average")) options.average = averages.at(args["average"]);
  for (const std::string task : {"Binary", "Multiclass", "Multilabel"}) {
    if (name.starts_with(task)) name.erase(0, task.size());
  }
  if (name == "SumMetric") return Sum().clone();
  if (name == "MeanMetric") return Mean().clone();
  if (name == "MinMetric") return Min().clone();
  if (name == "MaxMetric") return Max().clone();
  if (name == "CatMetric") return Cat().clone();
  if (name == "Accuracy") return Accuracy(options).clone();
  if (name == "Precision") return Precision(options).clone();
  if (name == "Recall") return Recall(options).clone();
  if (name == "F1Score") return F1Score(options).clone();
  if (name == "ConfusionMatrix") return ConfusionMatrix(options).clone();
  if (name == "AUROC") return Auroc(options).clone();
  if (name == "AveragePrecision") return AveragePrecision(options).clone();
  if (name == "MeanSquaredError") return MeanSquaredError().clone();
  if (name == "MeanAbsoluteError") return MeanAbsoluteError().clone();
  if (name == "R2Score") return R2Score().clone();
  if (name == "PearsonCorrCoef") return PearsonCorrCoef().clone();
  if (name == "SpearmanCorrCoef") return SpearmanCorrCoef().clone();
  if (name == "Perplexity") return Perplexity({.ignore_index = options.ignore_index}).clone();
  throw Error("No metric is called " + name);
}

void compute_every_case(const Communicator& ranks) {
  for (const Json& each : reference()["cases"]) {
    SCOPED_TRACE(each.dump());
    const std::shared_ptr<Metric> metric = make_metric(each["metric"], each["args"]);
    metric->to(ranks.device());
    metric->set_communicator(ranks);
    const Json& shares = reference()["datasets"][each["dataset"].get<std::string>()];
    for (size_t i = ranks.rank(); i < shares.size(); i += ranks.world_size()) {
      if (shares[i].front().empty()) continue;
      std::vector<at::Tensor> columns;
      for (const std::string column : each["inputs"]) {
        columns.push_back(tensor_of(shares[i][column]).to(ranks.device()));
      }
      metric->update(MetricInputs(columns));
    }
    const at::Tensor value = metric->compute();
    const at::Tensor expected = tensor_of(each["value"]);
    EXPECT_EQ(value.device(), ranks.device());
    EXPECT_EQ(value.scalar_type(), each["dtype"] == "int64" ? at::kLong : at::kDouble);
    EXPECT_EQ(value.sizes(), expected.sizes());
    EXPECT_TRUE(at::allclose(value.cpu(), expected, /*rtol=*/0, each["tolerance"].get<double>(),
                             /*equal_nan=*/true))
        << value.cpu();
  }
}

class Recorded : public ::testing::TestWithParam<test::RanksOptions> {};

TEST_P(Recorded, EveryCaseMatches) {
  ASSERT_EQ(reference()["cases"].size(), 268);
  EXPECT_THAT(test::run_ranks(GetParam(), compute_every_case), test::Completed());
}

INSTANTIATE_TEST_SUITE_P(Simulated, Recorded,
                         ::testing::Values(test::RanksOptions{.world_size = 1, .backend = "gloo"},
                                           test::RanksOptions{.world_size = 3, .backend = "gloo"},
                                           test::RanksOptions{.world_size = 1, .backend = "nccl"},
                                           test::RanksOptions{.world_size = 3, .backend = "nccl"}),
                         [](const auto& each) {
                           return fmt::format("{}_{}", each.param.backend, each.param.world_size);
                         });

}  // namespace
}  // namespace lockstep::metrics
