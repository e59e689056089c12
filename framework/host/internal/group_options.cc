#include "lockstep/framework/host/internal/group_options.h"

#include <algorithm>
#include <set>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "lockstep/framework/errors.h"

namespace lockstep::internal {

void check_backend(const std::string& backend) {
  if (backend != "gloo" && backend != "nccl") {
    throw MisconfigurationError(
        fmt::format("There is no backend \"{}\". Set backend to gloo or nccl.", backend));
  }
}

std::chrono::milliseconds check_and_get_timeout(const ProcessGroupOptions& options) {
  check_backend(options.backend);
  if (options.rank < 0 || options.rank >= options.world_size) {
    throw MisconfigurationError(fmt::format("Rank {} does not exist in a world of size {}.",
                                            options.rank, options.world_size));
  }
  if (options.main_port < 1 || options.main_port > 65535) {
    throw MisconfigurationError(
        fmt::format("The main port is {}, but ports run from 1 to 65535.", options.main_port));
  }
  const auto timeout =
      options.timeout.value_or(std::chrono::minutes(options.backend == "nccl" ? 10 : 30));
  if (timeout.count() <= 0) {
    throw MisconfigurationError(
        fmt::format("The timeout is {} ms, but must be positive.", timeout.count()));
  }
  return timeout;
}

std::optional<int> rank_in_subgroup(const c10d::ProcessGroup& parent,
                                    const SubgroupOptions& options) {
  if (!options.backend.empty()) check_backend(options.backend);
  const std::vector<int>& ranks = options.ranks;
  if (ranks.empty()) return parent.getRank();
  const std::set<int> distinct(ranks.begin(), ranks.end());
  if (distinct.size() != ranks.size() || *distinct.begin() < 0 ||
      *distinct.rbegin() >= parent.getSize()) {
    throw MisconfigurationError(fmt::format(
        "A subgroup needs distinct ranks from 0 to {}, but got {}.", parent.getSize() - 1, ranks));
  }
  const auto found = std::ranges::find(ranks, parent.getRank());
  if (found == ranks.end()) return std::nullopt;
  return static_cast<int>(found - ranks.begin());
}

}  // namespace lockstep::internal
