#include "lockstep/framework/optim/internal/optimizer_codec.h"

#include <optional>

#include <torch/optim.h>

#include "lockstep/framework/internal/overrides.h"

namespace lockstep::internal {
namespace {

namespace optim = torch::optim;

template <typename Visit>
void visit_fields(optim::SGDParamState& state, const Visit& visit) {
  visit("momentum_buffer", state.momentum_buffer());
}

template <typename Visit>
void visit_fields(optim::AdagradParamState& state, const Visit& visit) {
  visit("step", state.step());
  visit("sum", state.sum());
}

template <typename Visit>
void visit_fields(optim::RMSpropParamState& state, const Visit& visit) {
  visit("step", state.step());
  visit("square_avg", state.square_avg());
  visit("momentum_buffer", state.momentum_buffer());
  visit("grad_avg", state.grad_avg());
}

template <typename AdamState, typename Visit>
void visit_fields(AdamState& state, const Visit& visit) {
  visit("step", state.step());
  visit("exp_avg", state.exp_avg());
  visit("exp_avg_sq", state.exp_avg_sq());
  visit("max_exp_avg_sq", state.max_exp_avg_sq());
}

template <typename ParamState>
State save_fields(optim::OptimizerParamState& state) {
  State saved;
  visit_fields(static_cast<ParamState&>(state), [&](const char* name, const c10::IValue& value) {
    if (!value.isTensor() || value.toTensor().defined()) saved.set(name, value);
  });
  return saved;
}

template <typename ParamState>
std::unique_ptr<optim::OptimizerParamState> load_fields(const State& saved,
                                                        const at::Tensor& parameter) {
  auto state = std::make_unique<ParamState>();
  visit_fields(*state, [&]<typename T>(const char* name, T& field) {
    if (!saved.contains(name)) return;
    field = saved.get<T>(name);
    if constexpr (std::is_same_v<T, at::Tensor>) {
      field = field.to(parameter.device(), parameter.scalar_type(), false, /*copy=*/true);
    }
  });
  return state;
}

template <typename Optimizer, typename ParamState>
std::optional<OptimizerCodec> codec_if(const optim::Optimizer& optimizer, const char* type) {
  if (dynamic_cast<const Optimizer*>(&optimizer) == nullptr) return std::nullopt;
  const Optimizer plain(std::vector<at::Tensor>(), /*lr=*/1.0);
  return OptimizerCodec{type,
                        &typeid(ParamState),
                        save_fields<ParamState>,
                        load_fields<ParamState>,
                        overrides<optim::Optimizer>(optimizer, plain, &optim::Optimizer::step),
                        overrides<optim::Optimizer>(optimizer, plain, &optim::Optimizer::save)};
}

struct BareOptimizer : optim::Optimizer {
  BareOptimizer() : Optimizer(std::vector<optim::OptimizerParamGroup>(), nullptr) {}
  at::Tensor step(LossClosure /*closure*/) override { return {}; }
};

}  // namespace

OptimizerCodec codec_of(const optim::Optimizer& optimizer) {
  for (const auto& codec :
       {codec_if<optim::SGD, optim::SGDParamState>(optimizer, "SGD"),
        codec_if<optim::Adam, optim::AdamParamState>(optimizer, "Adam"),
        codec_if<optim::AdamW, optim::AdamWParamState>(optimizer, "AdamW"),
        codec_if<optim::Adagrad, optim::AdagradParamState>(optimizer, "Adagrad"),
        codec_if<optim::RMSprop, optim::RMSpropParamState>(optimizer, "RMSprop")}) {
    if (codec) return *codec;
  }
  return {
      .type = c10::demangle(typeid(optimizer).name()),
      .own_save = overrides<optim::Optimizer>(optimizer, BareOptimizer(), &optim::Optimizer::save)};
}

}  // namespace lockstep::internal
