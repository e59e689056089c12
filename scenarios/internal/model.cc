#include "lockstep/scenarios/internal/model.h"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <torch/nn.h>

#include "lockstep/framework/checkpoint/weights.h"
#include "lockstep/framework/module/monitor.h"
#include "lockstep/framework/module/sequential.h"
#include "lockstep/framework/precision/precision.h"
#include "lockstep/scenarios/internal/fields.h"
#include "lockstep/scenarios/internal/metrics.h"
#include "lockstep/scenarios/internal/optimizers.h"

namespace lockstep::test::internal {
namespace {

const Json& layers_of(const Json& model) {
  static const Json usual = Json::parse(R"([{"linear": [32, 2]}])");
  return model.contains("layers") ? model["layers"] : usual;
}

class FrozenLinear : public torch::nn::LinearImpl {
 public:
  using LinearImpl::LinearImpl;
  // NOLINTNEXTLINE(bugprone-derived-method-shadowing-base-method): layers have no virtual one.
  at::Tensor forward(const at::Tensor& input) {
    const at::NoGradGuard no_grad;
    return LinearImpl::forward(input);
  }
};

void add_layer(Sequential& net, const Json& layer) {
  namespace nn = torch::nn;
  if (layer == "relu") return net.push_back(nn::ReLU());
  if (layer == "tanh") return net.push_back(nn::Tanh());
  const Json& value = layer.front();
  if (layer.contains("dropout")) return net.push_back(nn::Dropout(value.get<double>()));
  if (layer.contains("batch_norm")) return net.push_back(nn::BatchNorm1d(value.get<int64_t>()));
  const nn::LinearOptions sizes(value[0].get<int64_t>(), value[1].get<int64_t>());
  if (layer.contains("linear")) return net.push_back(nn::Linear(sizes));
  net.push_back(std::make_shared<FrozenLinear>(sizes));
}

class ScenarioModel final : public Module {
 public:
  ScenarioModel(const Json& model, const MetricCollection& metrics, CallSite site)
      : spec_(model),
        site_(site),
        blank_metrics_(metrics),
        classifies_(model.value("loss", "") == "cross_entropy") {
    for (const Json& layer : layers_of(model)) add_layer(*layers_, layer);
    automatic_optimization = model.value("optimization", "") != "manual";
    if (metrics.children().empty()) return;
    for (const std::string prefix : {"val_", "test_"}) {
      metrics_[prefix] =
          register_module(prefix + "metrics", std::make_shared<MetricCollection>(metrics));
    }
  }

  at::Tensor training_step(const Batch& batch, int64_t /*index*/) override {
    at::Tensor loss = logged_loss("train_", batch);
    if (!automatic_optimization) {
      optimizer().zero_grad();
      manual_backward(loss, /*retain_graph=*/false, site_);
      manual_step(optimizer());
      step_scheduler(Interval::kStep, job().global_step());
    }
    return loss;
  }
  void validation_step(const Batch& batch, int64_t /*index*/) override {
    logged_loss("val_", batch);
  }
  void test_step(const Batch& batch, int64_t /*index*/) override { logged_loss("test_", batch); }
  void on_train_epoch_end() override {
    if (automatic_optimization || !job().progress().data_finished) return;
    step_scheduler(Interval::kEpoch, job().current_epoch() + 1);
  }

  Optimizers configure_optimizers() override { return make_optimizers(spec_, *this); }
  std::shared_ptr<Module> replicate() const override {
    return std::make_shared<ScenarioModel>(spec_, blank_metrics_, site_);
  }

 private:
  at::Tensor logged_loss(const std::string& prefix, const Batch& batch) {
    const at::Tensor outputs = layers_->forward(batch["inputs"]);
    at::Tensor loss = classifies_ ? at::cross_entropy_loss(outputs, batch["targets"])
                                  : at::mse_loss(outputs, batch["targets"]);
    log(prefix + "loss", loss, {.on_step = false, .on_epoch = true});
    if (const auto found = metrics_.find(prefix); found != metrics_.end()) {
      found->second->update(outputs, batch["targets"]);
      log(prefix, *found->second);
    }
    return loss;
  }

  // Under manual optimization the Trainer leaves this to the module.
  void step_scheduler(Interval interval, int64_t count) {
    for (const auto& [scheduler, options] : job().optimizers().schedulers()) {
      if (options.interval != interval || count % options.frequency != 0) continue;
      if (!options.reduce_on_plateau) {
        scheduler->step();
      } else if (const std::optional<double> value = Monitor(options.monitor).latest(job())) {
        scheduler->step(*value);
      }
    }
  }

