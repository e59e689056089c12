// The Trainer against what Lightning and PyTorch's DDP did.

#include "lockstep/testing/reference/reference.h"

#include "lockstep/testing/internal/support.h"

namespace lockstep::test {
namespace {

using nlohmann::json;

at::Tensor doubles(const json& values) {
  if (!values.front().is_array()) return at::tensor(values.get<std::vector<double>>(), at::kDouble);
  std::vector<at::Tensor> rows;
  for (const json& row : values) rows.push_back(doubles(row));
  return at::stack(rows);
}

class ReferenceModel : public Module {
 public:
  ReferenceModel(const json& file, const json& recorded) : recorded_(recorded) {
    if (recorded["model"] == "mlp_bn") bn_ = register_module("bn", nn::BatchNorm1d(16));
    DoublePrecision().convert_module(*this);
    for (const auto& parameter : named_parameters()) {
      parameter->detach().copy_(
          doubles(file["initial_weights"][parameter.key()]).view_as(*parameter));
    }
  }

  at::Tensor training_step(const Batch& batch, int64_t /*index*/) override {
    const at::Tensor hidden = fc1_(batch["x"]);
    const at::Tensor outputs = fc2_((bn_ ? bn_(hidden) : hidden).tanh());
    at::Tensor loss = recorded_["loss_function"] == "mse"
                          ? at::mse_loss(outputs, batch["y"])
                          : at::cross_entropy_loss(outputs, batch["label"]);
    losses.push_back(loss.item<double>());
    return loss;
  }

  void on_before_optimizer_step(torch::optim::Optimizer& optimizer) override {
    rates.push_back(optimizer.param_groups()[0].options().get_lr());
    norms.push_back(squared_gradient_norm(parameters()).sqrt().item<double>());
  }

  Optimizers configure_optimizers() override {
    namespace optim = torch::optim;
    const json& arguments = recorded_["optimizer_args"];
    const double lr = arguments["lr"];
    OptimizerPtr optimizer = std::make_shared<optim::Adam>(parameters(), lr);
    if (recorded_["optimizer"] == "SGD") {
      optimizer = std::make_shared<optim::SGD>(
          parameters(), optim::SGDOptions(lr).momentum(arguments["momentum"]));
    } else if (recorded_["optimizer"] == "AdamW") {
      optimizer = std::make_shared<optim::AdamW>(
          parameters(), optim::AdamWOptions(lr).weight_decay(arguments["weight_decay"]));
    }
    if (recorded_.contains("zero")) {
      const auto sharded =
          std::make_shared<ZeroRedundancyOptimizer>(optimizer, job().communicator());
      for (int64_t i = 0; i < std::ssize(parameters()); ++i) {
        if (sharded->owns(i)) owned.push_back(named_parameters().keys()[i]);
      }
      return sharded;
    }
    if (!recorded_.contains("step_lr")) return optimizer;
    const json& step = recorded_["step_lr"];
    return {optimizer,
            std::make_shared<StepLR>(optimizer, StepLROptions{step["step_size"], step["gamma"]})};
  }

  std::vector<double> losses, rates, norms;
  std::vector<std::string> owned;

 private:
  const json& recorded_;
  nn::Linear fc1_ = register_module("fc1", nn::Linear(8, 16));
  nn::Linear fc2_ = register_module("fc2", nn::Linear(16, 4));
  nn::BatchNorm1d bn_{nullptr};
};

auto Near(const json& values) {
  return Pointwise(DoubleNear(1e-10), values.get<std::vector<double>>());
}

void expect_tensors(const torch::nn::Module& module, const json& recorded) {
  for (const auto& [name, values] : recorded.items()) {
    if (name.ends_with("num_batches_tracked")) continue;
    EXPECT_LT(distance(flat({state_dict(module).get<at::Tensor>(name)}), doubles(values)), 1e-10)
        << name;
  }
}

Batch all_rows(const json& file) {
  return {{"x", doubles(file["data"]["x"])},
          {"y", doubles(file["data"]["y"])},
          {"label", doubles(file["data"]["label"]).to(at::kLong)}};
}

// The joined batches of a one-process case are in an order that no sampler gives.
DataLoader loader_of(const json& file, const json& recorded) {
  Batch rows = all_rows(file);
  if (recorded["world_size"] == 1) {
    std::vector<int64_t> order;
    for (const json& batch : recorded["batches"][0])
      order.insert(order.end(), batch.begin(), batch.end());
    rows = TensorDataset(rows).get(order);
  }
  return DataLoader(rows, {.batch_size = recorded["batch_size"]});
}

class RecordedTraining : public TestWithParam<const char*> {
 protected:
  void run_case(const json& recorded, const std::function<void(TrainerOptions&)>& change,
                const std::function<void(ReferenceModel&, int rank)>& check) const {
    SCOPED_TRACE(recorded["name"]);
    const int world_size = recorded["world_size"];
    int checked = 0;
    const Report report = run({.gpus_per_node = 3}, [&] {
      ReferenceModel model(file, recorded);
      TrainerOptions options = quiet({.accelerator = GetParam(),
                                      .devices = world_size,
                                      .strategy = "ddp",
                                      .precision = 64,
                                      .max_epochs = recorded["epochs"],
                                      .accumulate_grad_batches = recorded.value("accumulate", 1),
                                      .gradient_clip_val = recorded.value("clip_norm", 0.0)});
      change(options);
      Trainer trainer(options);
      trainer.fit(model, loader_of(file, recorded));
      check(model, trainer.global_rank());
      ++checked;
    });
    EXPECT_THAT(report, AllOf(Completed(), HasEqualReplicas()));
    EXPECT_EQ(checked, world_size);
  }

