#include "lockstep/framework/optim/internal/optimizer_state.h"

#include <sstream>

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <torch/serialize/archive.h>

#include "lockstep/framework/collectives/internal/agreement.h"
#include "lockstep/framework/errors.h"
#include "lockstep/framework/optim/internal/optimizer_codec.h"
#include "lockstep/framework/optim/optimizers.h"
#include "lockstep/framework/optim/zero_redundancy_optimizer.h"

namespace lockstep::internal {
namespace {

using torch::optim::Optimizer;

at::Tensor archive_of(const Optimizer& optimizer) {
  torch::serialize::OutputArchive archive;
  optimizer.save(archive);
  std::ostringstream stream;
  archive.save_to(stream);
  std::string bytes = std::move(stream).str();
  return at::from_blob(bytes.data(), {std::ssize(bytes)}, at::kByte).clone();
}

c10::IValue numbered(const std::map<int64_t, State>& states) {
  c10::impl::GenericDict entries(c10::AnyType::get(), c10::AnyType::get());
  for (const auto& [index, state] : states) entries.insert(index, state.value());
  return entries;
}

const Optimizer& unwrapped(const Optimizer& optimizer) {
  const auto* sharded = dynamic_cast<const ZeroRedundancyOptimizer*>(&optimizer);
  return *(sharded != nullptr ? &sharded->local() : &optimizer);
}

/// Whether `state` has what the optimizer's own save() wrote.
bool has_archives_of(const Optimizer& optimizer, const State& state) {
  return state.contains("archives") &&
         (!state.contains("class") || state.get<std::string>("class") == class_of(optimizer));
}

// What a subclass keeps outside state() comes from the archive that is loaded last.
void load_archives(Optimizer& optimizer, const State& state, size_t own) {
  std::vector<at::Tensor> archives = state.get_list<at::Tensor>("archives");
  if (own < archives.size()) std::swap(archives[own], archives.back());
  const std::vector<at::Tensor> parameters = parameters_of(optimizer);
  for (const at::Tensor& bytes : archives) {
    torch::serialize::InputArchive archive;
    archive.load_from(static_cast<const char*>(bytes.const_data_ptr()), bytes.nbytes(),
                      parameters.empty() ? at::kCPU : parameters.front().device());
    optimizer.load(archive);
  }
}

}  // namespace

std::map<int64_t, State> states_by_parameter(const State& state) {
  std::map<int64_t, State> states;
  for (const auto& entry : state.get<State>("state").value().toGenericDict()) {
    if (!entry.key().isInt()) throw CheckpointError("An optimizer's state is not keyed by number.");
    states.emplace(entry.key().toInt(), State(entry.value(), "a parameter's optimizer state"));
  }
  return states;
}

State with_states(const State& state, const std::map<int64_t, State>& states) {
  State result(state.value().toGenericDict().copy());
  result.set("state", numbered(states));
  return result;
}

std::string class_of(const Optimizer& optimizer) {
  const Optimizer& inner = unwrapped(optimizer);
  return c10::demangle(typeid(inner).name());
}

OptimizerOrigin origin_of(const Optimizer& optimizer) {
  const OptimizerCodec codec = codec_of(unwrapped(optimizer));
  if (codec.save == nullptr) return OptimizerOrigin::kForeign;
  return codec.own_step || codec.own_save ? OptimizerOrigin::kDerived : OptimizerOrigin::kLibTorch;
}

State optimizer_state(const Optimizer& wrapper) {
  const Optimizer& optimizer = unwrapped(wrapper);
  const OptimizerCodec codec = codec_of(optimizer);
  std::map<int64_t, State> states;
  std::vector<State> groups;
  int64_t index = 0;
  for (const auto& group : optimizer.param_groups()) {
    std::vector<int64_t> indices;
    for (const at::Tensor& parameter : group.params()) {
      const auto found = optimizer.state().find(parameter.unsafeGetTensorImpl());
      if (codec.save != nullptr && found != optimizer.state().end()) {
        auto& fields = *found->second;
        if (typeid(fields) == *codec.state_type) states.emplace(index, codec.save(fields));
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
  if (codec.own_save) {
    state.set("class", class_of(optimizer));
    state.set("archives", std::vector{archive_of(optimizer)});
  }
  return state;
}

void check_optimizer_state(const Optimizer& wrapper, const State& state) {
  const Optimizer& optimizer = unwrapped(wrapper);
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

std::optional<std::string> what_is_not_restored(const Optimizer& optimizer, const State& state) {
  const OptimizerCodec codec = codec_of(unwrapped(optimizer));
  if (codec.own_save && !has_archives_of(optimizer, state)) {
    return fmt::format("The checkpoint lacks what {}::save writes, so that part starts afresh.",
                       class_of(optimizer));
  }
  if (codec.own_save || !codec.own_step) return std::nullopt;
  return fmt::format(
      "{} overrides step but not save and load, so any state of its own starts afresh. Override "
      "both, if only to say that it has none.",
      class_of(optimizer));
}

void load_optimizer_state(Optimizer& optimizer, const State& state, const OptimizerPart& part) {
  if (auto* sharded = dynamic_cast<ZeroRedundancyOptimizer*>(&optimizer)) {
    return sharded->load_state_dict(state);
  }
  const OptimizerCodec codec = codec_of(optimizer);
  const std::vector<at::Tensor> parameters = parameters_of(optimizer);
  const auto wanted = [&](int64_t i) { return !part.holds || part.holds(parameters[i]); };
  for (const auto& [index, fields] : states_by_parameter(state)) {
    if (codec.load == nullptr || !wanted(index)) continue;
    optimizer.state()[parameters[index].unsafeGetTensorImpl()] =
        codec.load(fields, parameters[index]);
  }
  auto& groups = optimizer.param_groups();
  if (codec.own_save && has_archives_of(optimizer, state)) {
    const std::vector<torch::optim::OptimizerParamGroup> from_code = groups;
    load_archives(optimizer, state, part.rank);
    for (size_t i = 0; codec.load != nullptr && i < groups.size(); ++i) {
      groups[i].set_options(from_code[i].options().clone());
    }
  }
  for (int64_t i = 0; i < std::ssize(parameters); ++i) {
    if (!wanted(i)) optimizer.state().erase(parameters[i].unsafeGetTensorImpl());
  }
  const std::vector<State> saved = state.get_list<State>("param_groups");
  for (size_t i = 0; i < saved.size(); ++i) groups[i].options().set_lr(saved[i].get<double>("lr"));
}

State gather_optimizer_state(const Optimizer& optimizer, const Communicator& ranks, CallSite site) {
  constexpr std::string_view kPurpose = "optimizer state";
  State whole = optimizer_state(optimizer);
  // First all learn what each has. An outline of a tensor is one with a further dimension of 0.
  const auto outline = [](int64_t /*index*/, const at::Tensor& tensor) {
    std::vector<int64_t> sizes = tensor.sizes().vec();
    sizes.push_back(0);
    return at::empty(sizes, tensor.scalar_type());
  };
  State part = map_optimizer_state(whole, outline);
  const bool archived = whole.contains("archives");
  at::Tensor archive = archived ? whole.get_list<at::Tensor>("archives")[0] : at::Tensor();
  if (archived) part.set("archives", outline(0, archive));
  State own;
  own.set(std::to_string(ranks.rank()), part);
  const State parts = union_across(own, ranks, kPurpose, site);

  const auto own_states = states_by_parameter(whole);
  std::map<int64_t, State> states;
  std::vector<at::Tensor> archives;
  for (int rank = 0; rank < ranks.world_size(); ++rank) {
    const auto fetch = [&](const at::Tensor& outlined, const auto& own_tensor) {
      return send_to_rank_zero(rank == ranks.rank() ? own_tensor() : outlined,
                               outlined.sizes().slice(0, outlined.dim() - 1), rank, ranks, kPurpose,
                               site);
    };
    const auto theirs = parts.get<State>(std::to_string(rank));
    for (auto [index, fields] : states_by_parameter(theirs)) {
      if (!states.emplace(index, fields).second) continue;
      for (const std::string& name : fields.keys()) {
        const auto field = fields.get<c10::IValue>(name);
        if (!field.isTensor()) continue;
        fields.set(name, fetch(field.toTensor(),
                               [&] { return own_states.at(index).get<at::Tensor>(name); }));
      }
    }
    if (archived) {
      archives.push_back(fetch(theirs.get<at::Tensor>("archives"), [&] { return archive; }));
    }
  }
  if (ranks.rank() != 0) return whole;
  whole.set("state", numbered(states));
  if (archived) whole.set("archives", archives);
  return whole;
}

State map_optimizer_state(const State& state,
                          const std::function<at::Tensor(int64_t, const at::Tensor&)>& change) {
  std::map<int64_t, State> states;
  for (const auto& [index, fields] : states_by_parameter(state)) {
    for (const std::string& name : fields.keys()) {
      const auto field = fields.get<c10::IValue>(name);
      states[index].set(name, field.isTensor() ? change(index, field.toTensor()) : field);
    }
  }
  return with_states(state, states);
}

State without_parameters(const State& state, const std::vector<bool>& dropped) {
  const std::map<int64_t, State> before = states_by_parameter(state);
  std::map<int64_t, State> states;
  std::vector<State> groups;
  int64_t old_index = 0;
  int64_t index = 0;
  for (const State& group : state.get_list<State>("param_groups")) {
    std::vector<int64_t> indices;
    for (size_t left = group.get_list<int64_t>("params").size(); left > 0; --left, ++old_index) {
      if (old_index < std::ssize(dropped) && dropped[old_index]) continue;
      if (before.contains(old_index)) states.emplace(index, before.at(old_index));
      indices.push_back(index++);
    }
    groups.emplace_back(group.value().toGenericDict().copy()).set("params", indices);
  }
  if (old_index != std::ssize(dropped)) return state;
  State result = with_states(state, states);
  result.set("param_groups", groups);
  return result;
}

void follow_parameters(Optimizer& optimizer) {
  load_optimizer_state(optimizer, optimizer_state(optimizer));
}

}  // namespace lockstep::internal
