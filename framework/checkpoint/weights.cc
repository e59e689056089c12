#include "lockstep/framework/checkpoint/weights.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "lockstep/framework/checkpoint/internal/file.h"
#include "lockstep/framework/checkpoint/internal/fit.h"
#include "lockstep/framework/errors.h"
#include "lockstep/framework/internal/shared_memory.h"
#include "lockstep/framework/module/hooks.h"

namespace lockstep {

State state_dict(const torch::nn::Module& module) {
  State weights;
  for (const auto& [name, tensor] : internal::named_tensors(module))
    weights.set(name, tensor.detach());
  return weights;
}

void internal::check_state_dict(const torch::nn::Module& module, const State& weights) {
  const State own = state_dict(module);
  std::vector<std::string> problems;
  for (const std::string& name : own.keys()) {
    if (!weights.contains(name)) {
      problems.push_back(fmt::format("{} is missing", name));
      continue;
    }
    const auto saved = weights.get<at::Tensor>(name).sizes().vec();
    const auto wanted = own.get<at::Tensor>(name).sizes().vec();
    if (saved != wanted) {
      problems.push_back(
          fmt::format("{} has shape {}, but the module's has {}", name, saved, wanted));
    }
  }
  for (const std::string& name : weights.keys()) {
    if (!own.contains(name)) problems.push_back(fmt::format("{} is not in the module", name));
  }
  if (problems.empty()) return;
  constexpr size_t kMostShown = 8;
  if (problems.size() > kMostShown) {
    problems[kMostShown - 1] = fmt::format("and {} more", problems.size() - kMostShown + 1);
    problems.resize(kMostShown);
  }
  throw CheckpointError(fmt::format("The weights do not fit: {}.", fmt::join(problems, "; ")));
}

void load_state_dict(torch::nn::Module& module, const State& weights) {
  internal::check_state_dict(module, weights);
  const State own = state_dict(module);
  for (const std::string& name : own.keys()) {
    own.get<at::Tensor>(name).copy_(weights.get<at::Tensor>(name));
  }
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
