#include "lockstep/framework/strategies/internal/mesh/mesh_strategy.h"

#include <c10/util/ScopeExit.h>

#include "lockstep/framework/internal/require.h"
#include "lockstep/framework/optim/clipping.h"
#include "lockstep/framework/precision/precision.h"
#include "lockstep/framework/strategies/internal/mesh/stages.h"
#include "lockstep/framework/strategies/internal/placeholder.h"
#include "lockstep/framework/strategies/internal/replicas.h"

namespace lockstep::internal {

MeshStrategy::Placed::~Placed() {
  for (UnitSlot* slot : slots) slot->runner = nullptr;
  for (const auto& each : layers) {
    if (auto* layer = dynamic_cast<SplitLayer*>(each.get())) layer->tensor_ranks.reset();
  }
}

void MeshStrategy::check(const Plan& plan) const {
  mesh_sizes(kind(), options(), plan.placement.world_size);
}

void MeshStrategy::connect(const Plan& plan) {
  const MeshSizes sizes = mesh_sizes(kind(), options(), plan.placement.world_size);
  Strategy::connect(plan);
  mesh_ = Mesh(sizes, communicator());
  // Under its own names ZeRO leaves parameters in float32, which code outside autocast relies on.
  narrow_ = is_mesh() ? make_precision(plan.precision)->autocast_dtype() : std::nullopt;
}

Replicas MeshStrategy::replicas() const {
  return {.group = mesh_.stage(),
          .count = mesh_.data.world_size() * mesh_.tensor.world_size(),
          .slice = mesh_.tensor.rank(),
          .slices = placed_ ? std::span(placed_->split_names) : std::span<const std::string>()};
}

bool MeshStrategy::may_be_uneven() const {
  return mesh_.data.world_size() > 1 &&
         (options().find_unused_parameters || options().join_uneven_inputs || is_pipeline());
}

void MeshStrategy::place(Module& module) {
  check_same_model(module, communicator(), {});
  std::vector<FoundUnit> units = units_in(module);
  HasUnits* sequential = nullptr;
  if (is_pipeline()) {
    const auto [path, net] = only_sequential_of(module);
    sequential = dynamic_cast<HasUnits*>(net);
    std::erase_if(units, [&](const FoundUnit& unit) {
      return unit.parent >= 0 || !unit.path.starts_with(path + ".");
    });
  }
  const std::vector<int> stages = assign_stages(units, mesh_.stages.world_size(), options().balance,
                                                is_pipeline() ? "the Sequential" : "the module");
  PlacedTensors tensors = lay_out(module, units, stages, mesh_);
  const bool gathers = kind().zero_stage == 3 && mesh_.shards.world_size() > 1;
  if (gathers && std::ranges::none_of(tensors, [](const PlacedTensor& each) {
        return each.is_parameter && each.units.size() == 1 && !each.units.contains(kOutsideUnits);
      })) {
    misconfigured(
        "Stage 3 gathers one unit at a time, but the module has none with parameters. Make its "
        "blocks lockstep::Units, put its layers into a lockstep::Sequential, or set stage=2.");
  }
  Placed& placed =
      placed_.emplace(module, std::move(tensors), mesh_,
                      StoreOptions{gathers, narrow_, bucket_bytes(options().bucket_cap_mb)});
  if (root_device().is_cpu()) placed.reuse.emplace();
  adopt(module);
  placed.store.refuse_ties();
  placed.store.place();

  if (gathers) placed.gathered.emplace(placed.store, mesh_.shards);
  if (sequential != nullptr) {
    placed.sequential.emplace(mesh_, microbatches());
    sequential->whole_slot.runner = [&placed](UnitCall& call) {
      placed.sequential->run_whole(call);
    };
    placed.slots.push_back(&sequential->whole_slot);
  } else if (mesh_.last_stage() > 0 || microbatches() > 1) {
    placed.interleaved.emplace(mesh_, units, stages);
  }
  attach_units(units, stages);
  attach_split_layers();
  watch_placeholders();
  share_generators(mesh_, {});
}

void MeshStrategy::attach_units(const std::vector<FoundUnit>& units,
                                const std::vector<int>& stages) {
  Placed& placed = *placed_;
  for (int i = 0; i < std::ssize(units); ++i) {
    UnitSlot* slot = placed.slots.emplace_back(units[i].slot);
    const bool staged = placed.interleaved && mesh_.last_stage() > 0 && units[i].parent < 0;
    if (placed.sequential && stages[i] != mesh_.stage()) slot->runner = SequentialPipeline::skip;
    if (!staged && !placed.gathered) continue;
    slot->runner = [&placed, slot, i, staged](UnitCall& call) {
      const auto compute = [&] { slot->compute(call); };
      const auto here = [&] {
        placed.gathered ? placed.gathered->run(i, call, compute) : compute();
      };
      staged ? placed.interleaved->run(i, call, here) : here();
    };
  }
}

void MeshStrategy::attach_split_layers() {
  if (mesh_.tensor.world_size() == 1) return;
  Placed& placed = *placed_;
  placed.tensor_ranks = std::make_shared<TensorRanks>(TensorRanks{mesh_.tensor});
  placed_tensor_ranks() = placed.tensor_ranks;
  for (const auto& each : placed.layers) {
    auto* layer = dynamic_cast<SplitLayer*>(each.get());
    if (layer == nullptr) continue;
    layer->tensor_ranks = placed.tensor_ranks;
    const Cut weight = layer->cuts().front();
    if (weight.dim == 0) placed.tensor_ranks->widths.insert(weight.parameter.size(0));
  }
  for (const auto& each : module().named_parameters()) {
    if (each->defined() && placed.store.find(*each)->split)
      placed.split_names.push_back(each.key());
  }
}

void MeshStrategy::watch_placeholders() {
  Placed& placed = *placed_;
  if (!placed.gathered && mesh_.last_stage() == 0) return;
  placed.watch.emplace(
      is_mesh() ? "its unit's forward pass" : "the Sequential's forward pass",
      placed.sequential ? "another pipeline stage holds it."
      : is_mesh() ? "a rank has it only there. Call the unit through forward, tie a SplitLinear to "
                    "the weight, or keep the parameter outside any unit."
                  : "ZeRO stage 3 gathers a layer only while that runs it. Call the layers through "
                    "forward, keep the parameter outside the Sequential, or set stage=2.");
  for (const PlacedTensor& each : placed.store.tensors()) {
    if (each.is_sliced()) placed.watch->add(each.name, each.tensor);
  }
}

void MeshStrategy::set_site(CallSite site) {
  site_ = site;
  if (placed_->gathered) placed_->gathered->set_site(site);
  if (placed_->sequential) placed_->sequential->set_site(site);
}

void MeshStrategy::wrap(const Optimizers& optimizers, CallSite site) {
  Placed& placed = *placed_;
  set_site(site);
  if (placed.interleaved && !module().automatic_optimization) {
    misconfigured(
        "The mesh's pipeline runs the backward passes itself, so it needs automatic optimization.");
  }
  placed.store.refuse_ties();
  ShardedOptimizers::check(optimizers, placed.store, mesh_, narrow_.has_value());
  check_same_model(module(), mesh_.data, site);
  placed.store.make_buckets(site);
  share_buffers(site);
  optimizers_.emplace(optimizers, placed.store, mesh_);
  for (const PlacedTensor& each : placed.store.tensors()) {
    if (!each.part.first) placed.copies.insert(each.held.unsafeGetTensorImpl());
  }
  const bool alone = mesh_.data.world_size() == 1;
  placed.flow.emplace(
      placed.store, mesh_,
      FlowOptions{.scatters_always = placed.store.slices() &&
                                     (kind().zero_stage > 1 || mesh_.shards.world_size() == 1),
                  .allows_unused = options().find_unused_parameters || is_pipeline() || alone,
                  .uneven = may_be_uneven()});
  if (placed.gathered) {
    placed.gathered->train(*placed.flow);
    placed.gathered->set_uneven(may_be_uneven());
  }
  Strategy::wrap(optimizers_->unsharded(), site);
}

void MeshStrategy::release(bool failed) {
  Placed& placed = *placed_;
  if (placed.watch && !failed) placed.watch->warn();
  placed.watch.reset();
  if (placed.gathered && !failed) placed.gathered->drop_what_is_ahead();
  placed.gathered.reset();
  placed.flow.reset();
  if (optimizers_) optimizers_->release();
  for (const PlacedTensor& each : placed.store.tensors()) {
    each.tensor.mutable_grad().reset();
    each.held.mutable_grad().reset();
  }
  failed ? placed.store.abandon() : placed.store.release(options().gather_at_end);
  placed_.reset();
  Strategy::release(failed);
}

void MeshStrategy::begin_step(CallSite site) {
  set_site(site);
  share_buffers(site);
  share_generators(mesh_, site);
}

at::Tensor MeshStrategy::training_step(const Batch& batch, int64_t index) {
  Placed& placed = *placed_;
  if (placed.sequential) placed.sequential->forget_passes();
  const auto end = c10::make_scope_exit([&] {
    if (placed.gathered) placed.gathered->end_forward();
    if (placed.tensor_ranks) placed.tensor_ranks->forget_input();
  });
  const auto step = [&] { return Strategy::training_step(batch, index); };
  return placed.watch ? placed.watch->training_step(step) : step();
}

void MeshStrategy::run_pass(const std::function<void()>& backward, bool last) {
  Placed& placed = *placed_;
  if (placed.tensor_ranks) placed.tensor_ranks->forget_input();
  if (placed.gathered) placed.gathered->end_forward();
  placed.flow->begin_pass(last, site_);
  const auto leave = c10::make_scope_exit([&] { placed.flow->cancel_pass(); });
  if (backward) {
    backward();
    placed.flow->check_all_used();
  }
  if (placed.gathered) placed.gathered->finish();
  placed.flow->end_pass();
}

void MeshStrategy::backward(const at::Tensor& loss, const BackwardOptions& options, CallSite site) {
  Placed& placed = *placed_;
  if (placed.interleaved) {
    misconfigured(
        "The mesh's pipeline runs forward and backward passes in turn, so it must be given the "
        "step, and not its loss. Call forward_backward.");
  }
  set_site(site);
  if (placed.watch) placed.watch->check(loss);
  run_pass(
      [&] {
        if (placed.sequential) {
          Strategy::backward(loss, options, site);
          placed.sequential->backward(options.retain_graph);
        } else if (loss.defined() && loss.requires_grad()) {
          loss.backward({}, options.retain_graph);
        }
      },
      options.reduce);
}

Loss MeshStrategy::interleaved_step(const Batch& batch, int64_t index, const Interleaving& loop) {
  Placed& placed = *placed_;
  set_site(loop.site);
  // A stage that has used a placeholder may never see the loss that it spoils.
  const auto refuse_if_used = [&] {
    if (placed.watch) placed.watch->refuse_if_used();
  };
  const InterleavedPipeline::Passes passes{
      .forward =
          [&](const Batch& part) {
            try {
              at::Tensor loss = training_step(part, index);
              refuse_if_used();
              return loss;
            } catch (...) {
              refuse_if_used();
              throw;
            }
          },
      .backward =
          [&](const std::function<void()>& backward, bool last) {
            const ScopedAutocast full_precision(root_device().type(), std::nullopt);
            run_pass(backward, last && loop.reduce);
          }};
  return placed.interleaved->train(module(), batch, microbatches(), passes, loop);
}

void MeshStrategy::shadow_batch(bool reduce, CallSite site) {
  set_site(site);
  const int64_t passes = placed_->interleaved ? microbatches() : 1;
  for (int64_t i = 1; i <= passes; ++i) run_pass({}, reduce && i == passes);
}

std::vector<at::Tensor> MeshStrategy::parameters_with_gradients_elsewhere() {
  std::vector<at::Tensor> parameters;
  for (const PlacedTensor& each : placed_->store.tensors()) {
    if (each.is_parameter && each.is_sliced()) parameters.push_back(each.tensor);
  }
  return parameters;
}

at::Tensor MeshStrategy::gradient_norm(const torch::optim::Optimizer& optimizer) {
  std::vector<at::Tensor> counted = parameters_of(optimizer);
  std::erase_if(counted, [&](const at::Tensor& each) {
    return placed_->copies.contains(each.unsafeGetTensorImpl()) || !each.grad().defined() ||
           each.numel() == 0;
  });
  const at::Tensor squares = counted.empty()
                                 ? at::zeros({}, at::dtype(at::kDouble).device(root_device()))
                                 : squared_gradient_norm(counted);
  communicator().all_reduce(squares, Communicator::Op::SUM, "gradient norm", site_);
  return squares.sqrt();
}

void MeshStrategy::optimizer_step(torch::optim::Optimizer& optimizer) {
  if (placed_->gathered) placed_->gathered->drop_what_is_ahead();
  optimizers_->step(optimizer);
  weights_changed();
}

void MeshStrategy::weights_changed() {
  if (placed_->gathered) placed_->gathered->drop_what_is_ahead();
  placed_->store.forget_originals();
  placed_->store.gather_buckets(site_);
}

void MeshStrategy::load_weights(const State& weights) {
  for (const auto& [name, part, values] : held_weights()) {
    values.copy_(part.cut_from(weights.get<at::Tensor>(name)).view(values.sizes()));
  }
  weights_changed();
}

void MeshStrategy::begin_evaluation() {
  share_buffers({});
  share_generators(mesh_, {});
  if (placed_->gathered) placed_->gathered->set_uneven(true);
}

Batch MeshStrategy::evaluation_step(const Step& step, const Batch& batch) {
  const auto run = [&] { return Strategy::evaluation_step(step, batch); };
  return placed_->watch ? placed_->watch->evaluation_step(run) : run();
}

void MeshStrategy::end_evaluation() {
  if (!placed_->gathered) return;
  placed_->gathered->finish();
  placed_->gathered->set_uneven(may_be_uneven());
}

}  // namespace lockstep::internal
