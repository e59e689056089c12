#include "lockstep/framework/layers/internal/unit_call.h"

#include <fmt/format.h>

#include "lockstep/framework/errors.h"
#include "lockstep/framework/layers/internal/recomputation.h"

namespace lockstep::internal {
namespace {

class TensorVisitor final : public Walker {
 public:
  explicit TensorVisitor(const UnitCall::Visit& visit) : visit_(visit) {}
  void tensor(at::Tensor& tensor) override { visit_(tensor); }

 private:
  const UnitCall::Visit& visit_;
};

/// `slot` is the one that the module's container has for it, if any.
void find_units(torch::nn::Module& module, const std::string& path, UnitSlot* slot, int parent,
                std::vector<FoundUnit>& found) {
  if (auto* unit = dynamic_cast<IsUnit*>(&module)) slot = &unit->unit_slot;
  if (slot != nullptr) {
    if (std::ranges::count(found, slot, &FoundUnit::slot) > 0) return;  // It has two names.
    found.push_back({path, &module, slot, parent});
    parent = static_cast<int>(found.size()) - 1;
  }
  auto* container = parent < 0 ? dynamic_cast<HasUnits*>(&module) : nullptr;
  const auto children = module.named_children();
  for (size_t i = 0; i < children.size(); ++i) {
    const bool listed = container != nullptr && i < container->unit_slots.size();
    find_units(*children[i].value(), (path.empty() ? "" : path + ".") + children[i].key(),
               listed ? &container->unit_slots[i] : nullptr, parent, found);
  }
}

}  // namespace

void UnitCall::for_each_argument(const Visit& visit) {
  TensorVisitor visitor(visit);
  walk_arguments(visitor);
}

void UnitCall::for_each_result(const Visit& visit) {
  TensorVisitor visitor(visit);
  walk_result(visitor);
}

void UnitSlot::compute(UnitCall& call) const {
  if (recompute == Recompute::kNone || !at::GradMode::is_enabled()) return call.run();
  run_recomputed(call, recompute);
}

std::vector<FoundUnit> units_in(torch::nn::Module& module) {
  std::vector<FoundUnit> found;
  const auto* other = dynamic_cast<StandsFor*>(&module);
  find_units(other != nullptr ? *other->original : module, "", nullptr, -1, found);
  return found;
}

void throw_no_empty_result(const std::type_info& type) {
  throw MisconfigurationError(
      fmt::format("A unit of another pipeline stage returns a {}, which has no default "
                  "constructor. Return tensors, or a tuple or plain struct of them.",
                  c10::demangle(type.name())));
}

}  // namespace lockstep::internal
