#include "lockstep/testing/toys.h"

#include <cmath>

#include <ATen/CPUGeneratorImpl.h>
#include <torch/nn/modules/linear.h>
#include <torch/optim/sgd.h>

namespace lockstep::test {
namespace {

at::Tensor loss_between(const at::Tensor& outputs, const at::Tensor& targets) {
  return targets.is_floating_point() ? at::mse_loss(outputs, targets)
                                     : at::cross_entropy_loss(outputs, targets);
}

class FunctionCallback final : public Callback {
 public:
  explicit FunctionCallback(HookFunctions functions) : on_(std::move(functions)) {}

  void setup(Stage /*stage*/) override { call(on_.setup); }
  void on_fit_start() override { call(on_.on_fit_start); }
  void on_train_start() override { call(on_.on_train_start); }
  void on_train_epoch_start() override { call(on_.on_train_epoch_start); }
  void on_train_batch_start(const Batch& /*batch*/, int64_t /*index*/) override {
    call(on_.on_train_batch_start);
  }
  void on_after_backward() override { call(on_.on_after_backward); }
  void on_before_optimizer_step(torch::optim::Optimizer& /*optimizer*/) override {
    call(on_.on_before_optimizer_step);
  }
  void on_train_batch_end(const at::Tensor& /*loss*/, const Batch& /*batch*/,
                          int64_t /*index*/) override {
    call(on_.on_train_batch_end);
  }
  void on_validation_end() override { call(on_.on_validation_end); }
  void on_train_epoch_end() override { call(on_.on_train_epoch_end); }
  void on_train_end() override { call(on_.on_train_end); }
  void on_test_start() override { call(on_.on_test_start); }

 private:
  void call(const HookFunctions::Function& function) const {
    if (function) function(job());
  }

  HookFunctions on_;
};

}  // namespace

Batch random_data(const RandomDataOptions& options) {
  using at::detail::createCPUGenerator;
  const at::Tensor teacher = at::randn({options.inputs, options.outputs}, createCPUGenerator());
  const at::Tensor inputs =
      at::randn({options.samples, options.inputs}, createCPUGenerator(options.seed));
  const at::Tensor scores = inputs.mm(teacher) / std::sqrt(options.inputs);
  return {{"inputs", inputs}, {"targets", options.classes ? scores.argmax(1) : scores}};
}

ToyModel::ToyModel() : ToyModel(Sequential(torch::nn::Linear(32, 2))) {}

ToyModel::ToyModel(Sequential layers)
    : net_(register_module("net", std::make_shared<Sequential>(std::move(layers)))) {}

at::Tensor ToyModel::loss(const Batch& batch) const {
  return loss_between(net_->forward(batch["inputs"]), batch["targets"]);
}

at::Tensor ToyModel::training_step(const Batch& batch, int64_t /*index*/) {
  at::Tensor value = loss(batch);
  log("train_loss", value, {.on_step = false, .on_epoch = true, .prog_bar = true});
  return value;
}

void ToyModel::evaluate(const std::string& prefix, const Batch& batch) {
  const at::Tensor outputs = net_->forward(batch["inputs"]);
  const at::Tensor& targets = batch["targets"];
  log(prefix + "_loss", loss_between(outputs, targets), {.prog_bar = true});
  if (targets.is_floating_point()) return;
  log(prefix + "_accuracy", outputs.argmax(1).eq(targets).to(at::kDouble).mean());
}

Batch ToyModel::predict_step(const Batch& batch, int64_t /*index*/) {
  return net_->forward(batch["inputs"]);
}

Optimizers ToyModel::configure_optimizers() { return torch::optim::SGD(parameters(), 0.1); }

std::shared_ptr<Module> ToyModel::replicate() const {
  if (typeid(*this) != typeid(ToyModel)) return Module::replicate();
  return std::make_shared<ToyModel>(*net_->clone()->as<Sequential>());
}

std::optional<DataLoader> ToyModel::train_dataloader() {
  return DataLoader(random_data(), {.batch_size = 2});
}

DataLoaders ToyModel::test_dataloader() {
  return DataLoader(random_data({.seed = 1}), {.batch_size = 2});
}

CallbackPtr callback(HookFunctions functions) {
  return std::make_shared<FunctionCallback>(std::move(functions));
}

}  // namespace lockstep::test
