#include "lockstep/framework/checkpoint/weights.h"

#include <ranges>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "lockstep/framework/checkpoint/internal/file.h"
#include "lockstep/framework/checkpoint/internal/fit.h"
#include "lockstep/framework/errors.h"
#include "lockstep/framework/internal/shared_memory.h"
#include "lockstep/framework/layers/internal/hollow.h"
#include "lockstep/framework/module/hooks.h"

namespace lockstep {

State state_dict(const torch::nn::Module& module) {
  State weights;
  for (const auto& [name, tensor] : internal::named_tensors(module))
    weights.set(name, tensor.detach());
  return weights;
}

void load_state_dict(torch::nn::Module& module, const State& weights) {
  const std::vector<HeldTensor> held = internal::whole_tensors(module);
  internal::match_weights(module, held, std::make_shared<internal::WeightsSource>(weights),
                          {.optional = {}})
      .fill(held);
}

std::string LoadReport::summary() const {
  constexpr size_t kMostShown = 8;
  std::vector<std::string> problems;
  const auto list = [&](const auto& items, std::string_view more, const auto& describe) {
    for (size_t i = 0; i < std::min(items.size(), kMostShown); ++i) {
      problems.push_back(describe(items[i]));
    }
    if (items.size() <= kMostShown) return;
    problems.push_back(fmt::format("and {} more {}", items.size() - kMostShown, more));
  };
  list(missing, "missing", [](const std::string& name) { return name + " is missing"; });
  list(mismatched, "unlike the module's",
       [](const Mismatch& each) { return each.name + " " + each.reason; });
  list(unexpected, "not in the module",
       [](const std::string& name) { return name + " is not in the module"; });
  return fmt::format("{}", fmt::join(problems, "; "));
}

LoadReport load_weights(torch::nn::Module& module, const std::filesystem::path& path,
                        const LoadOptions& options) {
  const internal::WeightsSourcePtr source = internal::open_weights(path);
  std::vector<HeldTensor> held = internal::whole_tensors(module);
  std::vector<HeldTensor> hollow;
  internal::WeightsMatch match;
  internal::naming_file(path, [&] {
    match = internal::match_weights(module, held, source, options);
    // One without storage is read later, and only as far as the rank needs it.
    std::erase_if(held, [&](const HeldTensor& each) {
      if (!match.names.contains(each.name) || internal::hollow_of(each.values) == nullptr) return false;
      hollow.push_back(each);
      return true;
    });
    match.verify(held);
    for (const HeldTensor& each : hollow) {
      if (std::ranges::count(match.untied | std::views::values, each.name) > 0) match.verify({each});
    }
  });
  for (const auto& [name, part, values] : hollow) {
    *internal::hollow_of(values) = {[source, saved = match.names.at(name), dtype = values.scalar_type()](
                                        const Part& wanted, uint64_t /*seed*/) {
      return source->read(saved, wanted).to(dtype, /*non_blocking=*/false, /*copy=*/true);
    }};
  }
  match.fill(held);
  return match.report;
}

void load_from_checkpoint(torch::nn::Module& module, const std::filesystem::path& path) {
  const State file = internal::read_dictionary(path);
  const bool whole = file.contains("state_dict");
  auto* hooks = dynamic_cast<Hooks*>(&module);
  internal::naming_file(path, [&] {
    const State weights = whole ? file.get<State>("state_dict") : file;
    internal::check_state_dict(module, weights);
    if (whole && hooks != nullptr) hooks->on_load_checkpoint(file);
    load_state_dict(module, weights);
  });
}

}  // namespace lockstep
