#include "lockstep/framework/data/batch.h"

#include <algorithm>

#include <ATen/ATen.h>
#include <fmt/format.h>
#include <fmt/ranges.h>

#include "lockstep/framework/errors.h"

namespace lockstep {

Batch::Batch(std::initializer_list<Entry> entries) {
  for (const auto& [name, tensor] : entries) set(name, tensor);
}

const at::Tensor& Batch::operator[](std::string_view name) const {
  const auto found = std::ranges::find(entries_, name, &Entry::first);
  if (found != entries_.end()) return found->second;
  std::vector<std::string> names(entries_.size());
  std::ranges::transform(entries_, names.begin(), &Entry::first);
  throw Error(fmt::format("The batch has no tensor \"{}\". It has {}.", name, names));
}

bool Batch::contains(std::string_view name) const {
  return std::ranges::find(entries_, name, &Entry::first) != entries_.end();
}

void Batch::set(std::string name, at::Tensor tensor) {
  const auto found = std::ranges::find(entries_, name, &Entry::first);
  if (found != entries_.end()) {
    found->second = std::move(tensor);
  } else {
    entries_.emplace_back(std::move(name), std::move(tensor));
  }
}

int64_t Batch::size() const {
  for (const auto& [name, tensor] : entries_) {
    if (tensor.dim() > 0) return tensor.size(0);
  }
  return 0;
}

Batch concatenate(const std::vector<Batch>& batches) {
  Batch joined;
  if (batches.empty()) return joined;
  for (const auto& [name, first] : batches.front()) {
    std::vector<at::Tensor> parts;
    for (const Batch& batch : batches) {
      const at::Tensor& part = parts.emplace_back(batch[name]);
      if (part.dim() == 0 || first.dim() == 0 || part.sizes().slice(1) != first.sizes().slice(1)) {
        throw Error(fmt::format(
            "Cannot join \"{}\" of shapes {} and {}: only the first dimension may differ.", name,
            first.sizes().vec(), part.sizes().vec()));
      }
    }
    joined.set(name, at::cat(parts));
  }
  return joined;
}

}  // namespace lockstep
