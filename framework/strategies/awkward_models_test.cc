// Draws an awkward model, an optimizer, a precision, a strategy and a kill, and demands the weights
// of a plain LibTorch loop, or a refusal. LOCKSTEP_TRIALS sets the number of seeds.

#include <random>

#include "lockstep/framework/internal/text.h"
#include "lockstep/testing/internal/awkward_parts.h"
#include "lockstep/testing/internal/support.h"

namespace lockstep::test {
namespace {

constexpr int64_t kWidth = 4;
constexpr int64_t kWholeBatch = 12;
constexpr int64_t kDrawnSteps = 4;
constexpr int64_t kOverflowStep = 1;

enum class Quirk {
  kTied,         // Two layers register one tensor.
  kSharedLayer,  // One layer stands twice in the Sequential.
  kSecondName,   // A layer is also registered outside it.
  kSetData,
  kSetDataTransposed,
  kFrozen,
  kThawedForTheOptimizer,
  kThawedOnTheWay,
  kFrozenForAWhile,
  kUnused,
  kSkipped,
  kSkippedOnOddSteps,
  kCalledTwice,
  kRecomputed,
  kOwnLoop,
  kHeadOutside,
  kCount,
};

enum class Stepper { kSgd, kAdamW, kAdagrad, kRmsProp, kLamb, kTwoThatOverlap, kCount };

struct Draw {
  explicit Draw(uint64_t number) : seed(number) {
    std::mt19937_64 random(seed);
    const auto below = [&](auto count) {
      return static_cast<int>(random() % static_cast<int>(count));
    };
    for (int left = below(4); left > 0; --left) quirks.emplace(Quirk{below(Quirk::kCount)});
    first = below(4);
    second = (first + 1 + below(3)) % 4;
    stepper = Stepper{below(Stepper::kCount)};
    precision = std::array{"64", "64", "32", "bf16-mixed", "16-mixed"}[below(5)];
    accumulate = 1 + below(2);
    clip = below(2) * 0.2;
    devices = shards = 2 + below(2);
    const int layout = below(13);
    strategy.name = std::array{"single",
                               "ddp",
                               "ddp_spawn",
                               "ddp",
                               "zero",
                               "zero",
                               "zero",
                               "zero",
                               "dp",
                               "pipeline",
                               "pipeline",
                               "ddp2",
                               "ddp_sharded_spawn"}[layout];
    zero_redundancy = layout == 3;
    if (strategy.name == "zero") strategy.stage = std::min(layout - 3, 3);
    if (layout == 0) devices = 1;
    if (layout == 0 || layout == 8 || layout == 9) shards = 1;
    if (strategy.name == "pipeline") strategy.microbatches = 1 + below(3);
    if (layout == 10) strategy.balance = {2, 2};
    if (layout == 10) devices = 4;
    if (layout == 11) nodes = 2;
    if (layout == 10 || layout == 11) shards = 2;
    strategy.find_unused_parameters = below(4) > 0;
    strategy.bucket_cap_mb = below(2) == 0 ? 25 : 1e-5;
    kill_step = below(2 * kDrawnSteps);
  }

  bool has(Quirk quirk) const { return quirks.contains(quirk); }
  bool has_any(std::initializer_list<Quirk> some) const {
    return std::ranges::any_of(some, [&](Quirk quirk) { return has(quirk); });
  }

  /// Whether the manual allows a refusal.
  bool may_be_refused() const {
    using enum Quirk;
    const bool zero = strategy.stage || strategy.name == "ddp_sharded_spawn";
    if (strategy.name == "single") return false;
    if (strategy.name == "pipeline" &&
        (precision.ends_with("mixed") ||
         has_any({kTied, kSharedLayer, kSecondName, kSetData, kSetDataTransposed, kCalledTwice,
                  kOwnLoop, kHeadOutside}))) {
      return true;
    }
    return has(kThawedOnTheWay) || (has(kOwnLoop) && strategy.stage == 3) ||
           (has(kRecomputed) && !zero) || (has(kSetDataTransposed) && (zero || zero_redundancy)) ||
           (has(kSetData) && zero_redundancy) ||
           (!strategy.find_unused_parameters &&
            has_any({kFrozenForAWhile, kUnused, kSkipped, kSkippedOnOddSteps}));
  }

