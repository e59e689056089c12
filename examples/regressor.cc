// A module that scenario files can name. The scenario_test in BUILD runs those in scenarios/.

#include "lockstep/framework/lockstep.h"
#include "lockstep/scenarios/registry.h"

namespace {

class Regressor : public lockstep::Module {
 public:
  torch::Tensor training_step(const lockstep::Batch& batch, int64_t /*index*/) override {
    log("features", layer_->weight.size(1));
    return torch::mse_loss(layer_(batch["inputs"]), batch["targets"]);
  }

  lockstep::Optimizers configure_optimizers() override {
    return torch::optim::Adam(parameters(), 0.01);
  }

 private:
  torch::nn::Linear layer_ = register_module("layer", torch::nn::Linear(5, 3));
};

const lockstep::test::RegisterModel kRegressor("regressor",
                                               [] { return std::make_shared<Regressor>(); },
                                               {.inputs = 5, .outputs = 3});

}  // namespace