  const json file = read_reference("training");
};

TEST_P(RecordedTraining, GivesPyTorchsLossesAndWeights) {
  for (const json& recorded : file["cases"]) {
    SCOPED_TRACE(recorded["name"]);
    run_case(
        recorded, [](TrainerOptions& /*options*/) {},
        [&](ReferenceModel& model, int rank) {
          EXPECT_THAT(model.losses, Near(recorded["loss"][rank]));
          EXPECT_THAT(model.rates, Near(recorded["lr"]));
          EXPECT_THAT(model.norms, Near(recorded["grad_norm"]));
          expect_tensors(model, recorded["final_weights"]);
          if (recorded.contains("zero"))
            EXPECT_EQ(json(model.owned), recorded["owned_parameters"][rank]);
          if (recorded.contains("final_buffers"))
            expect_tensors(model, recorded["final_buffers"][rank]);
        });
  }
}

TEST_P(RecordedTraining, SyncedBatchNormGivesTheOneProcessResult) {
  int compared = 0;
  for (const json& joined : file["cases"]) {
    for (const json& recorded : file["cases"]) {
      if (recorded["name"] != joined.value("equals_sync_batch_norm_of", "")) continue;
      ++compared;
      run_case(
          recorded, [](TrainerOptions& options) { options.sync_batchnorm = true; },
          [&](ReferenceModel& model, int rank) {
            EXPECT_THAT(model.losses, Near(joined["shard_loss"][rank]));
            expect_tensors(model, joined["final_weights"]);
            expect_tensors(model, joined["final_buffers"][0]);
          });
    }
  }
  EXPECT_EQ(compared, 2);
}

INSTANTIATE_TEST_SUITE_P(, RecordedTraining, Values("cpu", "gpu"),
                         [](const auto& each) { return std::string(each.param); });

/// Writes down every hook as the reference does.
template <typename Base>
class Noting : public Base {
 public:
  Noting(json& events, std::string target) : events_(events), target_(std::move(target)) {}

