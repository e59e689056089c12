#include "lockstep/mocks/internal/dry/dry_host.h"

#include <numeric>

#include "lockstep/framework/errors.h"
#include "lockstep/framework/host/internal/group_options.h"
#include "lockstep/framework/host/process_group.h"

namespace lockstep::test::internal {

PlanningHost::PlanningHost(const DryCluster& cluster, int rank) : gpus_(cluster.gpus_per_node) {
  const int per_node = cluster.ranks_per_node;
  if (per_node == 0) return;
  for (const auto& [name, value] : {std::pair("RANK", rank),
                                    {"LOCAL_RANK", rank % per_node},
                                    {"GROUP_RANK", rank / per_node},
                                    {"WORLD_SIZE", cluster.nodes * per_node},
                                    {"LOCAL_WORLD_SIZE", per_node},
                                    {"GROUP_WORLD_SIZE", cluster.nodes}}) {
    env_[name] = std::to_string(value);
  }
}

std::optional<std::string> PlanningHost::env(const std::string& name) const {
  const auto found = env_.find(name);
  return found != env_.end() ? std::optional(found->second) : std::nullopt;
}

DryHost::DryHost(const DryCluster& cluster, int rank, Exchange& exchange)
    : PlanningHost(cluster, rank),
      exchange_(exchange),
      process_(std::make_shared<GpuProcess>(
          std::make_shared<GpuNode>(GpuNodeOptions{
              .gpus = cluster.gpus_per_node,
              .memory_bytes = cluster.gpu_memory_bytes,
              .allocator = {.caching = true, .workspace_bytes = cluster.workspace_bytes}}),
          GpuProcessOptions{})),
      dry_(*process_, cluster.options) {}

GpuMemory DryHost::gpu_memory(int index) const {
  const GpuUsage usage = process_->usage(index);
  return {usage.allocated_bytes, usage.peak_bytes, usage.total_bytes};
}

void DryHost::relaunch(const std::vector<Child>& /*children*/) { spawn({}); }

std::string DryHost::spawn(const Spawn& /*spawn*/) {
  throw Error("An estimate starts no processes.");
}

ProcessGroupPtr DryHost::join(const std::string& backend, int rank, std::vector<int> world_ranks) {
  const int number = groups_made_[world_ranks]++;
  return make_process_group(c10::make_intrusive<DryBackend>(
      backend, rank, exchange_.group(std::move(world_ranks), number), exchange_, dry_));
}

ProcessGroupPtr DryHost::init_process_group(const ProcessGroupOptions& options) {
  lockstep::internal::check_and_get_timeout(options);
  std::vector<int> all(options.world_size);
  std::iota(all.begin(), all.end(), 0);
  return join(options.backend, options.rank, std::move(all));
}

ProcessGroupPtr DryHost::new_group(const ProcessGroupPtr& parent, const SubgroupOptions& options) {
  const std::optional<int> rank = lockstep::internal::rank_in_subgroup(*parent, options);
  if (!rank) return nullptr;
  const std::vector<int>& all =
      dynamic_cast<DryBackend&>(*parent->getDefaultBackend()).group().world_ranks;
  std::vector<int> members = options.ranks;
  for (int& each : members) each = all[each];
  return join(options.backend.empty() ? parent->getBackendName() : options.backend, *rank,
              members.empty() ? all : members);
}

void DryHost::on_train_batch(int64_t /*index*/) {
  dry_.memory().end_fusion();
  if (before_batch) before_batch();
  dry_.memory().recorder.begin_batch();
}

void DryHost::on_training_step() {
  dry_.memory().end_fusion();
  dry_.memory().recorder.begin_forward();
}

}  // namespace lockstep::test::internal