  bool scales_loss() const { return precision == "16-mixed"; }

  std::string describe() const {
    std::vector<int> numbers;
    numbers.reserve(quirks.size());
    for (const Quirk quirk : quirks) numbers.push_back(static_cast<int>(quirk));
    return fmt::format(
        "seed {}: {}{} on {}, find_unused {}, quirks {} of layers {} and {}, stepper {}, "
        "precision {}, accumulate {}, kill at {}",
        seed, strategy.name, strategy.stage.value_or(0), devices, strategy.find_unused_parameters,
        numbers, first, second, static_cast<int>(stepper), precision, accumulate, kill_step);
  }

  uint64_t seed;
  std::set<Quirk> quirks;
  int first, second;  // The layers that have them.
  Stepper stepper;
  std::string precision;
  int64_t accumulate;
  double clip;
  StrategyOptions strategy;
  bool zero_redundancy;
  int nodes = 1;
  int devices, shards;
  int64_t kill_step;
};

struct AwkwardLayer : nn::Module {
  explicit AwkwardLayer(const at::Tensor& given)
      : weight(register_parameter("weight",
                                  given.defined() ? given : torch::randn({kWidth, kWidth}) / 2)) {}
  at::Tensor forward(const at::Tensor& x) {
    return skipped ? x : x + at::linear(x, weight, bias).tanh();
  }
  at::Tensor weight;
  at::Tensor bias = register_parameter("bias", torch::randn({kWidth}) / 2);
  bool skipped = false;
};

class AwkwardModel : public Module {
 public:
  explicit AwkwardModel(const Draw& draw) : draw_(draw) {
    const auto [early, late] = std::minmax(draw.first, draw.second);
    for (int i = 0; i < 4; ++i) {
      const bool tied = i == late && draw.has(Quirk::kTied);
      layers_.push_back(
          i == late && draw.has(Quirk::kSharedLayer)
              ? layers_[early]
              : std::make_shared<AwkwardLayer>(tied ? layers_[early]->weight : at::Tensor()));
      net_->push_back(layers_.back());
    }
    if (draw.has(Quirk::kSecondName)) register_module("again", layers_[draw.first]);
    if (draw.has(Quirk::kSetData)) other().weight.set_data(one().weight.detach());
    if (draw.has(Quirk::kSetDataTransposed)) other().weight.set_data(one().weight.detach().t());
    if (draw.has(Quirk::kUnused)) other().register_parameter("spare", torch::ones({3}));
    if (draw.has(Quirk::kHeadOutside)) head_ = register_module("head", nn::Linear(kWidth, kWidth));
    if (draw.has(Quirk::kFrozen)) other().bias.set_requires_grad(false);
    if (draw.has(Quirk::kThawedForTheOptimizer) || draw.has(Quirk::kThawedOnTheWay)) {
      one().weight.set_requires_grad(false);
    }
  }

  void prepare_step(int64_t step) {
    if (draw_.has(Quirk::kThawedOnTheWay) && step >= 2) one().weight.set_requires_grad(true);
    if (draw_.has(Quirk::kFrozenForAWhile) && !one().bias.is_same(other().bias)) {
      one().bias.set_requires_grad(step >= 2);
    }
  }

  at::Tensor loss(const Batch& batch, int64_t step) {
    one().skipped =
        draw_.has(Quirk::kSkipped) || (draw_.has(Quirk::kSkippedOnOddSteps) && step % 2 == 1);
    at::Tensor x = batch["inputs"];
    for (int left = draw_.has(Quirk::kCalledTwice) ? 2 : 1; left > 0; --left) {
      x = draw_.has(Quirk::kRecomputed)
              ? recomputed([this](const at::Tensor& in) { return body(in); }, x)
              : body(x);
    }
    const at::Tensor mean = at::mse_loss(head_ ? head_(x) : x, batch["targets"]);
    return draw_.scales_loss() && step == kOverflowStep ? mean * INFINITY : mean;
  }

