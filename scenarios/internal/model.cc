#include "lockstep/scenarios/internal/model.h"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <torch/nn.h>

#include "lockstep/framework/checkpoint/weights.h"
#include "lockstep/framework/layers/split.h"
#include "lockstep/framework/layers/without_storage.h"
#include "lockstep/framework/module/monitor.h"
#include "lockstep/framework/module/sequential.h"
#include "lockstep/framework/precision/precision.h"
#include "lockstep/scenarios/internal/data.h"
#include "lockstep/scenarios/internal/fields.h"
#include "lockstep/scenarios/internal/metrics.h"
#include "lockstep/scenarios/internal/optimizers.h"
#include "lockstep/scenarios/internal/options.h"
#include "lockstep/scenarios/internal/transformer.h"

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

constexpr std::array kRecomputeWords{"none", "selective", "full"};

/// What all of a scenario's own models do with their loss.
class ScenarioModel : public Module {
 public:
  ScenarioModel(const Json& model, CallSite place) : spec(model), site(place) {
    automatic_optimization = model.value("optimization", "") != "manual";
  }

  at::Tensor training_step(const Batch& batch, int64_t /*index*/) override {
    at::Tensor loss = logged_loss("train_", batch);
    if (!automatic_optimization) {
      optimizer().zero_grad();
      manual_backward(loss, /*retain_graph=*/false, site);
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

  Optimizers configure_optimizers() override { return make_optimizers(spec, *this); }

 protected:
  virtual at::Tensor logged_loss(const std::string& prefix, const Batch& batch) = 0;

  const Json& spec;
  CallSite site;

 private:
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
};

class LayersModel final : public ScenarioModel {
 public:
  LayersModel(const Json& model, const MetricCollection& metrics, CallSite place)
      : ScenarioModel(model, place),
        blank_metrics_(metrics),
        classifies_(model.value("loss", "") == "cross_entropy") {
    for (const Json& layer : layers_of(model)) add_layer(*layers_, layer);
    if (model.contains("recompute")) recompute(*layers_, recompute_of(model));
    if (metrics.children().empty()) return;
    for (const std::string prefix : {"val_", "test_"}) {
      metrics_[prefix] =
          register_module(prefix + "metrics", std::make_shared<MetricCollection>(metrics));
    }
  }

  std::shared_ptr<Module> replicate() const override {
    return std::make_shared<LayersModel>(spec, blank_metrics_, site);
  }

 private:
  at::Tensor logged_loss(const std::string& prefix, const Batch& batch) override {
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

  MetricCollection blank_metrics_;
  bool classifies_;
  std::map<std::string, std::shared_ptr<MetricCollection>> metrics_;  ///< By their keys' prefix.
  std::shared_ptr<Sequential> layers_ = register_module("layers", std::make_shared<Sequential>());
};

class TransformerModel final : public ScenarioModel {
 public:
  TransformerModel(const Json& model, const TransformerShape& shape, CallSite place)
      : ScenarioModel(model, place), shape_(shape) {
    const ScopedWithoutStorage hollow;
    logits_ = add_transformer(*this, shape, recompute_of(model));
  }

  std::shared_ptr<Module> replicate() const override {
    return std::make_shared<TransformerModel>(spec, shape_, site);
  }

  // The counts stay on the host, where reading them waits for nothing.
  Batch transfer_batch_to_device(const Batch& batch, at::Device device) override {
    Batch moved = Module::transfer_batch_to_device(batch, device);
    moved.set("tokens", batch["targets"].ne(kIgnoredTarget).sum(1));
    return moved;
  }

 private:
  at::Tensor logged_loss(const std::string& prefix, const Batch& batch) override {
    at::Tensor loss =
        split_cross_entropy(logits_(batch["inputs"]), batch["targets"], kIgnoredTarget);
    const auto tokens = batch["tokens"].sum().item<int64_t>();
    count_tokens(tokens);
    if (tokens > 0)
      log(prefix + "loss", loss, {.on_step = false, .on_epoch = true, .batch_size = tokens});
    return loss;
  }

  TransformerShape shape_;
  std::function<at::Tensor(const at::Tensor&)> logits_;
};

ModelFacts check_transformer(const Document& document, const Json& model) {
  for (const std::string key : {"layers", "registered", "metrics"}) {
    if (!model.contains(key)) continue;
    document.refuse("model." + key, fmt::format("a model with a transformer cannot have {}.", key));
  }
  if (model.value("loss", "cross_entropy") != "cross_entropy") {
    document.refuse("model.loss", "a transformer's loss is cross_entropy.");
  }
  if (model.contains("weights") && !model["weights"].is_string()) {
    document.refuse("model.weights",
                    "a transformer's weights must be the path of a file or folder.");
  }
  TransformerShape shape = read_transformer(document);
  const int64_t length = sequence_of(document);
  const auto divides_length = [&](bool restarted) {
    const Json tensor =
        section(section(setup_of(document, restarted)["trainer"], "strategy"), "tensor");
    return !tensor.is_number() || tensor < 1 || length % tensor.get<int64_t>() == 0;
  };
  shape.splits_tokens =
      model.value("sequence_parallel", true) && divides_length(false) && divides_length(true);
  return {{.inputs = length, .outputs = length, .vocabulary = shape.vocabulary},
          shape.parameters(),
          shape};
}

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

Recompute recompute_of(const Json& model) {
  const auto* word = std::ranges::find(kRecomputeWords, model.value("recompute", "none"));
  return static_cast<Recompute>(word - kRecomputeWords.begin());
}

const char* word_for(Recompute how) { return kRecomputeWords.at(static_cast<size_t>(how)); }

ModelFacts check_model(const Document& document) {
  const Json& model = section(document.root, "model");
  if (model.contains("transformer")) return check_transformer(document, model);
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
    if (facts.parameters > kMaxParameters && document.holds_values) {
      document.refuse(path, fmt::format("the model has more than {} parameters.", kMaxParameters));
    }
    if (!norm) continue;
    sizes[fmt::format("{}.running_mean", i)] = sizes[fmt::format("{}.running_var", i)] = out;
    sizes[fmt::format("{}.num_batches_tracked", i)] = 1;
  }
  if (facts.parameters == 0) document.refuse("model.layers", "the model has no layer to train.");
  if (const Json& weights = section(model, "weights"); weights.is_object())
    check_weights(document, weights, sizes);
  make_metrics(document, facts.shape);
  return facts;
}

void check_weights_file(const Document& document, const ModelFacts& facts) {
  if (!section(section(document.root, "model"), "weights").is_string() || facts.parameters == 0)
    return;
  try {
    without_storage([&] { make_model(document, facts, /*in_double=*/false); });
  } catch (const Error& error) {
    document.refuse("model.weights", error.what());
  }
}

int64_t copies_of_model(const ModelFacts& facts, const Trainer& trainer) {
  const StrategyOptions& mesh = trainer.strategy().options();
  const StrategyKind& kind = trainer.plan().strategy;
  if (!facts.transformer) return trainer.world_size();  // Each builds it whole.
  if (kind.zero_stage == 3) return mesh.replicate.value_or(1);
  return std::max<int64_t>(
      trainer.world_size() / (int64_t{mesh.tensor.value_or(1)} * mesh.pipeline.value_or(1)), 1);
}

std::shared_ptr<Module> make_model(const Document& document, const ModelFacts& facts,
                                   bool in_double) {
  const Json& spec = section(document.root, "model");
  const CallSite site(document.file.c_str(), document.line_of("model"));
  const bool registered = spec.contains("registered");
  std::shared_ptr<Module> model;
  if (facts.transformer) {
    model = std::make_shared<TransformerModel>(spec, *facts.transformer, site);
  } else if (registered) {
    model = RegisterModel::all().at(spec["registered"]).make();
    if (spec.contains("recompute")) recompute(*model, recompute_of(spec));
  } else {
    model = std::make_shared<LayersModel>(spec, make_metrics(document, facts.shape), site);
  }
  if (!spec.contains("weights") || (registered && !spec["weights"].is_string())) return model;
  if (in_double) DoublePrecision().convert_module(*model);
  if (spec["weights"].is_string()) {
    LoadOptions options;
    // A report has the layers' names without their prefix, and a checkpoint with it.
    if (!registered && !facts.transformer) {
      options.rename = [](const std::string& name) {
        return name.starts_with(kLayersPrefix) ? name : std::string(kLayersPrefix) + name;
      };
    }
    load_weights(*model, std::filesystem::absolute(document.beside(spec["weights"])), options);
    return model;
  }
  const State tensors = state_dict(*model);
  for (const auto& [name, values] : spec["weights"].items()) {
    const auto tensor = tensors.get<at::Tensor>(std::string(kLayersPrefix) + name);
    tensor.copy_(at::tensor(values.get<std::vector<double>>(), at::kDouble).view_as(tensor));
  }
  return model;
}

}  // namespace lockstep::test::internal
