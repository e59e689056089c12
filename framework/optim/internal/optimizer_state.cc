#include "lockstep/framework/optim/internal/optimizer_state.h"

#include <optional>
#include <sstream>

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <torch/optim.h>
#include <torch/serialize/archive.h>

#include "lockstep/framework/errors.h"
#include "lockstep/framework/optim/optimizers.h"
#include "lockstep/framework/optim/zero_redundancy_optimizer.h"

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

struct Codec {
  std::string type;
  State (*save)(optim::OptimizerParamState&) = nullptr;
  std::unique_ptr<optim::OptimizerParamState> (*load)(const State&, const at::Tensor&) = nullptr;
};

template <typename Optimizer, typename ParamState>
std::optional<Codec> codec_if(const optim::Optimizer& optimizer, const char* type) {
  if (dynamic_cast<const Optimizer*>(&optimizer) == nullptr) return std::nullopt;
  return Codec{type, save_fields<ParamState>, load_fields<ParamState>};
}

Codec codec_of(const optim::Optimizer& optimizer) {
  for (const auto& codec :
       {codec_if<optim::SGD, optim::SGDParamState>(optimizer, "SGD"),
        codec_if<optim::Adam, optim::AdamParamState>(optimizer, "Adam"),
        codec_if<optim::AdamW, optim::AdamWParamState>(optimizer, "AdamW"),
        codec_if<optim::Adagrad, optim::AdagradParamState>(optimizer, "Adagrad"),
        codec_if<optim::RMSprop, optim::RMSpropParamState>(optimizer, "RMSprop")}) {
    if (codec) return *codec;
  }
  return {.type = c10::demangle(typeid(optimizer).name())};
}

at::Tensor archive_of(const optim::Optimizer& optimizer) {
  torch::serialize::OutputArchive archive;
  optimizer.save(archive);
  std::ostringstream stream;
  archive.save_to(stream);
  std::string bytes = std::move(stream).str();
  return at::from_blob(bytes.data(), {std::ssize(bytes)}, at::kByte).clone();
}

std::vector<std::pair<int64_t, State>> states_by_parameter(const State& state) {
  std::vector<std::pair<int64_t, State>> states;
  for (const auto& entry : state.get<State>("state").value().toGenericDict()) {
    if (!entry.key().isInt()) throw CheckpointError("An optimizer's state is not keyed by number.");
    states.emplace_back(entry.key().toInt(), State(entry.value(), "a parameter's optimizer state"));
  }
  return states;
}

c10::IValue numbered(const std::map<int64_t, State>& states) {
  c10::impl::GenericDict entries(c10::AnyType::get(), c10::AnyType::get());
  for (const auto& [index, state] : states) entries.insert(index, state.value());
  return entries;
}

}  // namespace

State optimizer_state(const optim::Optimizer& optimizer) {
  if (const auto* sharded = dynamic_cast<const ZeroRedundancyOptimizer*>(&optimizer)) {
    return optimizer_state(sharded->local());
  }
  const Codec codec = codec_of(optimizer);
  std::map<int64_t, State> states;
  std::vector<State> groups;
  int64_t index = 0;
  for (const auto& group : optimizer.param_groups()) {
    std::vector<int64_t> indices;
    for (const at::Tensor& parameter : group.params()) {
      const auto found = optimizer.state().find(parameter.unsafeGetTensorImpl());
      if (codec.save != nullptr && found != optimizer.state().end()) {
        states.emplace(index, codec.save(*found->second));
      }
      indices.push_back(index++);
    }
    groups.emplace_back().set("lr", group.options().get_lr());
    groups.back().set("params", indices);
  }
  State state;
  state.set("type", codec.type);
  state.set("state", numbered(states));
  state.set("param_groups", groups);
  if (codec.save == nullptr) state.set("archives", std::vector{archive_of(optimizer)});
  return state;
}

