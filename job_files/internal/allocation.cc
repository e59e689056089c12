#include "lockstep/job_files/internal/allocation.h"

#include <algorithm>

#include <fmt/ranges.h>

#include "lockstep/framework/internal/text.h"
#include "lockstep/job_files/internal/slurm_options.h"

namespace lockstep::test::launchers {

bool Allocation::has_gpus() const {
  return std::ranges::any_of(launch.allocated_gpus, [](const auto& gpus) { return !gpus.empty(); });
}

Allocation allocate(const std::vector<Share>& shares, std::optional<int> gpus_per_node) {
  const bool asked = std::ranges::any_of(shares, [](const Share& share) { return share.gpus > 0; });
  Allocation allocation;
  int64_t total = 0;
  for (const Share& share : shares) {
    const int node = static_cast<int>(allocation.slots.size());
    const int gpus = asked ? share.gpus : gpus_per_node.value_or(0);
    total += std::max({share.slots, gpus, 1});
    if (total > kMaxProcesses)
      cannot_tell(0, "The job asks for more than {} slots or GPUs.", kMaxProcesses);
    allocation.cluster.nodes.push_back({fmt::format("node{}", node), gpus});
    allocation.launch.allocated_gpus.push_back(consecutive(gpus));
    allocation.slots.push_back({node, share.slots});
  }
  if (const std::vector<int>& first = allocation.launch.allocated_gpus.front(); !first.empty()) {
    allocation.batch.env["CUDA_VISIBLE_DEVICES"] = fmt::format("{}", fmt::join(first, ","));
  }
  return allocation;
}

std::string slot_list(const Allocation& allocation, char separator) {
  std::string list;
  for (const auto& [node, count] : allocation.slots) {
    for (int i = 0; i < count; ++i) list += allocation.cluster.nodes[node].name + separator;
  }
  return list;
}

Words directive_words(std::string_view script, std::string_view marker, int first_line) {
  Words words;
  int number = first_line;
  for (const std::string_view line : lockstep::internal::split(script, '\n')) {
    try {
      if (line.starts_with(marker)) {
        std::ranges::move(split_directive(line.substr(marker.size()), number),
                          std::back_inserter(words));
      }
    } catch (const Refusal&) {
      cannot_tell(number, "This directive cannot be split into words. Check its quotes.");
    }
    ++number;
  }
  return words;
}

}  // namespace lockstep::test::launchers
