#include "lockstep/framework/metrics/accumulator.h"

#include <algorithm>

#include <ATen/ATen.h>
#include <c10/core/InferenceMode.h>
#include <c10/util/ScopeExit.h>
#include <fmt/format.h>
#include <fmt/ranges.h>

namespace lockstep {
namespace {

using internal::MetricState;
using internal::StateValue;

// States outlive the mode of the step that changes them. A tensor made in inference mode could not
// be updated in place afterwards, and autocast would round what is being summed.
struct PlainMode {
  c10::InferenceMode normal_tensors{false};
  at::NoGradGuard no_gradients;
  c10::impl::ExcludeDispatchKeyGuard no_autocast{c10::autocast_dispatch_keyset};
};

StateValue copy_to(at::Device device, StateValue value) {
  for (at::Tensor& tensor : value) {
    tensor = tensor.to(device, tensor.scalar_type(), /*non_blocking=*/false, /*copy=*/true);
  }
  return value;
}

void move_to(at::Device device, StateValue& value) {
  for (at::Tensor& tensor : value) tensor = tensor.to(device);
}

void save_state(const std::string& key, const MetricState& state, State& saved) {
  if (state.is_list()) {
    saved.set(key, state.compact());  // Items are never changed in place.
  } else if (state.value.size() > 1) {
    saved.set(key, copy_to(at::kCPU, state.value));
  } else {
    saved.set(key, state.value.front().clone());
  }
}

StateValue load_state(const std::string& key, const MetricState& state, const State& saved) {
  if (state.is_list() || saved.get<c10::IValue>(key).isList())
    return saved.get_list<at::Tensor>(key);
  const auto tensor = saved.get<at::Tensor>(key);
  const bool keeps_shape = std::holds_alternative<Reduce>(state.reduction) &&
                           !state.reduces_by(Reduce::kCat) && !state.reduces_by(Reduce::kNone);
  if (keeps_shape && state.initial.dim() > 0 && tensor.sizes() != state.initial.sizes()) {
    throw CheckpointError(
        fmt::format("The saved state \"{}\" has shape {}, but the metric's has {}.", key,
                    tensor.sizes().vec(), state.initial.sizes().vec()));
  }
  return {tensor.contiguous()};
}

}  // namespace

Accumulator::Accumulator(const Accumulator& other)
    : Module(other),
      sync_on_compute(other.sync_on_compute),
      states_(other.states_),
      local_(other.local_),
      ranks_(other.ranks_),
      device_(other.device_) {
  const PlainMode plain;
  for (MetricState& state : states_) state.value = copy_to(device_, state.value);
  if (local_) {
    for (StateValue& value : *local_) value = copy_to(device_, value);
  }
  for (const auto& child : other.named_children()) {
    if (child.value()->as<Accumulator>() != nullptr) {
      replace_module(child.key(), child.value()->clone());
    }
  }
}

void Accumulator::clone_(Module& other, const std::optional<at::Device>& device) {
  const auto& original = dynamic_cast<const Accumulator&>(other);
  to(device.value_or(original.device_));
  restore({original.snapshot()});
}

void Accumulator::declare(MetricState state) {
  if (state.name.empty() || state.name.find('.') != std::string::npos ||
      std::ranges::count(states_, state.name, &MetricState::name) > 0) {
    throw MetricError(
        fmt::format("A state needs a name of its own without a dot, but got \"{}\".", state.name));
  }
  state.value = state.fresh(device_);
  states_.push_back(std::move(state));
}

void Accumulator::add_state(std::string name, const at::Tensor& initial, Reduction reduction,
                            StateOptions options) {
  if (!initial.defined()) {
    throw MetricError(fmt::format("The state \"{}\" has no initial value.", name));
  }
  const PlainMode plain;
  declare({.name = std::move(name),
           .reduction = std::move(reduction),
           .initial = copy_to(at::kCPU, {initial}).front(),
           .persistent = options.persistent});
}

void Accumulator::add_list_state(std::string name, Reduction reduction, StateOptions options) {
  const auto* how = std::get_if<Reduce>(&reduction);
  if (how != nullptr && *how != Reduce::kCat && *how != Reduce::kNone) {
    throw MetricError(fmt::format(
        "The list \"{}\" must be reduced by kCat, kNone or a function of your own.", name));
  }
  declare({.name = std::move(name),
           .reduction = std::move(reduction),
           .persistent = options.persistent});
}

const MetricState& Accumulator::find(std::string_view name, bool list) const {
  const auto found = std::ranges::find(states_, name, &MetricState::name);
  if (found == states_.end() || found->is_list() != list) {
    throw MetricError(
        fmt::format("{} has no {} state \"{}\".", short_name(), list ? "list" : "tensor", name));
  }
  return *found;
}

const at::Tensor& Accumulator::state(std::string_view name) const {
  return find(name, /*list=*/false).value.front();
}

const std::vector<at::Tensor>& Accumulator::list_state(std::string_view name) const {
  return find(name, /*list=*/true).value;
}

at::Tensor& Accumulator::mutable_state(std::string_view name) {
  return const_cast<at::Tensor&>(state(name));
}

void Accumulator::append(std::string_view name, const at::Tensor& item) {
  const_cast<StateValue&>(list_state(name)).push_back(copy_to(device_, {item}).front());
}

at::Tensor Accumulator::concatenated(std::string_view name) const {
  const StateValue& items = list_state(name);
  if (items.empty()) return at::empty({0}, device_);
  if (items.size() == 1) return at::atleast_1d(items.front());
  return internal::concatenate(std::string(name), items);
}

std::string Accumulator::short_name() const {
  const std::string full = name().substr(0, name().find('<'));
  return full.substr(full.rfind(':') + 1);
}

std::vector<Accumulator::Member> Accumulator::members() const {
  std::vector<Member> members{{"", const_cast<Accumulator*>(this)}};
  for (size_t next = 0; next < members.size(); ++next) {
    for (const auto& child : members[next].accumulator->named_children()) {
      auto* accumulator = child.value()->as<Accumulator>();
      if (accumulator != nullptr &&
          std::ranges::count(members, accumulator, &Member::accumulator) == 0) {
        members.push_back({members[next].prefix + child.key() + ".", accumulator});
      }
    }
  }
  return members;
}

std::vector<Accumulator::Entry> Accumulator::entries() const {
  std::vector<Entry> entries;
  for (const auto& [prefix, member] : members()) {
    for (MetricState& state : member->states_) {
      entries.push_back({prefix + state.name, &state, member->device_});
    }
  }
  return entries;
}

Accumulator::Values Accumulator::values() const {
  Values values;
  for (const Entry& entry : entries()) values.push_back(entry.state->value);
  return values;
}

void Accumulator::set_values(Values values) {
  auto value = values.begin();
  for (const Entry& entry : entries()) entry.state->value = std::move(*value++);
}

void Accumulator::refuse_if_synced(std::string_view action) const {
  if (std::ranges::any_of(members(), &Accumulator::is_synced, &Member::accumulator)) {
    throw MetricError(
        fmt::format("{} cannot {} while it is synced. Call unsync() first.", short_name(), action));
  }
}

void Accumulator::update(const MetricInputs& inputs) {
  if (original_ != nullptr) {
    std::vector<at::Tensor> moved = inputs.all().vec();
    for (at::Tensor& input : moved) {
      if (input.defined() && input.is_cuda()) input = input.to(original_->device_);
    }
    return original_->update(MetricInputs(at::TensorList(moved)));
  }
  if (is_synced()) refuse_if_synced("update");
  const PlainMode plain;
  try {
    for (const at::Tensor& input : inputs.all()) {
      if (!input.defined()) throw MetricError("An input is an undefined tensor.");
      if (input.device() != device_ && !(input.is_cpu() && input.dim() == 0)) {
        throw MetricError(
            fmt::format("An input is on {}, but the metric is on {}. Register the metric in the "
                        "module, or move "
                        "it with to().",
                        input.device().str(), device_.str()));
      }
    }
    accumulate(inputs);
  } catch (const MetricError& error) {
    throw MetricError(fmt::format("{}: {}", short_name(), error.what()));
  }
}

void Accumulator::reset() {
  const PlainMode plain;
  for (const Member& member : members()) member.accumulator->local_.reset();
  for (const Entry& entry : entries()) entry.state->value = entry.state->fresh(entry.device);
}

void Accumulator::set_communicator(const Communicator& ranks) {
  for (const Member& member : members()) member.accumulator->ranks_ = ranks;
}

void Accumulator::sync(CallSite site) { sync_over(ranks_, site); }

void Accumulator::sync_over(const Communicator& ranks, CallSite site) {
  refuse_if_synced("sync again");
  const PlainMode plain;
  std::vector<const MetricState*> states;
  for (const Entry& entry : entries()) states.push_back(entry.state);
  Values reduced = internal::reduce_across(ranks, states, "metric " + short_name(), site);
  auto value = reduced.begin();
  for (const auto& [prefix, member] : members()) {
    Values& local = member->local_.emplace();
    for (MetricState& state : member->states_) {
      move_to(member->device_, *value);
      local.push_back(std::exchange(state.value, std::move(*value++)));
    }
  }
}

void Accumulator::unsync() {
  if (!is_synced()) {
    throw MetricError(fmt::format("{} cannot unsync, since it is not synced.", short_name()));
  }
  for (const auto& [prefix, member] : members()) {
    if (std::optional<Values> local = std::exchange(member->local_, std::nullopt)) {
      for (size_t i = 0; i < local->size(); ++i) member->states_[i].value = std::move((*local)[i]);
    }
  }
}

void Accumulator::read_reduced(const std::function<void()>& read, CallSite site) {
  const PlainMode plain;
  if (is_synced()) return read();
  sync_over(sync_on_compute ? ranks_ : Communicator(), site);
  const auto back_to_local = c10::make_scope_exit([this] { unsync(); });
  read();
}

void Accumulator::read_batch(const MetricInputs& inputs, const std::function<void()>& read) {
  refuse_if_synced("run forward");
  {
    const PlainMode plain;
    std::vector<std::pair<Accumulator*, Accumulator*>> originals;
    for (const Member& member : original_ != nullptr ? members() : std::vector<Member>()) {
      originals.emplace_back(member.accumulator,
                             std::exchange(member.accumulator->original_, nullptr));
    }
    const auto back = c10::make_scope_exit([&, running = values()]() mutable {
      if (is_synced()) unsync();
      set_values(std::move(running));
      for (const auto& [replica, original] : originals) replica->original_ = original;
    });
    reset();
    update(inputs);
    sync_over(Communicator(), {});
    read();
  }
  update(inputs);
}

int64_t Accumulator::kept_bytes() const {
  int64_t bytes = 0;
  for (const Entry& entry : entries()) {
    if (!entry.state->is_list()) continue;
    for (const at::Tensor& item : entry.state->value) bytes += static_cast<int64_t>(item.nbytes());
  }
  return bytes;
}

void Accumulator::persistent(bool persistent) {
  for (const Entry& entry : entries()) entry.state->persistent = persistent;
}

State Accumulator::state_dict() const {
  State saved;
  for (const Entry& entry : entries()) {
    if (entry.state->persistent) save_state(entry.key, *entry.state, saved);
  }
  return saved;
}

void Accumulator::load_state_dict(const State& saved) {
  refuse_if_synced("load a state");
  const PlainMode plain;
  Values loaded;
  for (const auto& [key, state, device] : entries()) {
    loaded.push_back(state->persistent ? copy_to(device, load_state(key, *state, saved))
                                       : state->value);
  }
  set_values(std::move(loaded));
}

State Accumulator::snapshot() const {
  State saved;
  for (const auto& [prefix, member] : members()) {
    for (size_t i = 0; i < member->states_.size(); ++i) {
      MetricState own = member->states_[i];
      if (member->local_) own.value = (*member->local_)[i];
      save_state(prefix + own.name, own, saved);
    }
  }
  return saved;
}

void Accumulator::restore(const std::vector<State>& snapshots) {
  for (const auto& [key, state, device] : entries()) {
    if (snapshots.size() < 2 || !state->counts_ranks()) continue;
    throw CheckpointError(
        fmt::format("The state \"{}\" of {} is reduced by kMean or kNone, so the values of {} "
                    "ranks do not make that of one.",
                    key, short_name(), snapshots.size()));
  }
  take_over(snapshots);
}

void Accumulator::take_over(const std::vector<State>& snapshots) {
  if (snapshots.empty()) return reset();
  const PlainMode plain;
  Values restored;
  for (const auto& [key, state, device] : entries()) {
    Values saved;
    for (const State& each : snapshots)
      saved.push_back(copy_to(device, load_state(key, *state, each)));
    restored.push_back(saved.size() == 1       ? saved.front()
                       : state->counts_ranks() ? internal::in_rank_order(saved)
                                               : state->reduce(saved));
  }
  reset();
  set_values(std::move(restored));
}

void Accumulator::move_states(at::Device device) {
  const PlainMode plain;
  device_ = at::empty({0}, device).device();  // "cuda" alone means the current GPU.
  for (MetricState& state : states_) move_to(device_, state.value);
  if (local_) {
    for (StateValue& value : *local_) move_to(device_, value);
  }
}

void Accumulator::to(at::Device device, bool non_blocking) {
  Module::to(device, non_blocking);
  move_states(device);
}

void Accumulator::to(at::Device device, at::ScalarType dtype, bool non_blocking) {
  Module::to(device, dtype, non_blocking);
  move_states(device);
}

}  // namespace lockstep