void check_optimizer_state(const optim::Optimizer& optimizer, const State& state) {
  if (const auto* sharded = dynamic_cast<const ZeroRedundancyOptimizer*>(&optimizer)) {
    return check_optimizer_state(sharded->local(), state);
  }
  std::vector<size_t> sizes;
  std::vector<size_t> saved_sizes;
  for (const auto& group : optimizer.param_groups()) sizes.push_back(group.params().size());
  for (const State& group : state.get_list<State>("param_groups")) {
    saved_sizes.push_back(group.get_list<int64_t>("params").size());
  }
  const std::string type = codec_of(optimizer).type;
  const auto saved_type = state.get<std::string>("type");
  if (type != saved_type || sizes != saved_sizes) {
    throw CheckpointError(fmt::format(
        "It holds {} over groups of {} parameters, but the module configures {} over {}.",
        saved_type, saved_sizes, type, sizes));
  }
  const std::vector<at::Tensor> parameters = parameters_of(optimizer);
  for (const auto& [index, fields] : states_by_parameter(state)) {
    for (const std::string& name : fields.keys()) {
      const auto field = fields.get<c10::IValue>(name);
      if (index < 0 || index >= std::ssize(parameters) ||
          (field.isTensor() && field.toTensor().sizes() != parameters[index].sizes())) {
        throw CheckpointError(
            fmt::format("Its {} does not fit parameter {} of the module's {}.", name, index, type));
      }
    }
  }
}

void load_optimizer_state(optim::Optimizer& optimizer, const State& state,
                          const std::function<bool(int64_t)>& wanted) {
  const Codec codec = codec_of(optimizer);
  const std::vector<at::Tensor> parameters = parameters_of(optimizer);
  if (auto* sharded = dynamic_cast<ZeroRedundancyOptimizer*>(&optimizer)) {
    load_optimizer_state(sharded->local(), state, [&](int64_t i) { return sharded->owns(i); });
  } else if (codec.load == nullptr) {
    for (const at::Tensor& bytes : state.get_list<at::Tensor>("archives")) {
      torch::serialize::InputArchive archive;
      archive.load_from(static_cast<const char*>(bytes.const_data_ptr()), bytes.nbytes(),
                        parameters.empty() ? at::kCPU : parameters.front().device());
      optimizer.load(archive);
    }
  } else {
    for (const auto& [index, fields] : states_by_parameter(state)) {
      if (wanted && !wanted(index)) continue;
      optimizer.state()[parameters[index].unsafeGetTensorImpl()] =
          codec.load(fields, parameters[index]);
    }
  }
  for (int64_t i = 0; wanted && i < std::ssize(parameters); ++i) {
    if (!wanted(i)) optimizer.state().erase(parameters[i].unsafeGetTensorImpl());
  }
  const std::vector<State> groups = state.get_list<State>("param_groups");
  for (size_t i = 0; i < groups.size(); ++i) {
    optimizer.param_groups()[i].options().set_lr(groups[i].get<double>("lr"));
  }
}

State gather_optimizer_state(const optim::Optimizer& optimizer, const Communicator& ranks,
                             CallSite site) {
  State whole = optimizer_state(optimizer);
  std::map<int64_t, State> states;
  std::vector<at::Tensor> archives;
  for (const c10::IValue& value : ranks.gather_values(whole.value(), 0, "optimizer state", site)) {
    const State part(value);
    for (const auto& entry : states_by_parameter(part)) states.insert(entry);
    if (part.contains("archives"))
      archives.push_back(part.get_list<at::Tensor>("archives").front());
  }
  whole.set("state", numbered(states));
  if (!archives.empty()) whole.set("archives", archives);
  return whole;
}

std::optional<State> map_optimizer_state(
    const State& state, const std::function<at::Tensor(int64_t, const at::Tensor&)>& change) {
  if (state.contains("archives")) return std::nullopt;
  std::map<int64_t, State> states;
  for (const auto& [index, fields] : states_by_parameter(state)) {
    for (const std::string& name : fields.keys()) {
      const auto field = fields.get<c10::IValue>(name);
      states[index].set(name, field.isTensor() ? change(index, field.toTensor()) : field);
    }
  }
  State result(state.value().toGenericDict().copy());
  result.set("state", numbered(states));
  return result;
}

void follow_parameters(optim::Optimizer& optimizer) {
  load_optimizer_state(optimizer, optimizer_state(optimizer));
}

}  // namespace lockstep::internal
