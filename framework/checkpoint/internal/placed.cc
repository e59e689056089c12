#include "lockstep/framework/checkpoint/internal/placed.h"

#include <ATen/ATen.h>
#include <fmt/format.h>

#include "lockstep/framework/checkpoint/internal/shard_index.h"
#include "lockstep/framework/checkpoint/internal/together.h"
#include "lockstep/framework/errors.h"
#include "lockstep/framework/host/host.h"
#include "lockstep/framework/internal/overrides.h"
#include "lockstep/framework/internal/shared_memory.h"
#include "lockstep/framework/layers/internal/hollow.h"
#include "lockstep/framework/optim/internal/optimizer_state.h"
#include "lockstep/framework/strategies/internal/mesh/weight_store.h"

namespace lockstep::internal {
namespace {

/// Whether a user's strategy has its own way with whole tensors, and says nothing of parts.
bool knows_only(const Strategy& strategy, auto whole, auto parts) {
  const SingleDeviceStrategy plain;
  return overrides<Strategy>(strategy, plain, whole) &&
         !overrides<Strategy>(strategy, plain, parts);
}

std::vector<HeldTensor> held_weights_of(const Placed& job) {
  if (job.strategy.placed()) return job.strategy.held_weights();
  return held_tensors(job.module, /*first=*/job.strategy.communicator().rank() == 0);
}

/// Of an optimizer's whole state.
std::vector<Part> whole_parts(const State& state) {
  std::vector<Part> parts;
  map_fields(state, [&](int64_t index, const std::string&, const c10::IValue& field) {
    parts.resize(std::max<size_t>(parts.size(), index + 1));
    if (field.isTensor()) parts[index] = Part::all_of(field.toTensor().sizes());
    return field;
  });
  return parts;
}

ShardWriter shards_of(const Placed& job, const State& extras, const SaveSteps& steps) {
  Strategy& strategy = job.strategy;
  if (knows_only(strategy, &Strategy::weights, &Strategy::held_weights) ||
      knows_only(strategy, &Strategy::optimizer_state, &Strategy::held_state)) {
    throw MisconfigurationError(
        "A sharded checkpoint needs each rank's own parts, but the strategy overrides weights or "
        "optimizer_state, and not held_weights or held_state. Override those, or save single "
        "files.");
  }
  State contents = shallow_copy(extras, {kOptimizersKey}, kShardedForHooks);
  if (steps.amend) steps.amend(contents);
  const Communicator& ranks = strategy.communicator();
  ShardWriter shards(ranks.rank(), ranks.world_size(), contents, held_weights_of(job));
  if (extras.contains(kOptimizersKey)) {
    for (const State& state : extras.get_list<State>(kOptimizersKey)) {
      shards.add_optimizer(state, whole_parts(state));
    }
    return shards;
  }
  for (const OptimizerPtr& optimizer : job.optimizers) {
    const HeldState held = strategy.held_state(*optimizer);
    shards.add_optimizer(held.state, held.parts);
  }
  return shards;
}

}  // namespace

void save_checkpoint(const Placed& job, const State& extras, SaveRequest request,
                     const CheckpointOptions& options, CheckpointWriter& writer,
                     const SaveSteps& steps) {
  writer.finish();
  Strategy& strategy = job.strategy;
  State contents;
  contents.set(kFormatKey, kFormatVersion);
  for (const auto& entry : extras.value().toGenericDict()) {
    contents.value().toGenericDict().insert(entry.key(), entry.value());
  }
  if (options.format == CheckpointFormat::kSharded) {
    return writer.write_sharded(std::move(request), shards_of(job, contents, steps),
                                strategy.communicator(), options.background);
  }
  DeferredTensors deferred;
  {
    const ScopedDeferral scope(steps.needs_tensors ? nullptr : &deferred);
    if (!contents.contains(kOptimizersKey)) {
      contents.set(kOptimizersKey, whole_optimizer_states(job));
    }
    contents.set(kWeightsKey, strategy.placed()
                                  ? strategy.weights()
                                  : weights_at_rest(job.module, strategy.communicator()));
  }
  if (steps.amend) steps.amend(contents);
  writer.write_single(std::move(request), contents, deferred, strategy.communicator(),
                      options.background);
}

std::vector<State> whole_optimizer_states(const Placed& job) {
  std::vector<State> states;
  states.reserve(job.optimizers.size());
  for (const OptimizerPtr& each : job.optimizers)
    states.push_back(job.strategy.optimizer_state(*each));
  return states;
}

CheckpointReader::CheckpointReader(Placed job, const std::filesystem::path& path, bool whole)
    : job_(std::move(job)),
      path_(path),
      saved_(open_saved(path, job_.strategy.communicator())),
      whole_(whole && saved_.is_checkpoint() && saved_.format != Saved::Format::kSharded) {
  if (whole_ || saved_.is_lockstep_checkpoint()) together([&] { contents_ = saved_.read(whole_); });
}

void CheckpointReader::together(const std::function<void()>& action) const {
  on_every_rank(job_.strategy.communicator(), kLoadPurpose, {},
                [&] { naming_file(path_, action); });
}

LoadReport CheckpointReader::check_weights(const LoadOptions& options) {
  options_ = options;
  const std::vector<HeldTensor> held = held_weights_of(job_);
  together([&] {
    match_ = match_weights(job_.module, held, saved_.weights_for(options.prefix), options);
    match_.verify(held);
  });
  return match_.report;
}

void CheckpointReader::load_weights() {
  Strategy& strategy = job_.strategy;
  const std::vector<HeldTensor> held = held_weights_of(job_);
  const bool by_parts = !knows_only(strategy, &Strategy::load_weights, &Strategy::held_weights);
  State whole;
  together([&] {
    // A hook may have changed them.
    if (whole_) match_ = match_weights(job_.module, held, saved_.weights_in(contents_), options_);
    if (by_parts) return match_.fill(held);
    for (const auto& [name, part, values] : held) {
      const bool loads = match_.names.contains(name);
      whole.set(name,
                loads ? match_.source->read(match_.names.at(name), part).view(part.whole) : values);
    }
  });
  by_parts ? strategy.weights_changed() : strategy.load_weights(whole);
}

std::vector<std::vector<int64_t>> CheckpointReader::whole_shapes(
    const torch::optim::Optimizer& optimizer) const {
  std::vector<std::vector<int64_t>> shapes;
  if (job_.strategy.wrapped()) {
    for (const Part& part : job_.strategy.held_state(optimizer).parts) shapes.push_back(part.whole);
    return shapes;
  }
  std::map<std::string, std::vector<int64_t>> by_name;
  for (const HeldTensor& each : held_weights_of(job_)) by_name[each.name] = each.part.whole;
  std::map<const void*, std::vector<int64_t>> by_tensor;
  for (const auto& [name, tensor] : named_tensors(job_.module)) {
    if (by_name.contains(name)) by_tensor[tensor.unsafeGetTensorImpl()] = by_name[name];
  }
  for (const at::Tensor& parameter : parameters_of(optimizer)) {
    shapes.push_back(
        by_tensor.emplace(parameter.unsafeGetTensorImpl(), parameter.sizes().vec()).first->second);
  }
  return shapes;
}

void CheckpointReader::check_optimizers(const std::vector<std::vector<bool>>& repeats) {
  const Communicator& ranks = job_.strategy.communicator();
  together([&] {
    if (!saved_.is_lockstep_checkpoint()) throw CheckpointError("It is not a Lockstep checkpoint.");
    optimizers_ = contents_.get_list<State>(kOptimizersKey);
    if (optimizers_.size() != job_.optimizers.size()) {
      throw CheckpointError(fmt::format("It holds {} optimizers, but the module configures {}.",
                                        optimizers_.size(), job_.optimizers.size()));
    }
    for (size_t i = 0; i < optimizers_.size(); ++i) {
      State& state = optimizers_[i];
      // A checkpoint may list a parameter once for each of its names.
      state = i < repeats.size() ? without_parameters(state, repeats[i]) : state;
      state = shallow_copy(state);
      if (state.contains("archives")) {
        state.set("archives", saved_.stand_ins.read(state.get<c10::IValue>("archives")));
      }
      const auto shapes = whole_shapes(*job_.optimizers[i]);
      const std::vector<at::Tensor> parameters = parameters_of(*job_.optimizers[i]);
      // The optimizer's own tensors may be parts, so a field that fits is shown as one of them.
      const auto as_held = [&](int64_t index, const at::Tensor& field) {
        const bool fits =
            index >= 0 && index < std::ssize(shapes) && field.sizes() == shapes[index];
        return fits ? parameters.at(index) : at::empty({0, 0, 0, 0, 0, 0, 0}, at::kByte);
      };
      check_optimizer_state(*job_.optimizers[i], map_optimizer_state(state, as_held));
    }
    // Which parts a rank will hold is not known yet. On the same layout these are they.
    const bool sharded = saved_.format == Saved::Format::kSharded;
    saved_.stand_ins.for_each([&](const StoredTensor& tensor) {
      for (const Piece& piece : tensor.pieces) {
        if (piece.guard &&
            (!sharded || rank_of_shard(piece.file->path()) % ranks.world_size() == ranks.rank())) {
          piece.file->verify(*piece.guard);
        }
      }
    });
  });
}

void CheckpointReader::load_optimizers() {
  together([&] {
    for (size_t i = 0; i < optimizers_.size(); ++i)
      load_optimizer(*job_.optimizers[i], optimizers_[i]);
  });
  for (size_t i = 0; i < optimizers_.size() && job_.strategy.communicator().rank() == 0; ++i) {
    if (const auto lost = what_is_not_restored(*job_.optimizers[i], optimizers_[i])) {
      current_host().warn({"optimizer_state_lost", *lost});
    }
  }
}

void CheckpointReader::load_optimizer(torch::optim::Optimizer& optimizer,
                                      const State& state) const {
  Strategy& strategy = job_.strategy;
  if (knows_only(strategy, &Strategy::load_optimizer_state, &Strategy::load_held_state)) {
    return strategy.load_optimizer_state(optimizer, State(saved_.stand_ins.read(state.value())));
  }
  // Loading copies its tensors. So that none is in memory twice, it gets zeros that take no room,
  // and the copies are filled afterwards.
  const std::vector<Part> parts = strategy.held_state(optimizer).parts;
  std::map<std::pair<int64_t, std::string>, StoredTensor> stored;
  const auto as_zeros = [&](int64_t index, const std::string& name, const c10::IValue& field) {
    if (!field.isTensor()) return field;
    const StoredTensor& tensor = stored[{index, name}] = saved_.stand_ins.stored(field.toTensor());
    tensor.verify(parts.at(index));
    return c10::IValue(at::zeros({1}, tensor.dtype).expand({parts[index].size()}));
  };
  strategy.load_held_state(optimizer, map_fields(state, as_zeros));
  map_fields(strategy.held_state(optimizer).state,
             [&](int64_t index, const std::string& name, const c10::IValue& field) {
               if (const auto found = stored.find({index, name}); found != stored.end()) {
                 found->second.read_into(parts[index], field.toTensor());
               }
               return c10::IValue();
             });
}

State load_checkpoint(const Placed& job, const std::filesystem::path& path) {
  CheckpointReader reader(job, path);
  reader.check_weights({.optional = {}});
  if (!job.optimizers.empty()) reader.check_optimizers();
  reader.load_weights();
  if (!job.optimizers.empty()) reader.load_optimizers();
  return shallow_copy(reader.contents(), {kFormatKey, kWeightsKey, kOptimizersKey}, path.string());
}

LoadReport load_weights(const Placed& job, const std::filesystem::path& path,
                        const LoadOptions& options) {
  CheckpointReader reader(job, path);
  LoadReport report = reader.check_weights(options);
  reader.load_weights();
  return report;
}

}  // namespace lockstep::internal