  Optimizers make_optimizers(const std::vector<at::Tensor>& trained, bool in_trainer) {
    if (draw_.has(Quirk::kThawedForTheOptimizer)) one().weight.set_requires_grad(true);
    OptimizerPtr optimizer = make_stepper(trained);
    if (in_trainer && draw_.zero_redundancy) {
      optimizer = std::make_shared<ZeroRedundancyOptimizer>(optimizer, job().communicator());
    }
    Optimizers all(optimizer, std::make_shared<ExponentialLR>(optimizer, ExponentialLROptions{0.7}),
                   {.interval = Interval::kStep});
    if (draw_.stepper == Stepper::kTwoThatOverlap) {
      all.add(std::make_shared<torch::optim::SGD>(std::vector{other().weight}, 0.05));
    }
    return all;
  }

  at::Tensor training_step(const Batch& batch, int64_t /*index*/) override {
    return loss(batch, job().global_step());
  }
  Optimizers configure_optimizers() override { return make_optimizers(parameters(), true); }
  void on_train_start() override { prepare_step(job().global_step()); }
  void on_train_batch_end(const at::Tensor&, const Batch&, int64_t) override { on_train_start(); }
  std::shared_ptr<Module> replicate() const override {
    return std::make_shared<AwkwardModel>(draw_);
  }

 private:
  AwkwardLayer& one() { return *layers_[draw_.first]; }
  AwkwardLayer& other() { return *layers_[draw_.second]; }

  at::Tensor body(at::Tensor x) {
    if (!draw_.has(Quirk::kOwnLoop)) return net_->forward(x);
    for (const auto& layer : layers_) x = layer->forward(x);
    return x;
  }

  // A large epsilon keeps a gradient that is nearly 0 from turning rounding into a whole step.
  OptimizerPtr make_stepper(const std::vector<at::Tensor>& trained) const {
    using namespace torch::optim;
    switch (draw_.stepper) {
      case Stepper::kAdamW:
        return std::make_shared<AdamW>(trained, AdamWOptions(0.1).eps(0.05).weight_decay(0.3));
      case Stepper::kAdagrad:
        return std::make_shared<Adagrad>(trained, AdagradOptions(0.1).eps(0.05));
      case Stepper::kRmsProp:
        return std::make_shared<RMSprop>(trained, RMSpropOptions(0.03).eps(0.05).momentum(0.5));
      case Stepper::kLamb:
        return std::make_shared<Lamb>(trained, AdamOptions(0.1).eps(0.05));
      default:
        return std::make_shared<SGD>(trained, SGDOptions(0.1).momentum(0.5).weight_decay(0.2));
    }
  }

