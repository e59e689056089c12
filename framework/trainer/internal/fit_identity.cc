#include "lockstep/framework/trainer/internal/fit_identity.h"

#include <map>

#include <ATen/ATen.h>
#include <ATen/CPUGeneratorImpl.h>

#include "lockstep/framework/data/internal/global_seed.h"
#include "lockstep/framework/internal/digest.h"
#include "lockstep/framework/layers/internal/hollow.h"

namespace lockstep::internal {

// By thread, since that is what a simulated process is.
FitIdentity::History& FitIdentity::history_of(const std::filesystem::path& root) {
  thread_local std::map<std::filesystem::path, History> histories;
  return histories[(root / ".").lexically_normal()];
}

FitIdentity::FitIdentity(const std::filesystem::path& root, const torch::nn::Module& module,
                         CallSite site)
    : fits_(history_of(root).finished) {
  Digest shapes;
  Digest values;
  shapes.add(module.name());
  for (const at::Tensor& parameter : module.parameters()) {
    for (const int64_t size : parameter.sizes()) shapes.add(size);
    if (const Hollow* hollow = hollow_of(parameter)) values.add(hollow->seed);
    if (!parameter.is_cpu() || !parameter.has_storage() || parameter.storage().nbytes() == 0 ||
        parameter.numel() == 0) {
      continue;
    }
    values.add({static_cast<const char*>(parameter.const_data_ptr()), parameter.itemsize()});
  }
  Digest place;
  place.add(std::filesystem::path(site.file).filename().string()).add(site.line);
  const auto number = [](const Digest& digest) { return static_cast<int64_t>(digest.value()); };
  // An unseeded generator starts anywhere, so only a seed makes this equal in two runs.
  const uint64_t seed = at::detail::getDefaultCPUGenerator().current_seed();
  const auto seeding = static_cast<int64_t>(seed == global_seed() ? 0 : seed);
  fits_.push_back({number(place), number(shapes), number(values), seeding});
}

FitIdentity FitIdentity::saved_in(const State& loops) {
  FitIdentity identity;
  if (!loops.contains("fits")) return identity;
  const std::vector<int64_t> numbers = loops.get_list<int64_t>("fits");
  for (size_t i = 0; i + kCount <= numbers.size(); i += kCount) {
    std::copy_n(&numbers[i], kCount, identity.fits_.emplace_back().begin());
  }
  return identity;
}

void FitIdentity::save(State& loops) const {
  std::vector<int64_t> numbers;
  for (const Traits& traits : fits_) numbers.insert(numbers.end(), traits.begin(), traits.end());
  loops.set("fits", numbers);
}

FitIdentity::Relation FitIdentity::relation_to(const FitIdentity& saved) const {
  if (saved.fits_.empty()) return Relation::kUnknown;
  if (saved.number() == number()) return Relation::kSame;
  if (saved.number() < number()) return Relation::kEarlier;
  const auto likeness = [&](const Traits& other) {
    int equal = 0;
    for (size_t i = 0; i < other.size(); ++i) equal += other[i] == fits_.back()[i] ? 1 : 0;
    return equal;
  };
  const int to_saved = likeness(saved.fits_.back());
  const bool moved =
      std::all_of(saved.fits_.begin() + number(), saved.fits_.end() - 1,
                  [&](const Traits& between) { return likeness(between) < to_saved; });
  return moved ? Relation::kMoved : Relation::kLater;
}

bool FitIdentity::began_unlike(const FitIdentity& saved) const {
  const Traits& other = saved.fits_.back();
  return other[kSeeding] == fits_.back()[kSeeding] && other[kValues] != fits_.back()[kValues];
}

void FitIdentity::finish(const std::filesystem::path& root) const {
  history_of(root) = {.finished = fits_, .snapshot_is_free = false};
}

void FitIdentity::leave_snapshot(const std::filesystem::path& root) {
  history_of(root).snapshot_is_free = true;
}

bool FitIdentity::may_take_left_snapshot(const std::filesystem::path& root) {
  return history_of(root).snapshot_is_free;
}

}  // namespace lockstep::internal
