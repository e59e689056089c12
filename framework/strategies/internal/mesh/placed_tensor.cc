#include "lockstep/framework/strategies/internal/mesh/placed_tensor.h"

#include <numeric>

#include <torch/nn/modules/linear.h>

#include "lockstep/framework/internal/require.h"
#include "lockstep/framework/internal/shared_memory.h"

namespace lockstep::internal {
namespace {

class Survey {
 public:
  Survey(const std::vector<FoundUnit>& units, const Mesh& mesh) : mesh_(mesh) {
    for (int i = 0; i < std::ssize(units); ++i) {
      unit_at_[units[i].path] = i;
      if (dynamic_cast<IsUnit*>(units[i].module) != nullptr) unit_of_[units[i].module] = i;
    }
  }

  PlacedTensors take(torch::nn::Module& module) {
    const auto parameters = module.named_parameters();
    for (const auto& [name, tensor] : named_tensors(module)) {
      if (by_tensor_.contains(tensor.unsafeGetTensorImpl())) continue;
      by_tensor_[tensor.unsafeGetTensorImpl()] =
          &tensors_.emplace_back(PlacedTensor{.name = name,
                                              .tensor = tensor,
                                              .is_parameter = parameters.contains(name),
                                              .dtype = tensor.scalar_type(),
                                              .part = Part::all_of(tensor.sizes()),
                                              .held = tensor});
    }
    visit(module, "", kOutsideUnits);
    return std::move(tensors_);
  }

 private:
  void visit(torch::nn::Module& module, const std::string& path, int unit) {
    if (unit_at_.contains(path)) unit = unit_at_.at(path);
    if (unit_of_.contains(&module)) unit = unit_of_.at(&module);
    if (unit == kOutsideUnits && mesh_.last_stage() > 0 &&
        module.named_buffers(/*recurse=*/false).contains("running_mean")) {
      misconfigured(
          "{} keeps running statistics outside any unit, where no one pipeline stage sees all that "
          "it should. Make it a lockstep::Unit.",
          path);
    }
    std::vector<at::Tensor> used = module.parameters(/*recurse=*/false);
    std::ranges::copy(module.buffers(/*recurse=*/false), std::back_inserter(used));
    // A head may have been given another layer's weight, which it does not register.
    if (const auto* linear = module.as<torch::nn::LinearImpl>()) used.push_back(linear->weight);
    const auto* layer =
        mesh_.tensor.world_size() > 1 ? dynamic_cast<SplitLayer*>(&module) : nullptr;
    const std::vector<Cut> cuts = layer != nullptr ? layer->cuts() : std::vector<Cut>();
    // The CPU's kernels for these want float32 parameters.
    const bool is_norm =
        module.name().starts_with("torch::nn::") && module.name().find("Norm") != std::string::npos;
    for (const at::Tensor& each : used) {
      const auto found = by_tensor_.find(each.unsafeGetTensorImpl());
      if (found == by_tensor_.end()) continue;
      PlacedTensor& placed = *found->second;
      const auto cut =
          std::ranges::find_if(cuts, [&](auto& one) { return one.parameter.is_same(each); });
      const Box block = cut == cuts.end() ? Part::all_of(each.sizes()).block : block_of(*cut, path);
      if (!placed.units.empty() && block != placed.part.block) {
        misconfigured(
            "{} is also used by {}, which divides it in another way among the tensor ranks. Tie a "
            "SplitEmbedding only to a SplitLinear's columns.",
            placed.name, path);
      }
      placed.part.block = block;
      placed.part.end = c10::multiply_integers(block.sizes);
      placed.split = cut != cuts.end();
      placed.may_narrow &= !is_norm;
      placed.units.insert(unit);
    }
    for (const auto& child : module.named_children()) {
      visit(*child.value(), (path.empty() ? "" : path + ".") + child.key(), unit);
    }
  }

  Box block_of(const Cut& cut, const std::string& path) const {
    const int ranks = mesh_.tensor.world_size();
    const int64_t size = cut.parameter.size(cut.dim);
    if (cut.heads % ranks != 0) {
      misconfigured("{} has {} heads, which {} tensor ranks cannot divide evenly.", path, cut.heads,
                    ranks);
    }
    if (size < ranks) {
      misconfigured("{} has {} features to divide, which are too few for {} tensor ranks.", path,
                    size, ranks);
    }
    Box block = Part::all_of(cut.parameter.sizes()).block;
    const int64_t start = block.offsets[cut.dim] = start_of_share(size, mesh_.tensor.rank(), ranks);
    block.sizes[cut.dim] = start_of_share(size, mesh_.tensor.rank() + 1, ranks) - start;
    return block;
  }

  const Mesh& mesh_;
  std::map<std::string, int> unit_at_;
  std::map<const torch::nn::Module*, int> unit_of_;
  PlacedTensors tensors_;
  std::map<const void*, PlacedTensor*> by_tensor_;
};

}  // namespace

PlacedTensors lay_out(torch::nn::Module& module, const std::vector<FoundUnit>& units,
                      const std::vector<int>& stage_of_unit, const Mesh& mesh) {
  PlacedTensors tensors = Survey(units, mesh).take(module);
  if (mesh.tensor.world_size() > 1 && std::ranges::none_of(tensors, &PlacedTensor::split)) {
    misconfigured(
        "The mesh has {} tensor ranks, but the module has 0 layers for them to divide. Use "
        "lockstep::SplitLinear and SplitEmbedding, or set tensor=1.",
        mesh.tensor.world_size());
  }
  for (PlacedTensor& each : tensors) {
    if (each.units.contains(kOutsideUnits)) {
      each.stages.resize(mesh.last_stage() + 1);
      std::iota(each.stages.begin(), each.stages.end(), 0);
    } else {
      std::set<int> stages;
      for (const int unit : each.units) stages.insert(stage_of_unit[unit]);
      each.stages.assign(stages.begin(), stages.end());
    }
    each.here = std::ranges::count(each.stages, mesh.stage()) > 0;
    if (!each.here) each.part.end = 0;
    // Only the last stage runs all the code outside units, which may change a buffer.
    each.part.first = mesh.stage() == each.stages.back() && mesh.data.rank() == 0 &&
                      (each.split || mesh.tensor.rank() == 0);
  }
  return tensors;
}

}  // namespace lockstep::internal
