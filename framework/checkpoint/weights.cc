#include "lockstep/framework/checkpoint/weights.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "lockstep/framework/checkpoint/internal/fit.h"
#include "lockstep/framework/checkpoint/internal/saved.h"
#include "lockstep/framework/internal/overrides.h"
#include "lockstep/framework/internal/shared_memory.h"
#include "lockstep/framework/layers/internal/hollow.h"
#include "lockstep/framework/module/hooks.h"

namespace lockstep {
namespace {

internal::WeightsMatch verified_match(const torch::nn::Module& module,
                                      const internal::WeightsSourcePtr& source,
                                      const std::filesystem::path& path,
                                      const LoadOptions& options) {
  const std::vector<HeldTensor> held = internal::whole_tensors(module);
  internal::WeightsMatch match;
  internal::naming_file(path, [&] {
    match = internal::match_weights(module, held, source, options);
    match.verify(held);
  });
  return match;
}

LoadReport load_from(torch::nn::Module& module, const internal::WeightsSourcePtr& source,
                     const std::filesystem::path& path, const LoadOptions& options) {
  const internal::WeightsMatch match = verified_match(module, source, path, options);
  match.fill(internal::whole_tensors(module));
  return match.report;
}

}  // namespace

State state_dict(const torch::nn::Module& module) {
  State weights;
  for (const auto& [name, tensor] : internal::named_tensors(module)) {
    internal::fill_in(tensor);
    weights.set(name, tensor.detach());
  }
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
  return load_from(module, internal::open_weights(path, options.prefix), path, options);
}

void load_from_checkpoint(torch::nn::Module& module, const std::filesystem::path& path) {
  const internal::Saved saved = internal::open_saved(path);
  internal::WeightsSourcePtr source = saved.weights;
  auto* hooks = dynamic_cast<Hooks*>(&module);
  if (saved.is_checkpoint() && hooks != nullptr &&
      internal::overrides(*hooks, Hooks(), &Hooks::on_load_checkpoint)) {
    verified_match(module, source, path, {});
    const State contents = saved.read(/*all=*/saved.format != internal::Saved::Format::kSharded);
    internal::naming_file(path, [&] { hooks->on_load_checkpoint(saved.shown(contents)); });
    source = saved.weights_in(contents);
  }
  load_from(module, source, path, {});
}

}  // namespace lockstep
