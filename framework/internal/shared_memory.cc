#include "lockstep/framework/internal/shared_memory.h"

#include <algorithm>
#include <map>
#include <set>

#include <ATen/ATen.h>
#include <fmt/format.h>

#include "lockstep/framework/errors.h"

namespace lockstep::internal {

std::vector<std::pair<std::string, at::Tensor>> named_tensors(const torch::nn::Module& module) {
  auto tensors = module.named_parameters().pairs();
  std::ranges::copy(module.named_buffers().pairs(), std::back_inserter(tensors));
  std::erase_if(tensors, [](const auto& each) { return !each.second.defined(); });
  return tensors;
}

int64_t SharedMemory::View::end() const {
  int64_t last = offset;
  for (int64_t d = 0; d < tensor.dim(); ++d) last += (tensor.size(d) - 1) * strides[d];
  return last + 1;
}

at::Tensor SharedMemory::View::in(const at::Tensor& memory) const {
  return memory.as_strided(tensor.sizes(), strides, offset);
}

// Columns of one matrix lie among each other, and yet have no element in common.
bool SharedMemory::View::overlaps(const View& other) const {
  if (end() <= other.offset || other.end() <= offset) return false;
  const at::Tensor marks = at::zeros({std::max(end(), other.end())}, at::kBool);
  in(marks).fill_(true);
  return other.in(marks).any().item<bool>();
}

SharedMemory::SharedMemory(const torch::nn::Module& module) {
  const auto parameters = module.named_parameters();
  std::set<const void*> seen;
  std::map<std::pair<const void*, at::ScalarType>, size_t> places;
  for (const auto& [name, tensor] : named_tensors(module)) {
    if (!tensor.has_storage() || tensor.numel() == 0) continue;
    if (!seen.insert(tensor.unsafeGetTensorImpl()).second) continue;
    const auto [place, added] = places.emplace(
        std::pair(tensor.storage().unsafeGetStorageImpl(), tensor.scalar_type()), groups_.size());
    if (added) groups_.emplace_back();
    groups_[place->second].push_back(
        {name, tensor, tensor.strides().vec(), tensor.storage_offset(), parameters.contains(name)});
  }
  for (std::vector<View>& group : groups_) {
    const std::vector<View> all = group;
    std::erase_if(group, [&](const View& one) {
      return std::ranges::none_of(
          all, [&](const View& other) { return other.name != one.name && one.overlaps(other); });
    });
  }
  std::erase_if(groups_, [](const auto& group) { return group.empty(); });
}

void SharedMemory::restore() const {
  for (const std::vector<View>& group : groups_) {
    const at::Tensor& first = group.front().tensor;
    if (first.is_alias_of(group.back().tensor)) continue;
    const at::Tensor memory =
        at::zeros({std::ranges::max(group, {}, &View::end).end()}, first.detach().options());
    for (const View& view : group)
      view.tensor.set_data(view.in(memory).copy_(view.tensor.detach()));
  }
}

void SharedMemory::refuse(
    std::string_view who,
    const std::function<bool(const at::Tensor&, const at::Tensor&)>& allowed) const {
  for (const std::vector<View>& group : groups_) {
    for (auto one = group.begin(); one != group.end() && one->is_parameter; ++one) {
      for (auto other = one + 1; other != group.end(); ++other) {
        if ((allowed && allowed(one->tensor, other->tensor)) || !one->overlaps(*other)) continue;
        throw MisconfigurationError(
            fmt::format("{} and {} are two tensors that share storage, and {} would part them. "
                        "Keep one, and use it in both places.",
                        one->name, other->name, who));
      }
    }
  }
}

void move_module(torch::nn::Module& module, at::Device device) {
  const SharedMemory shared(module);
  module.to(device);
  shared.restore();
}

}  // namespace lockstep::internal
