#include "lockstep/scenarios/internal/estimate/recording.h"

#include <fmt/format.h>

#include "lockstep/framework/data/seed.h"
#include "lockstep/framework/internal/shared_memory.h"
#include "lockstep/framework/layers/internal/hollow.h"
#include "lockstep/framework/layers/without_storage.h"
#include "lockstep/framework/precision/precision.h"
#include "lockstep/framework/strategies/internal/mesh/mesh.h"
#include "lockstep/scenarios/internal/data.h"
#include "lockstep/scenarios/internal/estimate/dry_cluster.h"
#include "lockstep/scenarios/internal/fields.h"
#include "lockstep/scenarios/internal/model.h"
#include "lockstep/scenarios/internal/options.h"
#include "lockstep/testing/scratch_folder.h"

namespace lockstep::test::internal {
namespace {

/// Nothing but training steps, without end.
TrainerOptions options_for_steps(const Json& setup, const std::filesystem::path& folder) {
  const TrainerOptions given = trainer_options(setup);
  return {.accelerator = given.accelerator,
          .devices = given.devices,
          .gpus = given.gpus,
          .num_nodes = given.num_nodes,
          .strategy = given.strategy,
          .precision = given.precision,
          .limit_val_batches = 0,
          .num_sanity_val_steps = 0,
          .accumulate_grad_batches = given.accumulate_grad_batches,
          .gradient_clip_val = given.gradient_clip_val,
          .gradient_clip_algorithm = given.gradient_clip_algorithm,
          .sync_batchnorm = given.sync_batchnorm,
          .logger = false,
          .enable_checkpointing = false,
          .enable_progress_bar = false,
          .enable_model_summary = false,
          .default_root_dir = folder};
}

std::vector<int> first_of_each_stage(const lockstep::internal::MeshSizes& sizes) {
  const int apart =
      sizes.tensor * (sizes.stages_are_neighbours ? 1 : sizes.replicate * sizes.shard);
  std::vector<int> ranks(sizes.pipeline);
  for (int stage = 0; stage < sizes.pipeline; ++stage) ranks[stage] = stage * apart;
  return ranks;
}

/// Its large tensors never have values, even on their way to a GPU.
std::shared_ptr<Module> empty_model(const Document& document, const ModelFacts& facts,
                                    bool in_double) {
  const std::shared_ptr<Module> model =
      without_storage([&] { return make_model(document, facts, in_double); });
  if (in_double) DoublePrecision().convert_module(*model);  // Later it would write out the zeros.
  for (const auto& [name, tensor] : lockstep::internal::named_tensors(*model)) {
    lockstep::internal::Hollow* hollow = lockstep::internal::hollow_of(tensor);
    if (hollow == nullptr) continue;
    hollow->recipe = [dtype = tensor.scalar_type()](const Part& part, uint64_t /*seed*/) {
      return at::zeros({1}, dtype).expand({part.size()});
    };
  }
  return model;
}

Batch batch_of_zeros(const Document& document, const DataShape& shape, int64_t samples) {
  if (samples * (shape.inputs + shape.outputs) > kMaxDataValues) {
    document.refuse("data.batch_size",
                    fmt::format("a batch would hold more than {} values.", kMaxDataValues));
  }
  const at::ScalarType dtype = shape.vocabulary > 0 ? at::kLong : at::kFloat;
  return {{"inputs", at::zeros({samples, shape.inputs}, dtype)},
          {"targets", shape.classes ? at::zeros({samples}, at::kLong)
                                    : at::zeros({samples, shape.outputs}, dtype)}};
}

/// The first `short_batches` have only one sample.
DataLoader for_ever(const std::function<Batch(const Shard&)>& make, int64_t short_batches) {
  return DataLoader(Stream([=](const Shard& shard) -> BatchSource {
    return [batch = make(shard), left = short_batches]() mutable {
      return left-- > 0 ? batch.map([](const at::Tensor& all) { return all.narrow(0, 0, 1); })
                        : batch;
    };
  }));
}

}  // namespace

RecordedStep record(const Document& given, Coverage coverage) {
  if (!given.errors_for_job.empty()) throw MisconfigurationError(given.errors_for_job.front());
  Document document = given;
  if (document.root.contains("model")) document.root["model"].erase("weights");
  const Json setup = setup_of(document, /*restarted=*/false);
  const ModelFacts facts = check_model(document);
  const ScratchFolder folder;  // So that no snapshot is found.
  TrainerOptions options = options_for_steps(setup, folder.path());
  const DryCluster cluster = dry_cluster(document, setup, options);
  const auto [plan, strategy] = plan_on(cluster, options);
  if (plan.own_gpus.empty()) document.refuse("trainer", "an estimate needs a job that uses GPUs.");

  const int world = plan.placement.world_size;
  RecordedStep recording{.strategy = strategy,
                         .world_size = world,
                         .gpus = world * static_cast<int>(plan.own_gpus.size()),
                         .fused = cluster.options.fuses};
  recording.strategy.name = plan.strategy.name;
  const bool is_mesh = plan.strategy.name == "mesh";
  lockstep::internal::MeshSizes sizes;
  if (is_mesh || plan.strategy.replication == Replication::kPipeline)
    sizes = lockstep::internal::mesh_sizes(plan.strategy, strategy, world);
  if (is_mesh) {
    StrategyOptions& mesh = recording.strategy;
    std::tie(mesh.replicate, mesh.shard, mesh.tensor, mesh.pipeline, mesh.stage) = std::tuple(
        sizes.replicate, sizes.shard, sizes.tensor, sizes.pipeline, plan.strategy.zero_stage);
  }

  const int64_t batches = options.accumulate_grad_batches;
  const int64_t microbatches = strategy.microbatches.value_or(1);
  const bool is_small =
      world <= 8 && facts.parameters <= 20'000'000 && batches * microbatches <= 64;
  const bool in_full =
      coverage == Coverage::kFull || (coverage == Coverage::kFullIfSmall && is_small);
  constexpr int kMostRun = 1024;
  if (in_full && world > kMostRun)
    throw Error(
        fmt::format("At most {} ranks can be run in full, but the job has {}.", kMostRun, world));
  std::vector<int> ranks =
      first_of_each_stage(in_full ? decltype(sizes){.pipeline = world} : sizes);

  const bool own_data = !document.root.contains("data") && facts.parameters == 0;
  int64_t samples = batch_size_of(document);
  if (!in_full) {
    // The first and the last differ from those between, and a pipeline must fill.
    options.accumulate_grad_batches = std::min<int64_t>(batches, 3);
    recording.more_batches = batches - options.accumulate_grad_batches;
    const int64_t enough = std::max(sizes.pipeline + 1, 3);
    if (is_mesh && !own_data && microbatches > enough && samples % microbatches == 0) {
      options.strategy.options.microbatches = enough;
      recording.more_microbatches = microbatches - enough;
      samples = samples / microbatches * enough;
    }
  }

  constexpr int64_t kMostPasses = 1024;
  const int64_t passes = std::min(microbatches, samples) * options.accumulate_grad_batches;
  if (recording.more_microbatches == 0 && passes > kMostPasses) {
    throw Error(fmt::format(
        "At most {} microbatches can be run one by one, but this estimate needs {}. A few stand "
        "for "
        "all only under strategy=mesh, where they divide the batch and the job is not run in full.",
        kMostPasses, passes));
  }

  const Batch zeros = batch_of_zeros(document, facts.shape, samples);
  // One microbatch is enough to make the optimizer's state.
  const bool short_start =
      recording.more_microbatches > 0 && samples == options.strategy.options.microbatches;
  const auto fit = [&](const CallbackPtr& callback) {
    seed_everything(0);
    TrainerOptions own = options;
    own.callbacks = {callback};
    Trainer trainer(std::move(own));
    const std::shared_ptr<Module> model =
        empty_model(document, facts, trainer.plan().precision == PrecisionKind::kFloat64);
    const auto first_batch = [&](const Shard& shard) {
      const std::optional<DataLoader> loader = own_data ? model->train_dataloader() : std::nullopt;
      const Batch batch = loader ? loader->open(shard).next().value_or(Batch()) : zeros;
      if (batch.size() == 0) throw Error("The module's training loader gives no batch.");
      recording.batch_size = loader ? batch.size() : batch_size_of(document);
      const int64_t length = facts.shape.vocabulary > 0 ? facts.shape.inputs : 1;
      recording.tokens = static_cast<double>(recording.batch_size * length) *
                         static_cast<double>(batches * shard.world_size);
      return batch;
    };
    trainer.fit(*model,
                {.train_dataloader =
                     for_ever(first_batch, short_start ? options.accumulate_grad_batches : 0)},
                {document.file.c_str(), document.line_of("trainer")});
  };
  recording.ranks = run_dry(cluster, ranks, options.accumulate_grad_batches, fit);
  return recording;
}

}  // namespace lockstep::test::internal
