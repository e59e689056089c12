#include "lockstep/framework/strategies/internal/mesh/mesh.h"

#include <fmt/ranges.h>

#include "lockstep/framework/host/host.h"
#include "lockstep/framework/internal/require.h"

namespace lockstep::internal {
namespace {

MeshSizes sizes_of_pipeline(const std::vector<int64_t>& balance, int world_size) {
  const int stages = balance.empty() ? world_size : static_cast<int>(balance.size());
  if (stages > world_size) {
    misconfigured("Pipeline balance {} has {} stages, but the job has {} devices.", balance, stages,
                  world_size);
  }
  if (world_size % stages != 0) {
    misconfigured(
        "Pipeline balance {} has {} stages, which do not divide the job's {} devices into whole "
        "pipelines.",
        balance, stages, world_size);
  }
  return {.replicate = world_size / stages, .pipeline = stages, .stages_are_neighbours = true};
}

}  // namespace

MeshSizes mesh_sizes(const StrategyKind& kind, const StrategyOptions& options, int world_size) {
  const std::vector<int64_t>& balance = options.balance;
  if (std::ranges::any_of(balance, [](int64_t layers) { return layers < 1; })) {
    misconfigured("Pipeline balance {} has an empty stage. Give each at least one layer.", balance);
  }
  if (kind.replication == Replication::kPipeline) return sizes_of_pipeline(balance, world_size);

  MeshSizes sizes{.replicate = options.replicate.value_or(1),
                  .tensor = options.tensor.value_or(1),
                  .pipeline = options.pipeline.value_or(std::max<int>(std::ssize(balance), 1))};
  if (!balance.empty() && std::ssize(balance) != sizes.pipeline) {
    misconfigured("Pipeline balance {} has {} stages, but pipeline is {}.", balance, balance.size(),
                  sizes.pipeline);
  }
  const int64_t others = int64_t{sizes.replicate} * sizes.tensor * sizes.pipeline;
  sizes.shard = options.shard.value_or(std::max<int>(static_cast<int>(world_size / others), 1));
  if (!options.shard && world_size % others != 0) {
    misconfigured(
        "The mesh's replicate {} x tensor {} x pipeline {} is {}, which does not divide the job's "
        "{} devices.",
        sizes.replicate, sizes.tensor, sizes.pipeline, others, world_size);
  }
  if (others > world_size || others * sizes.shard != world_size) {
    misconfigured(
        "The mesh's replicate {} x shard {} x tensor {} x pipeline {} is {:.0f}, but the job has "
        "{} "
        "devices. Leave shard out, and it takes the ranks that are left.",
        sizes.replicate, sizes.shard, sizes.tensor, sizes.pipeline,
        static_cast<double>(others) * sizes.shard, world_size);
  }
  return sizes;
}

Mesh::Mesh(const MeshSizes& sizes, Communicator all) : world(std::move(all)) {
  const auto line = [&](int size, int stride) {
    const int first = world.rank() - world.rank() / stride % size * stride;
    std::vector<int> ranks(size);
    for (int i = 0; i < size; ++i) ranks[i] = first + i * stride;
    return ranks;
  };
  const int data_size = sizes.replicate * sizes.shard;
  const int data_stride = sizes.tensor * (sizes.stages_are_neighbours ? sizes.pipeline : 1);
  ranks_of_stages_ =
      line(sizes.pipeline, sizes.tensor * (sizes.stages_are_neighbours ? 1 : data_size));

  tensor = group(line(sizes.tensor, 1));
  data = group(line(data_size, data_stride));
  shards = sizes.replicate == 1 ? data : group(line(sizes.shard, data_stride));
  replicas = sizes.shard == 1 ? data : group(line(sizes.replicate, data_stride * sizes.shard));
  stages = group(ranks_of_stages_);
  const bool on_gpus = world.transport_device().is_cuda();
  tensor_hosts = on_gpus ? group(line(sizes.tensor, 1), /*of_hosts=*/true) : tensor;
  stage_hosts = on_gpus ? group(ranks_of_stages_, /*of_hosts=*/true) : stages;
}

Communicator Mesh::group(std::vector<int> ranks, bool of_hosts) const {
  if (ranks.size() == 1) return {nullptr, world.device()};
  if (std::ssize(ranks) == world.world_size() && !of_hosts) return world;
  return {current_host().new_group(world.process_group(),
                                   {.ranks = std::move(ranks), .backend = of_hosts ? "gloo" : ""}),
          of_hosts ? at::Device(at::kCPU) : world.device()};
}

const Communicator& Mesh::on_stages(const std::vector<int>& some) {
  if (std::ssize(some) == stages.world_size()) return stages;
  if (!on_stages_.contains(some)) {
    std::vector<int> ranks;
    ranks.reserve(some.size());
    for (const int each : some) ranks.push_back(ranks_of_stages_[each]);
    on_stages_.emplace(some, group(std::move(ranks)));
  }
  return on_stages_.at(some);
}

}  // namespace lockstep::internal