  const Draw& draw_;
  std::shared_ptr<Sequential> net_ = register_module("net", std::make_shared<Sequential>());
  std::vector<std::shared_ptr<AwkwardLayer>> layers_;
  nn::Linear head_ = nullptr;
};

Batch data_of(const Draw& draw) {
  return random_data({.samples = kDrawnSteps * draw.accumulate * kWholeBatch,
                      .inputs = kWidth,
                      .outputs = kWidth,
                      .seed = draw.seed});
}

/// On the CPU, in float64 from the start, with no Trainer and nothing to move or convert.
at::Tensor weights_by_hand(const Draw& draw) {
  torch::manual_seed(draw.seed);
  AwkwardModel model(draw);
  std::vector<at::Tensor> each_once;
  std::map<const void*, at::Tensor> doubled;
  for (const at::Tensor& each : model.parameters()) {
    if (each.scalar_type() == at::kDouble) continue;
    each_once.push_back(each);
    const at::Tensor memory = each.detach().as_strided({each.numel()}, {1}).to(at::kDouble);
    each.set_data(doubled.emplace(each.storage().unsafeGetStorageImpl(), memory)
                      .first->second.as_strided(each.sizes(), each.strides()));
  }
  const Optimizers optimizers = model.make_optimizers(each_once, false);
  const Batch data = data_of(draw);
  for (int64_t step = 0; step < kDrawnSteps; ++step) {
    if (draw.scales_loss() && step == kOverflowStep) continue;
    model.prepare_step(step);
    model.zero_grad();
    for (int64_t i = step * draw.accumulate; i < (step + 1) * draw.accumulate; ++i) {
      const Batch batch = data.map([&](const at::Tensor& all) {
        return all.narrow(0, i * kWholeBatch, kWholeBatch).to(at::kDouble);
      });
      (model.loss(batch, step) / draw.accumulate).backward();
    }
    for (const OptimizerPtr& optimizer : optimizers.optimizers()) {
      if (draw.clip > 0) nn::utils::clip_grad_norm_(parameters_of(*optimizer), draw.clip);
      optimizer->step();
    }
    optimizers.schedulers()[0].scheduler->step();
  }
  return flat(model.parameters());
}

Report train_drawn(const Draw& draw) {
  const Events kill(
      {{.step = draw.kill_step, .ranks = {draw.shards - 1}, .action = actions::kill()}});
  const bool killed = draw.kill_step < kDrawnSteps;
  return run(
      {.nodes = draw.nodes,
       .gpus_per_node = draw.devices,
       .restarts = killed ? 1 : 0,
       .seed = draw.seed},
      [&] {
        seed_everything(draw.seed);
        AwkwardModel model(draw);
        TrainerOptions options{.num_nodes = draw.nodes,
                               .strategy = draw.strategy,
                               .precision = draw.precision,
                               .max_epochs = 1,
                               .accumulate_grad_batches = draw.accumulate,
                               .gradient_clip_val = draw.clip};
        if (draw.scales_loss()) {
          options.precision =
              std::make_shared<Float16MixedPrecision>(LossScaling{.init_scale = 256});
        }
        if (killed) {
          options.callbacks = {
              kill.callback(),
              std::make_shared<ModelCheckpoint>(ModelCheckpointOptions{.every_n_train_steps = 1})};
        }
        Trainer(quiet(options))
            .fit(
                model,
                {DataLoader(data_of(draw), {.batch_size = kWholeBatch / draw.shards}), {}, "last"});
      });
}

// The 16-bit formats round to 8 and 11 bits.
const std::map<std::string, double> kTolerances{
    {"64", 1e-9}, {"32", 1e-4}, {"bf16-mixed", 0.04}, {"16-mixed", 0.01}};

bool is_refusal(const Report& report) {
  return report.outcome == Outcome::kMisconfigured ||
         Value(report, EndedIn(Outcome::kCrashed, Says("set find_unused_parameters")));
}

TEST(AwkwardModels, EndWithTheWeightsOfOneProcessOrAreRefused) {
  const int trials =
      lockstep::internal::parse_integer(current_host().env("LOCKSTEP_TRIALS").value_or("60"))
          .value();
  int trained = 0;
  for (int trial = 0; trial < trials; ++trial) {
    const Draw draw(default_seed() + trial);
    SCOPED_TRACE(draw.describe());
    const Report report = train_drawn(draw);
    if (is_refusal(report) && draw.may_be_refused()) continue;
    EXPECT_THAT(report, AllOf(Completed(), HasEqualReplicas()));
    if (report.outcome != Outcome::kCompleted) continue;
    const double tolerance = kTolerances.at(draw.precision);
    EXPECT_LT(distance(weights_of(report), weights_by_hand(draw)), tolerance);
    for (const Finding& finding : report.findings) {
      if (finding.code == "non_finite" && draw.scales_loss()) continue;
      EXPECT_EQ(finding.code, draw.stepper == Stepper::kLamb ? "optimizer_not_sharded" : "")
          << finding;
    }
    ++trained;
  }
  std::cout << trained << " of " << trials << " trained, and the others were refused\n";
  EXPECT_GT(trained, trials / 2);
}

}  // namespace
}  // namespace lockstep::test
