#include "lockstep/mocks/report/internal/gpu_findings.h"

#include <algorithm>

#include <fmt/format.h>

#include "lockstep/mocks/report/internal/text.h"

namespace lockstep::test::internal {

namespace {

/// A program without the Trainer owns the GPU on which it ran its last collective.
std::vector<int> owned_by(const ProcessRecord& process) {
  if (!process.own_gpus.empty() || !process.last_collective_gpu) return process.own_gpus;
  return {*process.last_collective_gpu};
}

std::string describe_intrusion(const Records& records, const ProcessRecord& intruder, int gpu) {
  const auto owner = std::ranges::find_if(records, [&](const ProcessRecord* process) {
    return process->node == intruder.node && std::ranges::count(owned_by(*process), gpu) > 0;
  });
  return fmt::format("Rank {} owns {}, and GPU {} belongs to {}.", intruder.rank(),
                     format_ranks(owned_by(intruder), "GPU"), gpu,
                     owner == records.end() ? "no rank" : format_ranks({(*owner)->rank()}));
}

}  // namespace

std::optional<Finding> find_foreign_gpus(const Records& records) {
  Finding finding{.code = "foreign_gpu"};
  std::vector<int> gpus;
  std::string first;
  for (const ProcessRecord* process : records) {
    const std::vector<int> owned = owned_by(*process);
    if (owned.empty()) continue;
    const size_t before = gpus.size();
    for (const auto& [gpu, cause] : process->gpus_touched) {
      if (std::ranges::count(owned, gpu) > 0) continue;
      if (gpus.empty())
        first = fmt::format("{}. {}", cause, describe_intrusion(records, *process, gpu));
      gpus.push_back(gpu);
    }
    if (gpus.size() > before) finding.ranks.push_back(process->rank());
  }
  if (gpus.empty()) return std::nullopt;
  finding.message = fmt::format(
      "{} created a context on {} without owning it, first {} A context holds GPU memory until "
      "the process ends. Select the rank's own device before any collective, and load "
      "checkpoints to the CPU.",
      format_ranks(finding.ranks), format_ranks(gpus, "GPU"), first);
  return finding;
}

std::optional<Finding> find_idle_gpus(const Records& records, const Cluster& cluster,
                                      const Launch& launch, std::string advice) {
  std::set<std::pair<size_t, int>> used;
  for (const ProcessRecord* process : records) {
    for (const int gpu : process->own_gpus) used.emplace(process->node, gpu);
    for (const auto& [gpu, cause] : process->gpus_touched) used.emplace(process->node, gpu);
  }
  int allocated = 0;
  int idle = 0;
  std::string example;
  for (size_t node = 0; node < launch.allocated_gpus.size(); ++node) {
    std::vector<int> idle_here = launch.allocated_gpus[node];
    allocated += static_cast<int>(idle_here.size());
    std::erase_if(idle_here, [&](int gpu) { return used.contains({node, gpu}); });
    if (idle == 0 && !idle_here.empty()) {
      example = fmt::format("{} of {}", format_ranks(idle_here, "GPU"), cluster.nodes[node].name);
    }
    idle += static_cast<int>(idle_here.size());
  }
  if (idle == 0) return std::nullopt;
  if (advice.empty()) {
    advice =
        "Start one process per GPU, with one task per GPU or with torchrun, or ask for fewer GPUs.";
  }
  return Finding{
      .code = "idle_gpus",
      .message = fmt::format("{} allocated, {}, {} idle (first {}). {}", counted(allocated, "GPU"),
                             counted(static_cast<int64_t>(records.size()), "rank"),
                             counted(idle, "GPU"), example, advice)};
}

}  // namespace lockstep::test::internal
