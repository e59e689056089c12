#include "lockstep/mocks/internal/checks/parameter_layout.h"

#include <algorithm>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "lockstep/framework/errors.h"

namespace lockstep::test::internal {
namespace {

uint64_t digest_of_shape(const at::Tensor& parameter) {
  if (!parameter.defined()) return 0;
  auto digest = static_cast<uint64_t>(parameter.scalar_type());
  for (const int64_t size : parameter.sizes()) digest = mix(digest, size);
  return digest;
}

ParameterStart find_start(const at::Tensor& parameter, const LoopWatch& loop, bool reduced) {
  if (!has_values(parameter)) return {};
  const at::Tensor& gradient = parameter.grad();
  const std::optional<ParameterStart> seen = loop.start_of(parameter);
  ParameterStart start = seen.value_or(ParameterStart());
  // What no backward pass has reached is still as it was. A loop that runs none moves its
  // parameters in ways that cannot be followed, so they keep one origin.
  if (!seen && (loop.saw_backward() || !parameter.requires_grad())) {
    const at::Tensor host = on_host(parameter);
    start = {.digest = digest_of(bytes_of(host)), .uniform = is_uniform(host)};
  }
  if (!seen || !loop.is_watching()) start.averaged |= reduced && is_readable(gradient);
  // Zeros are equal on any ranks.
  if (start.gradient == 0 && is_readable(gradient) && is_zero(on_host(gradient)))
    start.averaged = false;
  return start;
}

bool is_or_holds(const std::string& outer, const std::string& name) {
  return name.starts_with(outer) && (name.size() == outer.size() || name[outer.size()] == '.');
}

}  // namespace

ParameterLayout layout_of_replica(const Parameters& parameters) {
  ParameterLayout layout;
  for (const auto& parameter : parameters) layout.parameters.push_back({.name = parameter.key()});
  return layout;
}

ParameterLayout infer_layout(const Parameters& parameters, const LoopWatch& loop, bool reduced) {
  torch::OrderedDict<std::string, ParameterStart> starts;
  uint64_t all_starts = 0;
  for (const auto& parameter : parameters) {
    const auto& start = starts.insert(parameter.key(), find_start(*parameter, loop, reduced));
    all_starts = mix(all_starts, start.digest);
  }

  ParameterLayout layout{.source = ParameterLayout::Source::kInferred};
  for (const auto& parameter : parameters) {
    const std::string& name = parameter.key();
    const ParameterStart& start = starts[name];
    uint64_t origin = start.digest;
    // The slices of a bias all start at zero, so its weight tells whose it is.
    constexpr std::string_view kBias = "bias";
    if (start.uniform && name.ends_with(kBias)) {
      if (const auto* weight = starts.find(name.substr(0, name.size() - kBias.size()) + "weight"))
        origin = mix(origin, weight->digest);
    }
    // The stages of a pipeline may be built alike, and their norms all start at one.
    if (loop.saw_send_or_receive() && (start.uniform || !reduced) && has_values(*parameter))
      origin = digest_of(bytes_of(on_host(*parameter)), all_starts);
    layout.parameters.push_back({name, digest_of_shape(*parameter), origin, start.averaged,
                                 start.averaged ? start.gradient : 0});
  }
  return layout;
}

Told::Told(const StepNotes& notes, int rank, int world_size)
    : notes_(notes), world_size_(world_size), replicas_(notes.replicas) {
  if (is_empty()) return;
  replicas_.push_back(rank);
  std::ranges::sort(replicas_);
  replicas_.erase(std::unique(replicas_.begin(), replicas_.end()), replicas_.end());
  if (replicas_.front() >= 0 && replicas_.back() < world_size) return;
  throw MisconfigurationError(fmt::format("StepNotes::replicas is {}, but the ranks are 0 to {}.",
                                          notes.replicas, world_size - 1));
}

Replicas Told::compared() const {
  if (notes_.replicas.empty() || !notes_.slices.empty()) return {.group = -1, .count = world_size_};
  return {.group = replicas_.front(), .count = static_cast<int>(replicas_.size())};
}

uint64_t Told::digest_with(const Parameters& parameters) const {
  uint64_t digest = 1;
  for (const int rank : replicas_) digest = mix(digest, rank);
  for (const std::string& name : notes_.slices) digest = digest_of(name, digest);
  for (const auto& parameter : parameters)
    digest = mix(digest_of(parameter.key(), digest), digest_of_shape(*parameter));
  return digest;
}

ParameterLayout Told::layout_of(const Parameters& parameters) const {
  uint64_t of_slices = 1;
  for (const int rank : replicas_) of_slices = mix(of_slices, rank);
  ParameterLayout layout = layout_of_replica(parameters);
  layout.source = ParameterLayout::Source::kTold;
  for (const std::string& slice : notes_.slices) {
    bool found = false;
    for (ParameterFacts& facts : layout.parameters) {
      if (!is_or_holds(slice, facts.name)) continue;
      facts.origin = of_slices;
      found = true;
    }
    if (found) continue;
    throw MisconfigurationError(fmt::format(
        "StepNotes::slices has \"{}\", which is no parameter of the module and holds none.",
        slice));
  }
  return layout;
}

}  // namespace lockstep::test::internal
