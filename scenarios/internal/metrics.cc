#include "lockstep/scenarios/internal/metrics.h"

#include <fmt/format.h>

#include "lockstep/framework/metrics/metrics.h"
#include "lockstep/scenarios/internal/fields.h"

namespace lockstep::test::internal {
namespace {

std::shared_ptr<Metric> regression_metric(const std::string& name) {
  if (name == "mae") return metrics::MeanAbsoluteError().clone();
  if (name == "r2") return metrics::R2Score().clone();
  if (name == "pearson") return metrics::PearsonCorrCoef().clone();
  if (name == "spearman") return metrics::SpearmanCorrCoef().clone();
  return nullptr;
}

std::shared_ptr<Metric> classification_metric(const std::string& name, int64_t classes) {
  if (name == "accuracy") return metrics::Accuracy({.num_classes = classes}).clone();
  const metrics::ClassificationOptions macro{
      .num_classes = classes, .average = metrics::Average::kMacro, .logits = true};
  if (name == "precision") return metrics::Precision(macro).clone();
  if (name == "recall") return metrics::Recall(macro).clone();
  if (name == "f1") return metrics::F1Score(macro).clone();
  if (name == "auroc") return metrics::Auroc(macro).clone();
  return metrics::AveragePrecision(macro).clone();
}

}  // namespace

MetricCollection make_metrics(const Document& document, const DataShape& shape) {
  MetricCollection all;
  for (const std::string name : section(document.root, "model").value("metrics", Json::array())) {
    const auto require = [&](bool holds, std::string_view problem) {
      if (!holds) document.refuse("model.metrics", fmt::format("the metric {} {}.", name, problem));
    };
    require(!all.named_children().contains(name), "is named twice");
    std::shared_ptr<Metric> metric = regression_metric(name);
    if (metric) {
      require(!shape.classes, "needs model.loss to be mse");
      require(name == "mae" || shape.outputs == 1, "needs a model with one output");
    } else {
      require(shape.classes, "needs model.loss to be cross_entropy");
      require(shape.outputs >= 2, "needs a model with at least two outputs");
      metric = classification_metric(name, shape.outputs);
    }
    all.add(name, *metric);
  }
  return all;
}

}  // namespace lockstep::test::internal
