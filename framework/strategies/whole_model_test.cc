// Code that takes the model and its gradients to be whole on every rank: it is right, or it is
// told.

#include "lockstep/testing/internal/awkward_parts.h"
#include "lockstep/testing/internal/support.h"

namespace lockstep::test {
namespace {

StrategyOptions stage(int number) { return {.name = "zero", .stage = number}; }

/// Two layers of one weight each, which multiply the two columns of "x".
struct TwoWeights : Scripted {
  struct Scale : nn::Module {
    explicit Scale(int64_t index) : column(index) {}
    at::Tensor forward(const at::Tensor& x) {
      return x * at::one_hot(at::tensor(column), 2).to(x.options()).mul(weight - 1).add(1);
    }
    int64_t column;
    at::Tensor weight = register_parameter("weight", torch::zeros({1}));
  };
  TwoWeights() : Scripted(Sequential(std::make_shared<Scale>(0), std::make_shared<Scale>(1))) {
    train = [this](const Batch& batch, int64_t) { return net().forward(batch["x"]).sum(1).mean(); };
    configure = [this] { return Optimizers(torch::optim::SGD(parameters(), 1)); };
  }
  std::shared_ptr<Module> replicate() const override { return std::make_shared<TwoWeights>(); }
};

/// One step, in which the gradient is (3, 4).
Report step_with(const StrategyOptions& strategy, const HookFunctions& hooks,
                 const Choice<Precision>& precision = 32) {
  return run({.gpus_per_node = strategy.name == "single" ? 1 : 2}, [&] {
    TwoWeights model;
    const at::Tensor x = at::tensor({3.0F, 4.0F}).expand({4, 2});
    Trainer(quiet({.strategy = strategy,
                   .precision = precision,
                   .max_steps = 1,
                   .callbacks = {callback(hooks)}}))
        .fit(model, DataLoader(Batch{{"x", x}}, {.batch_size = 2}));
  });
}

std::vector<at::Tensor> stepped_by(Job& job) {
  return parameters_of(*job.optimizers().optimizers()[0]);
}

TEST(GradientNorm, IsTheWholeOneUnderEveryStrategyAndWithoutTheLossScale) {
  for (const StrategyOptions& strategy : {StrategyOptions{.name = "single"},
                                          {.name = "ddp"},
                                          {.name = "dp"},
                                          {.name = "pipeline"},
                                          stage(1),
                                          stage(2),
                                          stage(3)}) {
    const auto log_as = [](const char* key) {
      return [key](Job& job) { job.module().log(key, job.gradient_norm()); };
    };
    const Report report = step_with(strategy,
                                    {.on_after_backward = log_as("backward"),
                                     .on_before_optimizer_step = log_as("step"),
                                     .on_train_batch_end = log_as("end")},
                                    strategy.name == "pipeline" ? "32" : "16-mixed");
    EXPECT_THAT(report.metrics, AllOf(SizeIs(3), Each(Pair(_, DoubleNear(5, 1e-5))))) << report;
    EXPECT_THAT(report.findings, IsEmpty());
  }
}

TEST(GradientNorm, IsRefusedWhileGradientsAccumulate) {
  ToyModel model;
  const auto reader = callback({.on_after_backward = [](Job& job) { job.gradient_norm(); }});
  Trainer trainer(quiet({.accumulate_grad_batches = 2, .callbacks = {reader}}));
  EXPECT_THAT([&] { trainer.fit(model); }, Refuses<Error>("on_before_optimizer_step"));
}

TEST(ClippingInAHook, UsesTheWholeNormOrIsToldOfGradientClipVal) {
  for (const bool of_optimizer : {false, true}) {
    const HookFunctions::Function clip = [&](Job& job) {
      nn::utils::clip_grad_norm_(of_optimizer ? stepped_by(job) : job.module().parameters(), 1);
      job.communicator().barrier();  // It comes too late to put the norm right.
    };
    for (const HookFunctions& hooks :
         {HookFunctions{.on_after_backward = clip}, {.on_before_optimizer_step = clip}}) {
      const Report whole = step_with({.name = "ddp"}, hooks);
      EXPECT_LT(distance(weights_of(whole), at::tensor({-0.6, -0.8})), 1e-5);
      EXPECT_THAT(whole.findings, IsEmpty());
      for (const StrategyOptions& strategy : {stage(1), stage(2), stage(3), {.name = "pipeline"}}) {
        EXPECT_THAT(step_with(strategy, hooks),
                    AllOf(Completed(), HasFinding("partial_gradients",
                                                  Says("gradient_clip_val", "gradient_norm()"))));
      }
    }
  }
}

TEST(ClippingInAHook, ByValueOrWithACollectiveOfItsOwnIsNoMistake) {
  const auto by_value = [](Job& job) { nn::utils::clip_grad_value_(stepped_by(job), 3.5); };
  const auto by_hand = [](Job& job) {
    const at::Tensor squares = squared_gradient_norm(stepped_by(job)).to(job.device());
    job.communicator().all_reduce(squares);
    clip_gradient_norm(stepped_by(job), squares.sqrt(), 1);
  };
  for (const StrategyOptions& strategy : {stage(2), {.name = "pipeline"}}) {
    const Report clamped = step_with(strategy, {.on_before_optimizer_step = by_value});
    EXPECT_LT(distance(weights_of(clamped), at::tensor({-3.0, -3.5})), 1e-5);
    EXPECT_THAT(clamped.findings, IsEmpty());
    const Report scaled = step_with(strategy, {.on_before_optimizer_step = by_hand});
    EXPECT_LT(distance(weights_of(scaled), at::tensor({-0.6, -0.8})), 1e-5);
    EXPECT_THAT(scaled.findings, IsEmpty());
  }
}

TEST(ChangingEachGradientInAHook, WorksInPlaceOrByReplacingIt) {
  const auto fit = [](const StrategyOptions& strategy, bool in_place) {
    return run({.gpus_per_node = 2}, [&] {
      seed_everything(0);
      ToyModel model(Sequential(nn::Linear(32, 4), nn::Linear(4, 2)));
      const auto halve = callback({.on_before_optimizer_step = [&](Job& job) {
        for (const at::Tensor& each : stepped_by(job)) {
          if (!each.grad().defined()) continue;
          const at::Tensor half = torch::full_like(each, 0.5).detach();
          each.mutable_grad() = in_place ? each.grad().mul_(half) : each.grad() * half;
        }
      }});
      Trainer(quiet({.strategy = strategy, .precision = 64, .max_steps = 2, .callbacks = {halve}}))
          .fit(model, random_loader(8, {.batch_size = strategy.name == "pipeline" ? 4 : 2}));
    });
  };
  const at::Tensor whole = weights_of(fit({.name = "ddp"}, true));
  for (const StrategyOptions& strategy : {stage(2), {.name = "pipeline"}}) {
    for (const bool in_place : {true, false}) {
      const Report report = fit(strategy, in_place);
      ASSERT_THAT(report, AllOf(Completed(), Field(&Report::findings, IsEmpty())));
      EXPECT_LT(distance(weights_of(report), whole), 1e-12);
    }
  }
}

TEST(ClippingInAManualStep, IsToldTooAndAPlainBackwardPassStillAccumulates) {
  const auto fit = [](bool clips) {
    return run({.gpus_per_node = 2}, [&] {
      TwoWeights model;
      model.automatic_optimization = false;
      model.train = [&, loss = model.train](const Batch& batch, int64_t index) {
        model.manual_backward(loss(batch, index));
        if (clips) nn::utils::clip_grad_norm_(model.parameters(), 1);
        loss(batch, index).backward();
        model.manual_backward(loss(batch, index));
        model.manual_step(model.optimizer());
        return at::Tensor();
      };
      Trainer(quiet({.strategy = "zero", .max_steps = 1}))
          .fit(model, DataLoader(Batch{{"x", at::tensor({3.0F, 4.0F}).expand({2, 2})}}));
    });
  };
  EXPECT_THAT(fit(true), HasFinding("partial_gradients"));
  const Report plain = fit(false);
  EXPECT_THAT(plain.findings, IsEmpty());
  EXPECT_LT(distance(weights_of(plain), at::tensor({-9.0, -12.0})), 1e-5);
}

/// `steps` of a model that `arrange` has changed, on two GPUs unless the strategy is "single".
Report fit_arranged(const StrategyOptions& strategy, const std::function<void(Scripted&)>& arrange,
                    int64_t steps = 3) {
  const int devices = strategy.name == "single" ? 1 : 2;
  return run({.gpus_per_node = devices}, [&] {
    seed_everything(0);
    Scripted model(
        Sequential(nn::Linear(32, 4), nn::Linear(4, 4), nn::Linear(4, 4), nn::Linear(4, 2)));
    arrange(model);
    const int shards = strategy.name == "pipeline" ? 1 : devices;
    Trainer(quiet({.strategy = strategy, .precision = 64, .max_steps = steps}))
        .fit(model, random_loader(16, {.batch_size = 4 / shards}));
  });
}

nn::LinearImpl& linear(Scripted& model, size_t index) {
  return *model.net()[index].as<nn::Linear>();
}

void expect_as_alone(const StrategyOptions& strategy,
                     const std::function<void(Scripted&)>& arrange) {
  const Report report = fit_arranged(strategy, arrange);
  ASSERT_THAT(report, Completed());
  EXPECT_LT(distance(weights_of(report), weights_of(fit_arranged({.name = "single"}, arrange))),
            1e-12);
}

TEST(DerivedOptimizer, SeesWholeTensorsUnderZero) {
  struct ByNorm : torch::optim::Adam {
    using Adam::Adam;
    at::Tensor step(LossClosure /*closure*/) override {
      const at::NoGradGuard no_grad;
      for (at::Tensor& each : parameters_of(*this)) each -= 0.1 * each.norm() * each.grad();
      return {};
    }
  };
  struct Renamed : torch::optim::Adam {
    using Adam::Adam;
  };
  const Report report = run({.gpus_per_node = 2}, [] {
    Scripted model{Sequential()};
    const at::Tensor weight = model.register_parameter("weight", at::tensor({3.0F, 4.0F}));
    model.train = [&](const Batch&, int64_t) { return weight.sum(); };
    model.configure = [&] { return Optimizers(std::make_shared<ByNorm>(model.parameters())); };
    Trainer(quiet({.strategy = stage(1), .max_steps = 1})).fit(model);
  });
  EXPECT_THAT(report, HasFinding("optimizer_not_sharded", HasSubstr("ByNorm")));
  EXPECT_LT(distance(weights_of(report), at::tensor({2.5, 3.5})), 1e-6);

  const auto renamed = [](Scripted& model) {
    model.configure = [&] { return Optimizers(Renamed(model.parameters())); };
  };
  EXPECT_THAT(fit_arranged(stage(3), renamed).findings, IsEmpty());
}

TEST(ThawedForTheOptimizer, TrainsUnderZeroThree) {
  expect_as_alone(stage(3), [](Scripted& model) {
    linear(model, 0).weight.set_requires_grad(false);
    model.configure = [&] {
      linear(model, 0).weight.set_requires_grad(true);
      return Optimizers(torch::optim::SGD(model.parameters(), 0.1));
    };
  });
}

TEST(AParameterGroupThatIsAddedLater, IsRefusedUnderZero) {
  const auto add_later = [](Scripted& model) {
    model.configure = [&] {
      return Optimizers(torch::optim::SGD(linear(model, 3).parameters(), 0.1));
    };
    model.train = [&](const Batch& batch, int64_t index) {
      if (index == 1) model.optimizer().add_param_group(linear(model, 0).parameters());
      return model.loss(batch);
    };
  };
  expect_as_alone({.name = "ddp"}, add_later);
  EXPECT_THAT(fit_arranged(stage(2), add_later),
              EndedIn(Outcome::kMisconfigured, Says("SGD", "from the start")));
}

TEST(ALayerWithTwoNames, IsSteppedOnceOrRefusedInTwoGroups) {
  const auto twice = [](Scripted& model) {
    model.register_module("again", model.net().children()[0]);
  };
  const at::Tensor once = weights_of(fit_arranged({.name = "single"}, [](Scripted&) {}));
  for (const StrategyOptions& strategy :
       {StrategyOptions{.name = "single"}, {.name = "ddp"}, stage(3)}) {
    EXPECT_LT(distance(weights_of(fit_arranged(strategy, twice)).narrow(0, 0, once.numel()), once),
              1e-12);
  }
  const auto in_two_groups = [](Scripted& model) {
    model.configure = [&] {
      torch::optim::SGD sgd(model.parameters(), 0.1);
      sgd.add_param_group(linear(model, 1).parameters());
      return Optimizers(std::move(sgd));
    };
  };
  EXPECT_THAT(fit_arranged({.name = "single"}, in_two_groups),
              EndedIn(Outcome::kMisconfigured, Says("net.1.weight", "groups 0 and 1")));
}

TEST(TiedBySetData, StaysTiedOrIsRefusedWithBothNames) {
  const auto tie = [](Scripted& model) {
    linear(model, 2).weight.set_data(linear(model, 1).weight);
  };
  const auto tie_transposed = [](Scripted& model) {
    linear(model, 2).weight.set_data(linear(model, 1).weight.t());
  };
  for (const StrategyOptions& strategy : {StrategyOptions{.name = "ddp"}, stage(2), stage(3)}) {
    const Report report = fit_arranged(strategy, tie);
    EXPECT_TRUE(report.weights.at(2).second.equal(report.weights.at(4).second));
  }
  const Report transposed = fit_arranged({.name = "ddp"}, tie_transposed);
  EXPECT_TRUE(transposed.weights.at(2).second.equal(transposed.weights.at(4).second.t()));
  const auto refused = EndedIn(Outcome::kMisconfigured, Says("net.1.weight and net.2.weight"));
  EXPECT_THAT(fit_arranged(stage(1), tie_transposed), refused);
  EXPECT_THAT(fit_arranged({.name = "pipeline"}, tie), refused);
  expect_as_alone(stage(3), [](Scripted& model) {  // Columns of one matrix share no element.
    const auto halves = torch::randn({4, 8}).chunk(2, 1);
    for (const int i : {0, 1}) linear(model, 1 + i).weight.set_data(halves[i]);
  });
}

TEST(TiedBySetData, IsNoticedInConfigureOptimizersAndLeavesBuffersAlone) {
  const auto tie_late = [](Scripted& model) {
    model.configure = [&] {
      linear(model, 2).weight.set_data(linear(model, 1).weight);
      return model.ToyModel::configure_optimizers();
    };
  };
  const auto one_mask = [](Scripted& model) {
    const at::Tensor mask = torch::ones({4, 4});
    for (const int i : {0, 3}) model.net()[i].register_buffer("mask", mask.slice(0, i));
  };
  for (const StrategyOptions& strategy : {stage(3), {.name = "pipeline"}}) {
    EXPECT_THAT(fit_arranged(strategy, tie_late),
                EndedIn(Outcome::kMisconfigured, Says("net.1.weight and net.2.weight")));
    expect_as_alone(strategy, one_mask);
  }
}

TEST(UnregisteredParameter, IsRefusedOnSeveralDevicesAndWarnedOfOnOne) {
  const auto stray = [](Scripted& model) {
    model.configure = [&] {
      std::vector<at::Tensor> all = model.parameters();
      all.push_back(torch::ones({5}).requires_grad_());
      return Optimizers(torch::optim::SGD(all, 0.1));
    };
  };
  for (const StrategyOptions& strategy :
       {StrategyOptions{.name = "ddp"}, {.name = "pipeline"}, stage(2)}) {
    EXPECT_THAT(fit_arranged(strategy, stray),
                EndedIn(Outcome::kMisconfigured, Says("Tensor 8", "[5]", "register_module")));
  }
  EXPECT_THAT(fit_arranged({.name = "single"}, stray),
              AllOf(Completed(), HasFinding("unregistered_parameter", HasSubstr("no checkpoint"))));
}

TEST(ASecondGradientInOneBackwardPass, CountsInThatStepOrIsRefusedByName) {
  for (const StrategyOptions& strategy :
       {StrategyOptions{.name = "single"}, {.name = "ddp"}, stage(1), stage(2)}) {
    const Report report = run({.gpus_per_node = strategy.name == "single" ? 1 : 2}, [&] {
      Scripted model{Sequential()};
      const at::Tensor weight = model.register_parameter("weight", torch::ones({1}));
      const Segment scale = [&](const at::Tensor& x) { return x * weight; };
      model.train = [&](const Batch&, int64_t) {
        return recomputed(scale, recomputed(scale, torch::ones_like(weight))).sum();
      };
      Trainer(quiet({.strategy = strategy, .max_steps = 1})).fit(model);
    });
    if (strategy.name == "ddp") {
      EXPECT_THAT(report, EndedIn(Outcome::kMisconfigured, HasSubstr("weight gets a gradient")));
      continue;
    }
    ASSERT_THAT(report, Completed());
    EXPECT_NEAR(weights_of(report).item<double>(), 1 - 0.1 * 2, 1e-6);
  }
}

TEST(AParameterOnAnotherRank, IsRefusedInALossOrAnEvaluationAndLeavesTheModuleAsItWas) {
  for (const StrategyOptions& strategy : {stage(3), {.name = "pipeline"}}) {
    const Report report = run({.gpus_per_node = 2}, [&] {
      Scripted model(Sequential(nn::Linear(32, 4), nn::Linear(4, 2)));
      const at::Tensor before = flat(model.parameters());
      model.train = [&](const Batch& batch, int64_t) {
        return linear(model, 1).forward(linear(model, 0).forward(batch["inputs"])).sum();
      };
      model.validate = [&](const Batch& batch, int64_t index) { model.train(batch, index); };
      const auto refused = Refuses("uses net.", "outside the Sequential's forward pass");
      Trainer trainer(quiet({.strategy = strategy}));
      EXPECT_THAT([&] { trainer.fit(model); }, refused);
      EXPECT_THAT([&] { trainer.validate(model, random_loader(4)); }, refused);
      EXPECT_TRUE(flat(model.parameters()).equal(before));
    });
    EXPECT_THAT(report, Completed());
  }
}

TEST(AParameterOnAnotherRank, IsWarnedOfInAHookUnlessOnlyItsShapeIsUsed) {
  const auto read = [](Job& job) { job.module().parameters()[0].norm(); };
  const auto measure = [](Job& job) {
    torch::zeros_like(job.module().parameters()[0].view({1, 1}));
  };
  EXPECT_THAT(step_with(stage(3), {.on_train_batch_end = read}),
              AllOf(Completed(), HasFinding("parameter_elsewhere", HasSubstr("net.0.weight"))));
  EXPECT_THAT(step_with(stage(3), {.on_train_batch_end = measure}).findings, IsEmpty());
}

TEST(ALayerThatHandsOnItsInput, TrainsUnderZeroThree) {
  struct Dropped : nn::Module {
    at::Tensor forward(at::Tensor x) { return x; }
    nn::Linear inner = register_module("inner", nn::Linear(2, 2));
  };
  expect_as_alone({.name = "zero", .find_unused_parameters = true, .stage = 3},
                  [](Scripted& model) { model.net().push_back(std::make_shared<Dropped>()); });
}

TEST(SchedulerAfterAnOverflow, WaitsForTheFirstRealStep) {
  const Report report = run({.gpus_per_node = 2}, [] {
    Scripted model;
    model.train = [&](const Batch& batch, int64_t index) {
      model.log("rate" + std::to_string(index),
                model.optimizer().param_groups()[0].options().get_lr());
      return model.loss(batch) * (index < 2 ? 1e8 : 1e-2);
    };
    model.configure = [&] {
      const auto sgd = std::make_shared<torch::optim::SGD>(model.parameters(), 1);
      return Optimizers(sgd, std::make_shared<ExponentialLR>(sgd, ExponentialLROptions{0.5}),
                        {.interval = Interval::kStep});
    };
    Trainer(quiet({.strategy = "ddp", .precision = "16-mixed", .max_steps = 4})).fit(model);
  });
  EXPECT_THAT(report.metrics, ElementsAre(Pair(_, 1), Pair(_, 1), Pair(_, 1), Pair("rate3", 0.5)));
}

TEST(SyncBatchNorm, WithOneSampleOnEachRankMatchesOneProcess) {
  const auto fit = [](int devices) {
    return run({.gpus_per_node = devices}, [&] {
      seed_everything(0);
      const nn::BatchNorm1d frozen_by_the_step(4);
      Scripted model(Sequential(nn::Linear(32, 4), nn::BatchNorm1d(4), nn::Tanh(),
                                nn::BatchNorm1d(nn::BatchNormOptions(4).momentum(std::nullopt)),
                                nn::Tanh(),
                                nn::BatchNorm1d(nn::BatchNormOptions(4).track_running_stats(false)),
                                frozen_by_the_step, nn::Linear(4, 2)));
      model.train = [&](const Batch& batch, int64_t) {
        frozen_by_the_step.ptr()->eval();
        return model.loss(batch);
      };
      Trainer(quiet({.strategy = "ddp", .precision = 64, .max_steps = 3, .sync_batchnorm = true}))
          .fit(model, random_loader(12, {.batch_size = 4 / devices}));
      EXPECT_TRUE(model.net()[1].is_training());
      EXPECT_FALSE(frozen_by_the_step->is_training());
    });
  };
  const Report report = fit(4);
  ASSERT_THAT(report, Completed());
  EXPECT_LT(distance(weights_of(report), weights_of(fit(1))), 1e-9);
}

TEST(HasEqualReplicas, FailsUnderZeroThreeIfARankEndsWithOtherWeights) {
  const auto spoil = [](Scripted& model) {
    const at::Tensor kept_whole = model.register_parameter("frozen", torch::ones({2}), false);
    model.train = [&, kept_whole](const Batch& batch, int64_t) {
      kept_whole.add_(model.job().global_rank());
      return model.loss(batch);
    };
  };
  const Report unchecked = run({.gpus_per_node = 2, .checks = false}, [&] {
    Scripted model;
    spoil(model);
    Trainer(quiet({.strategy = stage(3), .max_steps = 1})).fit(model);
  });
  EXPECT_THAT(unchecked, AllOf(Completed(), Not(HasEqualReplicas())));
  EXPECT_THAT(fit_arranged(stage(3), spoil), EndedIn(Outcome::kDiverged, HasSubstr("frozen")));
}

TEST(AUsersStrategy, StatesItsNeedsAndRefusesWhatItCannotDo) {
  struct Pairs : DdpStrategy {
    StrategyKind kind() const override {
      return {.name = "pairs",
              .launching = Launching::kRelaunch,
              .own_needs = StrategyNeeds{.process_group = true, .full_precision = true}};
    }
    void check(const Plan& plan) const override {
      if (plan.placement.world_size % 2 != 0) throw MisconfigurationError("Pairs needs pairs.");
    }
  };
  const auto fit = [](int devices, const char* precision) {
    return run({.gpus_per_node = devices}, [&] {
      ToyModel model;
      Trainer(
          quiet({.strategy = std::make_shared<Pairs>(), .precision = precision, .max_steps = 2}))
          .fit(model);
    });
  };
  EXPECT_THAT(fit(2, "32"), AllOf(Completed(), HasEqualReplicas(), Field(&Report::world_size, 2)));
  EXPECT_THAT(fit(3, "32"), EndedIn(Outcome::kMisconfigured, HasSubstr("needs pairs")));
  EXPECT_THAT(fit(2, "16-mixed"), EndedIn(Outcome::kMisconfigured, Says("pairs", "16-bit")));
}

TEST(PendingCollective, SeveralAreUnderWayAtOnce) {
  const Report report = run_ranks({.world_size = 2}, [](const Communicator& ranks) {
    const at::Tensor own = at::tensor({1.0, 2.0}) * (ranks.rank() + 1);
    const at::Tensor sum = own.clone();
    const at::Tensor second = own.clone();
    const at::Tensor all = at::empty({2, 2}, at::kDouble);
    const at::Tensor part = at::empty({1}, at::kDouble);
    std::array pending{ranks.start_all_reduce(sum), ranks.start_broadcast(second, 1),
                       ranks.start_all_gather(all, own), ranks.start_reduce_scatter(part, own)};
    std::for_each(pending.rbegin(), pending.rend(), [](PendingCollective& each) { each.wait(); });
    EXPECT_TRUE(flat({sum, second, all}).equal(at::tensor({3., 6., 2., 4., 1., 2., 2., 4.})));
    EXPECT_EQ(part.item<double>(), 3 * (ranks.rank() + 1));
  });
  EXPECT_THAT(report, Completed());
}

}  // namespace
}  // namespace lockstep::test
