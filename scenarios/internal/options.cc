#include "lockstep/scenarios/internal/options.h"

#include <cmath>

#include <fmt/format.h>

#include "lockstep/framework/callbacks/early_stopping.h"
#include "lockstep/framework/callbacks/model_checkpoint.h"
#include "lockstep/framework/cluster/host_list.h"
#include "lockstep/framework/errors.h"
#include "lockstep/framework/internal/text.h"
#include "lockstep/scenarios/internal/fields.h"
#include "lockstep/scenarios/internal/gpu_table.h"

namespace lockstep::test::internal {
namespace {

std::filesystem::path beside(const Document& document, const Json& launcher, const char* key) {
  if (!launcher.contains(key)) return {};
  return document.beside(launcher[key].get<std::string>());
}

Launcher launcher_of(const Json& from, const Document& document) {
  const std::string kind = from.value("kind", "local");
  const std::string options = from.value("options", "");
  if (kind == "slurm") {
    SlurmLauncher slurm{.options = options, .script = beside(document, from, "script")};
    take(from, "srun", slurm.srun);
    take(from, "job_id", slurm.job_id);
    take(from, "torchrun", slurm.torchrun);
    take(from, "constrain_devices", slurm.constrain_devices);
    return slurm;
  }
  if (kind == "kubeflow") {
    KubeflowLauncher kubeflow{.manifest = beside(document, from, "manifest")};
    take(from, "workers", kubeflow.workers);
    take(from, "torchrun", kubeflow.torchrun);
    return kubeflow;
  }
  if (kind == "lsf") {
    LsfLauncher lsf;
    take(from, "tasks_per_node", lsf.tasks_per_node);
    return lsf;
  }
  if (kind == "manual") {
    ManualLauncher manual;
    for (const Json& process : section(from, "processes")) {
      manual.processes.push_back(
          {.node = process.value("node", 0), .env = section(process, "env").get<Variables>()});
    }
    return manual;
  }
  if (kind == "torchrun") return TorchrunLauncher{options};
  if (kind == "mpi") return MpiLauncher{options};
  return LocalLauncher{};
}

Devices devices_of(const Json& trainer, const char* key) {
  if (!trainer.contains(key)) return {};
  const Json& value = trainer[key];
  if (value.is_array()) return value.get<std::vector<int>>();
  if (value.is_string()) return value.get<std::string>();
  return value.get<int64_t>();
}

void take_count(const Json& from, const char* key, BatchCount& field) {
  if (!from.contains(key)) return;
  field = from[key].is_number_integer() ? BatchCount(from[key].get<int64_t>())
                                        : BatchCount(from[key].get<double>());
}

/// The cluster's disk is the run's scratch folder, so no path leads to a file of this machine.
std::filesystem::path on_own_disk(const Json& from, const char* key) {
  if (!from.contains(key)) return {};
  const std::filesystem::path path = (std::filesystem::path("/") / from[key].get<std::string>())
                                         .lexically_normal()
                                         .relative_path();
  return path.empty() ? "." : path;
}

std::vector<CallbackPtr> callbacks_of(const Json& trainer) {
  std::vector<CallbackPtr> callbacks;
  if (trainer.contains("checkpoint")) {
    const Json& from = trainer["checkpoint"];
    ModelCheckpointOptions options{.dirpath = on_own_disk(from, "dirpath")};
    take(from, "every_n_epochs", options.every_n_epochs);
    take(from, "every_n_train_steps", options.every_n_train_steps);
    take(from, "monitor", options.monitor);
    take_if(from, "mode", "max", options.mode, Mode::kMax);
    take(from, "save_top_k", options.save_top_k);
    take(from, "save_last", options.save_last);
    callbacks.push_back(std::make_shared<ModelCheckpoint>(options));
  }
  if (trainer.contains("early_stopping")) {
    const Json& from = trainer["early_stopping"];
    EarlyStoppingOptions options;
    take(from, "monitor", options.monitor);
    take_if(from, "mode", "max", options.mode, Mode::kMax);
    take(from, "patience", options.patience);
    take(from, "min_delta", options.min_delta);
    take(from, "check_finite", options.check_finite);
    callbacks.push_back(std::make_shared<EarlyStopping>(options));
  }
  return callbacks;
}

void check_attempt(const Document& document, bool restarted) {
  const Json setup = setup_of(document, restarted);
  const std::string prefix = restarted ? "launcher.after_restart." : "";
  RunOptions options;
  apply_setup(setup, document, options);
  size_t nodes = options.nodes.count;
  try {
    if (nodes == 0) nodes = expand_host_list(options.nodes.host_list).size();
  } catch (const MisconfigurationError& error) {
    document.refuse(prefix + "cluster.nodes", error.what());
  }
  const Json& counts = section(setup["cluster"], "gpus_per_node");
  if (counts.is_array() && counts.size() != nodes) {
    document.refuse(prefix + "cluster.gpus_per_node",
                    fmt::format("gpus_per_node has {} counts for {} nodes.", counts.size(), nodes));
  }
  for (const char* key : {"script", "manifest"}) {
    const std::filesystem::path file = beside(document, setup["launcher"], key);
    std::error_code ignored;
    if (file.empty() || std::filesystem::is_regular_file(file, ignored)) continue;
    document.refuse(fmt::format("{}launcher.{}", prefix, key),
                    fmt::format("the {} {} does not exist.", key, file.string()));
  }
}

}  // namespace

StrategyOptions strategy_of(const Json& from) {
  if (from.is_string()) return {.name = from.get<std::string>()};
  StrategyOptions options;
  take(from, "name", options.name);
  take(from, "backend", options.backend);
  if (from.contains("timeout")) {
    options.timeout = std::chrono::milliseconds(std::llround(from["timeout"].get<double>() * 1000));
  }
  take(from, "find_unused_parameters", options.find_unused_parameters);
  take(from, "join_uneven_inputs", options.join_uneven_inputs);
  take(from, "bucket_cap_mb", options.bucket_cap_mb);
  take(from, "stage", options.stage);
  take(from, "balance", options.balance);
  take(from, "microbatches", options.microbatches);
  take(from, "replicate", options.replicate);
  take(from, "shard", options.shard);
  take(from, "tensor", options.tensor);
  take(from, "pipeline", options.pipeline);
  return options;
}

Json setup_of(const Document& document, bool restarted) {
  const Json& changes = section(section(document.root, "launcher"), "after_restart");
  Json setup;
  for (const char* key : {"cluster", "launcher", "trainer"}) {
    setup[key] = section(document.root, key);
    if (restarted) setup[key].update(section(changes, key));
  }
  for (const auto& [key, value] : section(changes, "trainer").items()) {
    // That option alone is set by default, so that unsetting it is more than leaving it out.
    if (restarted && value.is_null() && key != "check_val_every_n_epoch")
      setup["trainer"].erase(key);
  }
  return setup;
}

void apply_setup(const Json& setup, const Document& document, RunOptions& options) {
  const Json& cluster = setup["cluster"];
  const Json nodes = cluster.value("nodes", Json(1));
  options.nodes = nodes.is_string() ? Nodes(nodes.get<std::string>()) : Nodes(nodes.get<int>());
  const Json gpus = cluster.value("gpus_per_node", Json(0));
  options.gpus_per_node =
      gpus.is_array() ? gpus.get<std::vector<int>>() : std::vector{gpus.get<int>()};
  const GpuModel gpu = gpu_of(cluster);
  options.gpu_memory = gpu.memory_bytes;
  options.gpu_allocator = {cluster.value("allocator", "") == "caching", gpu.workspace_bytes};
  take(cluster, "env", options.env);
  take(cluster, "ports_in_use", options.ports_in_use);
  take(cluster, "interactive", options.interactive);
  options.launcher = launcher_of(setup["launcher"], document);
  take(setup["launcher"], "restarts", options.restarts);
}

void check_setup(const Document& document) {
  for (const bool restarted : {false, true}) {
    // As a host list, a count that is out of range would name one host.
    const Json nodes = section(setup_of(document, restarted)["cluster"], "nodes");
    if (nodes.is_string() && nodes.get<std::string>().find_first_not_of("+-.0123456789") >=
                                 nodes.get<std::string>().find(' ')) {
      document.refuse(restarted ? "launcher.after_restart.cluster.nodes" : "cluster.nodes",
                      fmt::format("nodes is {}, but must be a host list or a count from 1 to {}.",
                                  nodes.dump(), kMaxNodes));
    }
    check_attempt(document, restarted);
  }
}

TrainerOptions trainer_options(const Json& setup) {
  const Json& from = setup["trainer"];
  TrainerOptions options{
      .accelerator = from.value("accelerator", "auto"),
      .devices = devices_of(from, "devices"),
      .gpus = devices_of(from, "gpus"),
      .strategy = strategy_of(section(from, "strategy")),
      .precision = from.value("precision", "32"),
      .callbacks = callbacks_of(from),
      .logger = from.value("logger", false),
      .enable_checkpointing = from.value("enable_checkpointing", from.contains("checkpoint")),
      .enable_progress_bar = from.value("enable_progress_bar", false),
      .enable_model_summary = from.value("enable_model_summary", false),
      .default_root_dir = on_own_disk(from, "default_root_dir")};
  const Json& saving = section(from, "checkpoint");
  take_if(saving, "format", "sharded", options.checkpoint.format, CheckpointFormat::kSharded);
  take(saving, "background", options.checkpoint.background);
  take(from, "log_every_n_steps", options.log_every_n_steps);
  take(from, "num_nodes", options.num_nodes);
  take(from, "max_epochs", options.max_epochs);
  take(from, "max_steps", options.max_steps);
  if (!options.max_epochs && options.max_steps.value_or(-1) == -1) options.max_epochs = 1;
  if (options.max_epochs == -1 && options.max_steps.value_or(-1) == -1 &&
      !from.contains("early_stopping")) {
    throw MisconfigurationError("max_epochs=-1 without max_steps or early_stopping never ends.");
  }
  take(from, "min_epochs", options.min_epochs);
  take(from, "min_steps", options.min_steps);
  take_count(from, "limit_train_batches", options.limit_train_batches);
  take_count(from, "limit_val_batches", options.limit_val_batches);
  take_count(from, "limit_test_batches", options.limit_test_batches);
  take_count(from, "limit_predict_batches", options.limit_predict_batches);
  take_count(from, "val_check_interval", options.val_check_interval);
  take(from, "check_val_every_n_epoch", options.check_val_every_n_epoch);
  take(from, "num_sanity_val_steps", options.num_sanity_val_steps);
  take(from, "accumulate_grad_batches", options.accumulate_grad_batches);
  take(from, "gradient_clip_val", options.gradient_clip_val);
  take_if(from, "gradient_clip_algorithm", "value", options.gradient_clip_algorithm,
          ClipAlgorithm::kValue);
  take(from, "sync_batchnorm", options.sync_batchnorm);
  take(from, "seed_each_rank", options.seed_each_rank);
  const Json fast = from.value("fast_dev_run", Json(0));
  options.fast_dev_run = fast.is_boolean() ? int64_t{fast.get<bool>()} : fast.get<int64_t>();
  return options;
}

}  // namespace lockstep::test::internal
