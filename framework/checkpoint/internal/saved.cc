#include "lockstep/framework/checkpoint/internal/saved.h"

#include <ATen/ATen.h>
#include <ATen/EmptyTensor.h>
#include <fmt/format.h>

#include "lockstep/framework/checkpoint/internal/folder.h"
#include "lockstep/framework/errors.h"
#include "lockstep/framework/host/host.h"
#include "lockstep/framework/state/internal/archive.h"
#include "lockstep/framework/state/pickle.h"

namespace lockstep::internal {
namespace {

void collect_weights(const c10::IValue& dictionary, const std::string& prefix, const Saved& saved,
                     WeightsSource& weights) {
  constexpr size_t kLongestName = 1024;
  for (const auto& entry : dictionary.toGenericDict()) {
    const c10::IValue& value = entry.value();
    if (!entry.key().isString() || (!value.isTensor() && !value.isGenericDict())) continue;
    const std::string name = prefix + entry.key().toStringRef();
    if (name.size() > kLongestName) {
      refuse_file(saved.path, fmt::format("it has a name of over {} bytes", kLongestName));
    }
    if (!value.isTensor()) {
      collect_weights(value, name + ".", saved, weights);
    } else if (const std::string why = saved.stand_ins.refusal(value.toTensor()); !why.empty()) {
      weights.unreadable[name] = fmt::format("{} Its name is {}.", why, name);
    } else {
      weights[name] = saved.stand_ins.stored(value.toTensor());
    }
  }
}

}  // namespace

at::Tensor StandIns::add(StoredTensor stored) { return insert({.stored = std::move(stored)}); }

at::Tensor StandIns::add_unreadable(std::string refusal) {
  return insert({.refusal = std::move(refusal)});
}

at::Tensor StandIns::insert(Entry entry) {
  entry.stand_in = at::detail::empty_meta(entry.stored.shape, entry.stored.dtype);
  places_[entry.stand_in.unsafeGetTensorImpl()] = entries_.size();
  return entries_.emplace_back(std::move(entry)).stand_in;
}

const StandIns::Entry* StandIns::find(const at::Tensor& tensor) const {
  const auto place = places_.find(tensor.unsafeGetTensorImpl());
  return place == places_.end() ? nullptr : &entries_[place->second];
}

StoredTensor StandIns::stored(const at::Tensor& tensor) const {
  const Entry* entry = find(tensor);
  if (entry == nullptr) return StoredTensor::in_memory(tensor);
  if (!entry->refusal.empty()) throw CheckpointError(entry->refusal);
  return entry->stored;
}

std::string StandIns::refusal(const at::Tensor& tensor) const {
  const Entry* entry = find(tensor);
  return entry == nullptr ? "" : entry->refusal;
}

c10::IValue StandIns::read(const c10::IValue& value) const {
  return map_tensors(value, [this](const at::Tensor& tensor) -> c10::IValue {
    const Entry* entry = find(tensor);
    if (entry == nullptr) return tensor;
    if (!entry->refusal.empty()) return {};
    entry->stored.verify(Part::all_of(entry->stored.shape));
    return entry->stored.read_whole();
  });
}

void StandIns::for_each(const std::function<void(const StoredTensor&)>& visit) const {
  for (const Entry& entry : entries_) {
    if (entry.refusal.empty()) visit(entry.stored);
  }
}

WeightsSourcePtr Saved::weights_in(const State& dictionary) const {
  const auto found = std::make_shared<WeightsSource>();
  const State top =
      dictionary.contains(kWeightsKey) ? dictionary.get<State>(kWeightsKey) : dictionary;
  collect_weights(top.value(), "", *this, *found);
  return found;
}

WeightsSourcePtr Saved::weights_for(const std::string& prefix) const {
  const auto has_any = [start = dotted(prefix)](const WeightsSource& source) {
    return std::ranges::any_of(source.names(),
                               [&](const std::string& name) { return name.starts_with(start); });
  };
  if (prefix.empty() || !is_checkpoint() || has_any(*weights)) return weights;
  const auto all = std::make_shared<WeightsSource>();
  collect_weights(contents.value(), "", *this, *all);
  return has_any(*all) ? all : weights;
}

State Saved::read(bool all) const {
  // A hook may have saved what only LibTorch builds, such as a device or a quantized tensor.
  if (has_objects && is_lockstep_checkpoint()) {
    const auto file = format == Format::kSharded ? path / kIndexName : path;
    State built(from_bytes(current_host().read_file(file), file.string()), path.string());
    for (const char* key : {kWeightsKey, kOptimizersKey}) {
      if (format == Format::kSharded) built.set(key, contents.get<c10::IValue>(key));
    }
    return built;
  }
  State copy = shallow_copy(contents, {}, path.string());
  for (const std::string& key : copy.keys()) {
    const bool large = key == kWeightsKey || key == kOptimizersKey;
    if (all || !large) copy.set(key, stand_ins.read(copy.get<c10::IValue>(key)));
  }
  return copy;
}

State Saved::shown(const State& read) const {
  if (format != Format::kSharded) return read;
  return shallow_copy(read, {kWeightsKey, kOptimizersKey}, kShardedForHooks);
}

State shallow_copy(const State& state, const std::vector<std::string>& without, std::string what) {
  const c10::impl::GenericDict copy = state.value().toGenericDict().copy();
  for (const std::string& key : without) std::ignore = copy.erase(key);
  return State(copy, std::move(what));
}

}  // namespace lockstep::internal
