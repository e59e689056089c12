#include "lockstep/framework/strategies/internal/mesh/weight_store.h"

#include <ranges>

#include <ATen/ATen.h>

#include "lockstep/framework/layers/internal/hollow.h"
#include "lockstep/framework/strategies/internal/mesh/assemble.h"
#include "lockstep/framework/strategies/internal/placeholder.h"
#include "lockstep/framework/strategies/internal/replicas.h"

namespace lockstep::internal {
namespace {

constexpr std::string_view kInitial = "initial parameters";

/// Those that begin at one element of one storage, as set_data ties them.
std::vector<std::vector<PlacedTensor*>> sharing_memory(PlacedTensors& tensors) {
  std::map<std::pair<const void*, int64_t>, size_t> places;
  std::vector<std::vector<PlacedTensor*>> sets;
  for (PlacedTensor& each : tensors) {
    if (!each.tensor.has_storage() || each.tensor.numel() == 0) continue;
    const auto [place, added] = places.try_emplace(
        {each.tensor.storage().unsafeGetStorageImpl(), each.tensor.storage_offset()}, sets.size());
    if (added) sets.emplace_back();
    sets[place->second].push_back(&each);
  }
  std::erase_if(sets, [](const auto& set) { return set.size() == 1; });
  return sets;
}

at::Tensor copy_on(at::Device device, const at::Tensor& values) {
  return at::empty(values.sizes(), at::dtype(values.scalar_type()).device(device))
      .copy_(values.detach());
}

}  // namespace

WeightStore::WeightStore(torch::nn::Module& module, PlacedTensors tensors, Mesh& mesh,
                         StoreOptions options)
    : module_(module),
      mesh_(mesh),
      options_(options),
      tensors_(std::move(tensors)),
      shared_(module) {
  for (PlacedTensor& each : tensors_) by_tensor_[each.tensor.unsafeGetTensorImpl()] = &each;
  for (const auto& set : sharing_memory(tensors_)) overlapping_.insert(set.begin(), set.end());
}

const PlacedTensor* WeightStore::find(const at::Tensor& tensor) const {
  const auto found = by_tensor_.find(tensor.unsafeGetTensorImpl());
  return found == by_tensor_.end() ? nullptr : found->second;
}

bool WeightStore::slices() const {
  return mesh_.shards.world_size() > 1 || mesh_.tensor.world_size() > 1 || options_.narrow;
}

void WeightStore::refuse_ties() const {
  const char* who = mesh_.shards.world_size() > 1 ? "ZeRO" : slices() ? "the mesh" : "the pipeline";
  SharedMemory(module_).refuse(who, [&](const at::Tensor& one, const at::Tensor& other) {
    if (find(one) == nullptr || find(other) == nullptr) return false;
    if (find(one)->stages != find(other)->stages || find(one)->split || find(other)->split)
      return false;
    // Those can be cut into the same slices.
    return !slices() ||
           (one.is_contiguous() && other.is_contiguous() && one.numel() == other.numel() &&
            one.storage_offset() == other.storage_offset());
  });
}

bool WeightStore::is_transient(const PlacedTensor& placed) const {
  return options_.gathers_units && placed.is_parameter && placed.units.size() == 1 &&
         !placed.units.contains(kOutsideUnits) && !overlapping_.contains(&placed);
}

bool WeightStore::is_whole_everywhere(const PlacedTensor& placed) const {
  return std::ssize(placed.stages) == mesh_.stages.world_size() && !placed.split &&
         !is_transient(placed) && placed.tensor.scalar_type() == placed.dtype;
}

at::ScalarType WeightStore::working_dtype(const PlacedTensor& placed) const {
  const bool narrows = placed.dtype == at::kFloat && placed.may_narrow;
  return narrows ? options_.narrow.value_or(placed.dtype) : placed.dtype;
}

void WeightStore::make_transient_groups() {
  using Key = std::tuple<int, at::ScalarType, at::ScalarType, bool>;
  std::map<Key, std::vector<PlacedTensor*>> groups;
  for (PlacedTensor& each : tensors_) {
    if (!each.here || !is_transient(each)) continue;
    groups[{*each.units.begin(), each.dtype, working_dtype(each), each.tensor.requires_grad()}]
        .push_back(&each);
  }
  for (auto& [key, members] : groups) {
    transient_[std::get<0>(key)].emplace_back(std::move(members), FlatGroup::Kind::kTransient,
                                              std::get<2>(key), mesh_);
  }
}

// One rank may have looked at a hollow tensor, and ranks may have been seeded differently.
std::vector<WeightStore::Source> WeightStore::agree_on_sources() {
  std::vector<double> own;
  std::vector<int64_t> seeds;
  for (const PlacedTensor& each : tensors_) {
    const Hollow* hollow = hollow_of(each.tensor);
    const bool serves = hollow != nullptr && (!hollow->only || each.part.size() == 0 ||
                                              hollow->only->boxes() == each.part.boxes());
    own.push_back(static_cast<double>(serves              ? Source::kRecipe
                                      : hollow != nullptr ? Source::kOtherParts
                                                          : Source::kMemory));
    seeds.push_back(hollow != nullptr ? static_cast<int64_t>(hollow->seed) : 0);
  }
  std::vector<Source> sources;
  if (own.empty()) return sources;
  for (const double each : mesh_.world.reduce_numbers(own, Communicator::Op::MAX, kInitial, {}))
    sources.push_back(static_cast<Source>(each));
  built_hollow_ = std::ranges::count(sources, Source::kMemory) < std::ssize(sources);
  if (!built_hollow_) return sources;
  at::Tensor agreed = at::tensor(seeds).to(mesh_.world.transport_device());
  mesh_.world.broadcast(agreed, 0, kInitial, {});
  agreed = agreed.cpu();
  for (size_t i = 0; i < seeds.size(); ++i) {
    if (Hollow* hollow = hollow_of(tensors_[i].tensor))
      hollow->seed = agreed.data_ptr<int64_t>()[i];
  }
  return sources;
}

at::Tensor WeightStore::first_values(const PlacedTensor& placed, Source source) const {
  const Hollow* hollow = hollow_of(placed.tensor);
  if (source == Source::kOtherParts) {
    return placed.part.cut_from(assemble_everywhere(*hollow->only, hollow->recipe(*hollow->only, 0),
                                                    at::kCPU, mesh_.world, kInitial));
  }
  if (!placed.here) return {};
  if (source == Source::kRecipe) return hollow->recipe(placed.part, hollow->seed);
  const at::Tensor whole = copy_on(mesh_.world.transport_device(), placed.tensor);
  for (const Communicator* ranks : {&mesh_.tensor, &mesh_.data})
    ranks->broadcast(whole, 0, kInitial, {});
  return placed.part.cut_from(whole);
}

void WeightStore::place() {
  const at::Device device = mesh_.world.device();
  make_transient_groups();
  const std::vector<Source> sources = agree_on_sources();
  for (size_t i = 0; i < tensors_.size(); ++i) {
    PlacedTensor& each = tensors_[i];
    const bool stays = each.here && !each.split && !each.is_sliced();
    if (stays && sources[i] != Source::kOtherParts) {
      fill_in(each.tensor);
      if (!overlapping_.contains(&each) && sources[i] == Source::kRecipe)
        each.tensor.set_data(each.tensor.detach().to(device));
      continue;
    }
    originals_[&each] = each.tensor.variable_data();
    const at::Tensor values = first_values(each, sources[i]);
    if (!each.here) {
      each.tensor.set_data(placeholder(each.part.block.sizes, each.dtype, device));
      each.held = at::empty({0}, at::dtype(each.dtype).device(device));
    } else if (each.is_sliced()) {
      each.held.copy_(values);
    } else {
      each.tensor.set_data(copy_on(device, values.view(each.part.block.sizes)));
    }
  }
  for (const auto& [unit, groups] : transient_) std::ranges::for_each(groups, &FlatGroup::hide);
  move_module(module_, device);
  share_within_model({});
}

void WeightStore::share_within_model(CallSite site) {
  std::vector<at::Tensor> unsplit;
  std::map<std::vector<int>, std::vector<at::Tensor>> by_stages;
  for (const PlacedTensor& each : tensors_) {
    if (each.is_sliced()) continue;
    if (!each.split) unsplit.push_back(each.tensor);
    if (each.stages.size() > 1) by_stages[each.stages].push_back(each.tensor);
  }
  copy_from_rank_zero(unsplit, mesh_.tensor, options_.bucket_bytes, kInitial, site);
  for (const auto& [stages, tensors] : by_stages) {
    copy_from_rank_zero(tensors, mesh_.on_stages(stages), options_.bucket_bytes, kInitial, site);
  }
}

void WeightStore::make_buckets(CallSite site) {
  share_within_model(site);  // configure_optimizers may have changed some.
  std::vector<at::Tensor> whole;
  for (PlacedTensor& each : tensors_) {
    if (each.is_parameter && !each.is_sliced()) whole.push_back(each.tensor);
    each.trains = each.here && each.is_parameter && each.tensor.requires_grad();
  }
  copy_from_rank_zero(std::exchange(whole, {}), mesh_.data, options_.bucket_bytes, kInitial, site);

  using Kind = FlatGroup::Kind;
  const Kind kind = slices() ? Kind::kResident : Kind::kUnsliced;
  for (const auto& set :
       slices() ? sharing_memory(tensors_) : decltype(sharing_memory(tensors_))()) {
    const FlatGroup* first = nullptr;
    for (PlacedTensor* each : set) {
      if (!each->trains || each->is_sliced()) continue;
      const FlatGroup& own =
          buckets_.emplace_back(std::vector{each}, kind, each->dtype, mesh_, first);
      if (first == nullptr) first = &own;
    }
    for (const PlacedTensor* each : first != nullptr ? set : std::vector<PlacedTensor*>()) {
      const at::Tensor& source = first->members()[0]->tensor;
      if (source.is_same(each->tensor)) continue;
      each->tensor.set_data(source.variable_data().view(each->tensor.sizes()));
      twins_.emplace_back(source, each->tensor);
    }
  }

  // What several stages hold comes last, since this one may not use it.
  using Key = std::tuple<bool, std::vector<int>, at::ScalarType, at::ScalarType>;
  std::map<Key, std::vector<PlacedTensor*>> alike;
  for (PlacedTensor& each : tensors_ | std::views::reverse) {
    if (!each.trains || each.is_sliced()) continue;
    alike[{each.stages.size() > 1, each.stages, each.dtype, working_dtype(each)}].push_back(&each);
  }
  for (const auto& [key, all] : alike) {
    std::vector<PlacedTensor*> members;
    int64_t bytes = 0;
    for (PlacedTensor* each : all) {
      members.push_back(each);
      // By the whole, so that all tensor ranks make the same buckets.
      bytes += c10::multiply_integers(each->part.whole) * c10::elementSize(each->dtype) /
               (each->split ? mesh_.tensor.world_size() : 1);
      if (bytes < options_.bucket_bytes && each != all.back()) continue;
      buckets_.emplace_back(std::exchange(members, {}), kind, std::get<3>(key), mesh_);
      bytes = 0;
    }
  }
  for (PlacedTensor& each : tensors_) {
    if (each.is_sliced() && each.is_parameter) each.held.set_requires_grad(each.trains);
  }
}

void WeightStore::gather_buckets(CallSite site) {
  for (FlatGroup& bucket : buckets_) bucket.start_gather(site);
  for (FlatGroup& bucket : buckets_) bucket.finish_gather();
}

void WeightStore::forget_originals() { originals_.clear(); }

HeldTensor WeightStore::held_of(const std::string& name, const PlacedTensor& placed) const {
  return {name, placed.part, placed.held.detach()};
}

std::vector<HeldTensor> WeightStore::held_weights() const {
  std::vector<HeldTensor> held;
  for (const auto& [name, tensor] : named_tensors(module_)) {
    if (const PlacedTensor* placed = find(tensor)) {
      held.push_back(held_of(name, *placed));
    } else {  // It has been registered since.
      held.push_back({name, Part::all_of(tensor.sizes()), tensor.detach()});
      held.back().part.first = mesh_.world.rank() == 0;
    }
  }
  return held;
}

State WeightStore::whole_weights() const {
  State all;
  std::map<const PlacedTensor*, at::Tensor> wholes;
  for (const auto& [name, tensor] : named_tensors(module_)) {
    const PlacedTensor* placed = find(tensor);
    const bool may_differ = placed != nullptr && !placed->is_parameter && mesh_.last_stage() > 0;
    if (placed == nullptr || (is_whole_everywhere(*placed) && !may_differ)) {
      all.set(name, tensor.detach());
      continue;
    }
    if (!wholes.contains(placed))
      wholes[placed] = assemble_on_rank_zero(placed->part, placed->held, mesh_.world, "weights");
    all.set(name, wholes[placed]);
  }
  return all;
}

void WeightStore::release(std::optional<bool> gathered) {
  const bool gathers = gathered.value_or(!built_hollow_);
  std::vector<at::Tensor> values;
  for (const PlacedTensor& each : tensors_) {
    const bool may_differ = !each.is_parameter && mesh_.last_stage() > 0;
    if (is_whole_everywhere(each) && !may_differ) {
      values.push_back(each.is_sliced() ? copy_on(at::kCPU, each.tensor) : at::Tensor());
    } else if (gathers || !each.is_parameter) {
      values.push_back(
          assemble_everywhere(each.part, each.held, at::kCPU, mesh_.world, "final parameters"));
    } else {
      const at::Tensor held = each.held.detach();
      const at::Tensor own = is_transient(each) ? held.cpu() : copy_on(at::kCPU, held);
      values.push_back(make_divided(
          {each.name, each.part, own}, each.dtype,
          "is divided among the ranks, since the module was built without storage. Use it through "
          "a mesh, load it from a checkpoint, or set the strategy's gather_at_end."));
    }
  }
  for (size_t i = 0; i < values.size(); ++i) {
    if (values[i].defined()) tensors_[i].tensor.set_data(values[i]);
  }
  for (const auto& [first, second] : twins_) second.set_data(first.detach().view(second.sizes()));
  if (gathers && mesh_.last_stage() > 0) {
    move_module(module_, at::kCPU);
    shared_.restore();
  }
}

void WeightStore::abandon() {
  for (const PlacedTensor& each : tensors_) {
    const at::Tensor& tensor = each.tensor;
    if (originals_.contains(&each)) {
      tensor.set_data(originals_.at(&each));
    } else if (tensor.sizes() == each.part.whole && tensor.scalar_type() == each.dtype &&
               (!is_placeholder(tensor) || (each.here && !is_transient(each)))) {
      if (each.is_sliced() && hollow_of(tensor) == nullptr)
        tensor.set_data(copy_on(at::kCPU, tensor));
    } else if (built_hollow_) {
      tensor.set_data(make_divided({each.name, Part::none_of(each.part.whole)}, each.dtype,
                                   "was lost when the job failed. Load it from a checkpoint."));
    } else {
      tensor.set_data(copy_on(at::kCPU, placeholder(each.part.whole, each.dtype, at::kCPU)));
    }
  }
  for (const auto& [first, second] : twins_) second.set_data(first.detach().view(second.sizes()));
}

State weights_at_rest(const torch::nn::Module& module, const Communicator& ranks) {
  State all;
  const auto tensors = named_tensors(module);
  const std::vector<HeldTensor> held = held_tensors(module, ranks.rank() == 0);
  for (size_t i = 0; i < held.size(); ++i) {
    const auto& [name, part, values] = held[i];
    const bool divided = hollow_of(tensors[i].second) != nullptr;
    all.set(name, divided ? assemble_on_rank_zero(part, values, ranks, "weights") : values);
  }
  return all;
}

}  // namespace lockstep::internal