  void note(const std::string& hook, const json& index = nullptr) {
    constexpr std::array kPhases{"train", "sanity_check", "validate", "test", "predict"};
    const Job& job = this->job();
    events_.push_back({target_, hook, kPhases.at(static_cast<size_t>(job.phase())),
                       job.current_epoch(), job.global_step(), index});
  }

#define LOCKSTEP_NOTE(hook, ...) \
  void hook(__VA_ARGS__) override { note(#hook); }
#define LOCKSTEP_NOTE_LOOP(loop, ...)                                  \
  LOCKSTEP_NOTE(on_##loop##_start)                                     \
  LOCKSTEP_NOTE(on_##loop##_end)                                       \
  LOCKSTEP_NOTE(on_##loop##_epoch_start)                               \
  LOCKSTEP_NOTE(on_##loop##_epoch_end)                                 \
  void on_##loop##_batch_start(const Batch&, int64_t index) override { \
    note("on_" #loop "_batch_start", index);                           \
  }                                                                    \
  void on_##loop##_batch_end(__VA_ARGS__, int64_t index) override {    \
    note("on_" #loop "_batch_end", index);                             \
  }
  LOCKSTEP_NOTE(setup, Stage)
  LOCKSTEP_NOTE(teardown, Stage)
  LOCKSTEP_NOTE(on_fit_start)
  LOCKSTEP_NOTE(on_fit_end)
  LOCKSTEP_NOTE(on_sanity_check_start)
  LOCKSTEP_NOTE(on_sanity_check_end)
  LOCKSTEP_NOTE(on_before_zero_grad, torch::optim::Optimizer&)
  LOCKSTEP_NOTE(on_before_backward, const at::Tensor&)
  LOCKSTEP_NOTE(on_after_backward)
  LOCKSTEP_NOTE(on_before_optimizer_step, torch::optim::Optimizer&)
  LOCKSTEP_NOTE_LOOP(train, const at::Tensor&, const Batch&)
  LOCKSTEP_NOTE_LOOP(validation, const Batch&)
  LOCKSTEP_NOTE_LOOP(test, const Batch&)
  LOCKSTEP_NOTE_LOOP(predict, const Batch&, const Batch&)

 private:
  json& events_;
  std::string target_;
};

class NotingModule : public Noting<ToyModel> {
 public:
  NotingModule(json& events, const json& recorded) : Noting(events, "module"), recorded_(recorded) {
    automatic_optimization = !recorded["manual_optimization"].get<bool>();
  }

  LOCKSTEP_NOTE(prepare_data)
  // Lightning gives these to callbacks alone.
  void on_sanity_check_start() override {}
  void on_sanity_check_end() override {}

  at::Tensor training_step(const Batch& batch, int64_t index) override {
    note("training_step", index);
    at::Tensor value = loss(batch);
    if (automatic_optimization) return value;
    optimizer().zero_grad();
    manual_backward(value);
    manual_step(optimizer());
    return value;
  }
  void validation_step(const Batch& /*batch*/, int64_t index) override {
    note("validation_step", index);
  }
  void test_step(const Batch& /*batch*/, int64_t index) override { note("test_step", index); }
  Batch predict_step(const Batch& batch, int64_t index) override {
    note("predict_step", index);
    return batch;
  }
  Batch transfer_batch_to_device(const Batch& batch, at::Device /*device*/) override {
    note("transfer_batch_to_device");
    return batch;
  }

  Optimizers configure_optimizers() override {
    note("configure_optimizers");
    const auto optimizer = std::make_shared<torch::optim::SGD>(parameters(), 0.1);
    if (recorded_["scheduler"].is_null()) return optimizer;
    return {optimizer,
            std::make_shared<NotingScheduler>(optimizer, *this),
            {.interval = recorded_["scheduler"] == "step" ? Interval::kStep : Interval::kEpoch}};
  }

  std::optional<DataLoader> train_dataloader() override { return loader("train"); }
  DataLoaders val_dataloader() override { return loader("val"); }
  DataLoaders test_dataloader() override { return loader("test"); }
  DataLoaders predict_dataloader() override { return loader("predict"); }

 private:
  struct NotingScheduler : Scheduler {
    NotingScheduler(OptimizerPtr optimizer, NotingModule& owner)
        : Scheduler(std::move(optimizer)), module(owner) {}
    std::string name() const override { return "Noting"; }
    double next_lr(double current, double /*base*/) const override {
      module.note("lr_scheduler_step");
      return current;
    }
    NotingModule& module;
  };

  DataLoader loader(const std::string& split) {
    note(split + "_dataloader");
    return random_loader(recorded_["batches"][split], {});
  }

  const json& recorded_;
};

TEST(RecordedHooks, RunInLightningsOrder) {
  const std::set<std::string> not_offered{
      "backward",        "configure_callbacks",     "configure_gradient_clipping",
      "configure_model", "on_after_batch_transfer", "on_before_batch_transfer",
      "optimizer_step",  "optimizer_zero_grad"};
  const json file = read_reference("hooks");
  for (const json& recorded : file["cases"]) {
    json events;
    NotingModule model(events, recorded);
    const json& given = recorded["trainer"];
    Trainer trainer(quiet({.max_epochs = given.value("max_epochs", 1),
                           .accumulate_grad_batches = given.value("accumulate_grad_batches", 1),
                           .callbacks = {std::make_shared<Noting<Callback>>(events, "callback")}}));
    if (recorded["entry"] == "fit") trainer.fit(model);
    if (recorded["entry"] == "validate") trainer.validate(model);
    if (recorded["entry"] == "test") trainer.test(model);
    if (recorded["entry"] == "predict") trainer.predict(model);

    json expected;
    for (const json& event : recorded["events"]) {
      const auto hook = event[1].get<std::string>();
      if (not_offered.contains(hook) || hook.find("_model_") != std::string::npos) continue;
      expected.push_back(event);
      // The one difference: only its loaders tell whether there is a sanity check to announce.
      if (hook == "val_dataloader" && event[2] == "sanity_check") {
        std::swap(expected.back(), expected[expected.size() - 2]);
      }
    }
    ASSERT_GT(expected.size(), 10);
    ASSERT_EQ(events.size(), expected.size()) << recorded["name"] << json::diff(events, expected);
    for (size_t i = 0; i < events.size(); ++i) {
      if (expected[i][2].is_null())
        events[i][2] = nullptr;  // Lightning has left its stage by then.
      ASSERT_EQ(events[i], expected[i]) << recorded["name"] << ", event " << i;
    }
  }
}

}  // namespace
}  // namespace lockstep::test