  const Json& spec_;
  CallSite site_;
  MetricCollection blank_metrics_;
  bool classifies_;
  std::map<std::string, std::shared_ptr<MetricCollection>> metrics_;  ///< By their keys' prefix.
  std::shared_ptr<Sequential> layers_ = register_module("layers", std::make_shared<Sequential>());
};

ModelFacts check_registered(const Document& document, const Json& model) {
  const auto name = model["registered"].get<std::string>();
  const auto& models = RegisterModel::all();
  if (models.contains(name)) return {models.at(name).shape};
  std::vector<std::string> known;
  known.reserve(models.size());
  for (const auto& [each, registered] : models) known.push_back(each);
  document.refuse("model.registered",
                  fmt::format("this program has no model \"{}\". It has registered {}.", name,
                              known.empty() ? "none" : fmt::to_string(fmt::join(known, ", "))));
}

void check_weights(const Document& document, const Json& weights,
                   const std::map<std::string, int64_t>& sizes) {
  for (const auto& [name, values] : weights.items()) {
    const auto size = sizes.find(name);
    if (size == sizes.end()) {
      document.refuse("model.weights." + name,
                      fmt::format("the model has no tensor \"{}\". Names go by the layer's "
                                  "position, as in 0.weight and 0.bias.",
                                  name));
    }
    if (std::ssize(values) == size->second) continue;
    document.refuse("model.weights." + name, fmt::format("{} has {} values, but needs {}.", name,
                                                         values.size(), size->second));
  }
}

}  // namespace

ModelFacts check_model(const Document& document) {
  const Json& model = section(document.root, "model");
  if (model.contains("registered")) return check_registered(document, model);
  ModelFacts facts{
      {.inputs = 0, .outputs = 0, .classes = model.value("loss", "") == "cross_entropy"}};
  std::map<std::string, int64_t> sizes;
  const Json& layers = layers_of(model);
  for (size_t i = 0; i < layers.size(); ++i) {
    const Json& layer = layers[i];
    const std::string path = fmt::format("model.layers[{}]", i);
    if (layer.size() != 1) document.refuse(path, path + " must describe exactly one layer.");
    if (layer.is_string() || layer.contains("dropout")) continue;
    const auto in = layer.front().front().get<int64_t>();
    const auto out = layer.front().back().get<int64_t>();
    if (facts.shape.inputs == 0) facts.shape.inputs = facts.shape.outputs = in;
    if (in != facts.shape.outputs) {
      document.refuse(path, fmt::format("{} takes {} features, but the layer before gives {}.",
                                        path, in, facts.shape.outputs));
    }
    facts.shape.outputs = out;
    const bool norm = layer.contains("batch_norm");
    facts.parameters += sizes[fmt::format("{}.weight", i)] = norm ? out : in * out;
    facts.parameters += sizes[fmt::format("{}.bias", i)] = out;
    if (facts.parameters > kMaxParameters) {
      document.refuse(path, fmt::format("the model has more than {} parameters.", kMaxParameters));
    }
    if (!norm) continue;
    sizes[fmt::format("{}.running_mean", i)] = sizes[fmt::format("{}.running_var", i)] = out;
    sizes[fmt::format("{}.num_batches_tracked", i)] = 1;
  }
  if (facts.parameters == 0) document.refuse("model.layers", "the model has no layer to train.");
  check_weights(document, section(model, "weights"), sizes);
  make_metrics(document, facts.shape);
  return facts;
}

std::shared_ptr<Module> make_model(const Document& document, bool in_double) {
  const Json& spec = section(document.root, "model");
  if (spec.contains("registered")) return RegisterModel::all().at(spec["registered"]).make();
  auto model =
      std::make_shared<ScenarioModel>(spec, make_metrics(document, check_model(document).shape),
                                      CallSite(document.file.c_str(), document.line_of("model")));
  if (!spec.contains("weights")) return model;
  if (in_double) DoublePrecision().convert_module(*model);
  const State tensors = state_dict(*model);
  for (const auto& [name, values] : spec["weights"].items()) {
    const auto tensor = tensors.get<at::Tensor>(std::string(kLayersPrefix) + name);
    tensor.copy_(at::tensor(values.get<std::vector<double>>(), at::kDouble).view_as(tensor));
  }
  return model;
}

}  // namespace lockstep::test::internal
