#include "lockstep/framework/strategies/internal/replicas.h"

#include <filesystem>

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <torch/csrc/distributed/c10d/comm.hpp>

#include "lockstep/framework/collectives/internal/agreement.h"
#include "lockstep/framework/internal/require.h"
#include "lockstep/framework/internal/text.h"

namespace lockstep::internal {
namespace {

std::string describe_tensors(const torch::nn::Module& module) {
  std::string lines;
  for (const auto& tensors : {module.named_parameters(), module.named_buffers()}) {
    for (const auto& entry : tensors) {
      const at::Tensor& tensor = entry.value();
      lines +=
          fmt::format("{} as {}{}{}\n", entry.key(), c10::getDtypeNames(tensor.scalar_type()).first,
                      tensor.sizes().vec(), tensor.requires_grad() ? "" : ", not trained");
    }
  }
  return lines + "nothing more";
}

}  // namespace

void check_same_model(const torch::nn::Module& module, const Communicator& ranks, CallSite site) {
  const auto differs = first_difference(describe_tensors(module), ranks, "model check", site);
  if (!differs) return;
  const auto here = split(differs->first, '\n');
  const auto there = split(differs->other, '\n');
  const auto [one, another] = std::ranges::mismatch(here, there);
  throw MisconfigurationError(
      fmt::format("The ranks built different models: where rank 0 has {}, rank {} has {}.", *one,
                  differs->rank, *another));
}

void copy_from_rank_zero(const std::vector<at::Tensor>& tensors, const Communicator& ranks,
                         int64_t bucket_bytes, std::string_view purpose, CallSite site) {
  if (tensors.empty() || ranks.world_size() == 1) return;
  const ScopedLabel label(purpose, site);
  const at::NoGradGuard no_grad;
  c10d::broadcast_coalesced(ranks.process_group(), tensors, bucket_bytes);
}

int64_t bucket_bytes(double bucket_cap_mb) {
  constexpr double kMost = 1 << 20;
  require(bucket_cap_mb > 0 && bucket_cap_mb <= kMost, "bucket_cap_mb", bucket_cap_mb,
          fmt::format("above 0 and at most {}", kMost));
  return std::max<int64_t>(static_cast<int64_t>(bucket_cap_mb * (1 << 20)), 1);
}

void throw_unused_parameters(std::vector<std::string> names, bool all, CallSite site) {
  constexpr size_t kMostShown = 12;
  if (names.size() > kMostShown) {
    names[kMostShown - 1] = fmt::format("and {} more", names.size() - kMostShown + 1);
    names.resize(kMostShown);
  }
  if (all) {
    throw Error(fmt::format(
        "The loss depends on no parameter, which leaves {} unused and this rank with no gradients "
        "to reduce. Return a loss that is connected to the model, such as 0 times its output, or "
        "set find_unused_parameters.",
        fmt::join(names, ", ")));
  }
  const std::string file = std::filesystem::path(site.file).filename().string();
  throw Error(fmt::format(
      "These parameters are unused: {}. The backward pass{} gave them no gradient, so the "
      "reduction cannot finish. Use them in the loss, turn their requires_grad off, or set "
      "find_unused_parameters.",
      fmt::join(names, ", "), site.line > 0 ? fmt::format(" from {}:{}", file, site.line) : ""));
}

}  // namespace lockstep::internal
