#include "lockstep/scenarios/internal/schema.h"

#include <limits>
#include <string>
#include <vector>

#include "lockstep/scenarios/internal/gpu_table.h"

namespace lockstep::test::internal {
namespace {

using Names = std::vector<std::string>;

constexpr int64_t kLargest = std::numeric_limits<int64_t>::max();
constexpr int64_t kMaxRanks = 65536;
constexpr int64_t kMaxSamples = 100'000'000;
constexpr int64_t kMaxFeatures = 1 << 24;

struct Key {
  std::string name;
  Json type;
  std::string description;
  Names only_with = {};  ///< The values of the map's selector that this key goes with.
};

Json typed(const char* type) { return {{"type", type}}; }

Json with(Json type, const char* keyword, Json value) {
  type[keyword] = std::move(value);
  return type;
}

Json integer(int64_t least = -kLargest, int64_t most = kLargest) {
  Json type = typed("integer");
  if (least > -kLargest) type["minimum"] = least;
  if (most < kLargest) type["maximum"] = most;
  return type;
}

Json number() { return typed("number"); }
Json boolean() { return typed("boolean"); }
Json text() { return typed("string"); }
Json keyword(const Names& words) { return with(text(), "enum", words); }
Json list(Json item) { return with(typed("array"), "items", std::move(item)); }
Json map_of(Json value) { return with(typed("object"), "additionalProperties", std::move(value)); }
Json either(std::vector<Json> types) { return {{"anyOf", std::move(types)}}; }
Json quantity(const char* format) { return {{"type", {"string", "number"}}, {"format", format}}; }
Json rank() { return integer(0, kMaxRanks - 1); }
Json variables() { return map_of({{"type", {"string", "number", "boolean"}}}); }

Json section(const std::vector<Key>& keys, const std::string& selector = {}) {
  Json type =
      with(with(typed("object"), "additionalProperties", false), "properties", Json::object());
  for (const Key& key : keys) {
    Json& property = type["properties"][key.name] = key.type;
    if (!key.description.empty()) property["description"] = key.description;
    if (key.only_with.empty()) continue;
    property["x-only-with"] = {{"key", selector}, {"values", key.only_with}};
  }
  return type;
}

Json gpu() {
  Names names;
  for (const GpuModel& each : gpu_table()) names.push_back(each.name);
  const Json rate = with(with(number(), "minimum", 0.001), "maximum", 1e9);
  const Json own = section({
      {"like", keyword(names), "The GPU whose figures and constants fill in the rest."},
      {"name", text(), ""},
      {"memory", quantity("size"), ""},
      {"tflops", rate, "Dense, in 16 bits."},
      {"float32_tflops", rate, "Without tensor cores."},
      {"memory_rate", quantity("rate"), "Such as 3350GB/s."},
      {"link_rate", quantity("rate"), "To the node's other GPUs, in each direction."},
  });
  return either({keyword(names), with(own, "required", Names{"like"})});
}

Json cluster() {
  return section({
      {"nodes", either({integer(1, kMaxRanks), text()}), "A count, or a Slurm host list."},
      {"gpus_per_node", either({integer(0, 64), list(integer(0, 64))}), "For all nodes, or each."},
      {"gpu_memory", quantity("size"), "Of each GPU, such as 80GiB."},
      {"gpu", gpu(), "Sets gpu_memory, and an estimate's speeds."},
      {"network", quantity("rate"), "For an estimate: of each node, such as 3200Gb/s."},
      {"allocator", keyword({"exact", "caching"}),
       "Whether GPU memory is counted as PyTorch does."},
      {"env", variables(), "Variables that every process inherits."},
      {"ports_in_use", list(integer(1, 65535)), "Ports that another job holds on every node."},
      {"interactive", boolean(), "The program runs in a notebook or REPL."},
  });
}

std::vector<Key> launcher_keys() {
  const Json process = section({{"node", rank(), "Counted from 0."}, {"env", variables(), ""}});
  return {
      {"kind", keyword({"local", "slurm", "torchrun", "kubeflow", "mpi", "lsf", "manual"}), ""},
      {"options", text(), "As on the command line.", {"slurm", "torchrun", "mpi"}},
      {"srun", boolean(), "If false, the batch script runs the program itself.", {"slurm"}},
      {"job_id", integer(1, 4294967295), "", {"slurm"}},
      {"torchrun", text(), "Options of torchrun, which then is the task.", {"slurm", "kubeflow"}},
      {"constrain_devices", boolean(), "GPU numbers restart at 0 in each task.", {"slurm"}},
      {"script", text(), "An sbatch script, relative to this file.", {"slurm"}},
      {"workers", rank(), "Pods beside the master.", {"kubeflow"}},
      {"manifest", text(), "A PyTorchJob, relative to this file.", {"kubeflow"}},
      {"tasks_per_node", integer(1, kMaxRanks), "", {"lsf"}},
      {"processes", with(list(process), "maxItems", kMaxRanks), "Exactly these.", {"manual"}},
  };
}

Json trainer() {
  const Json id = with(integer(-kMaxRanks, kMaxRanks), "x-unquoted", true);
  const Json devices = either({id, text(), list(id)});
  const Json batches = either({integer(), number()});
  const Json mode = keyword({"min", "max"});
  const Json strategy = section({
      {"name", text(), ""},
      {"backend", keyword({"gloo", "nccl"}), ""},
      {"timeout", quantity("duration"), "For meeting and for each collective, such as 30s."},
      {"find_unused_parameters", boolean(), ""},
      {"join_uneven_inputs", boolean(), ""},
      {"bucket_cap_mb", number(), ""},
      {"stage", integer(1, 3), "Of zero, or of a mesh's shards."},
      {"balance", list(integer(-kMaxFeatures, kMaxFeatures)), "The layers of each pipeline stage."},
      {"microbatches", integer(), "Of the pipeline."},
      {"replicate", integer(-kMaxFeatures, kMaxFeatures),
       "Of a mesh: copies that divide the data."},
      {"shard", integer(-kMaxFeatures, kMaxFeatures),
       "Of a mesh: ranks that divide the data and the model. By default the rest."},
      {"tensor", integer(-kMaxFeatures, kMaxFeatures), "Of a mesh: ranks that divide each layer."},
      {"pipeline", integer(-kMaxFeatures, kMaxFeatures), "Of a mesh: its stages."},
  });
  const Json checkpoint =
      section({{"dirpath", text(), "On the made-up cluster's own disk."},
               {"every_n_train_steps", integer(), ""},
               {"every_n_epochs", integer(), ""},
               {"monitor", text(), ""},
               {"mode", mode, ""},
               {"save_top_k", integer(), ""},
               {"save_last", boolean(), ""},
               {"format", keyword({"single", "sharded"}),
                "One file, or a folder in which each rank writes its own part."},
               {"background", boolean(), "Training goes on during the write."}});
  const Json early_stopping = section({{"monitor", text(), ""},
                                       {"mode", mode, ""},
                                       {"patience", integer(), ""},
                                       {"min_delta", number(), ""},
                                       {"check_finite", boolean(), ""}});
  const Json options = section({
      {"accelerator", text(), "auto, cpu or gpu."},
      {"devices", devices, "A count, a list of ids, or auto."},
      {"gpus", devices, "The older spelling, which reads any text as ids."},
      {"num_nodes", integer(-kMaxRanks, kMaxRanks), "By default whatever the launcher says."},
      {"strategy", either({text(), strategy}), "A name, or a map with name and options."},
      {"precision", {{"type", {"string", "number"}}}, "32, 64, bf16-mixed or 16-mixed."},
      {"max_epochs", integer(), "1 unless max_steps is given."},
      {"max_steps", integer(), ""},
      {"min_epochs", integer(), ""},
      {"min_steps", integer(), ""},
      {"limit_train_batches", batches, "A count or a fraction."},
      {"limit_val_batches", batches, ""},
      {"limit_test_batches", batches, ""},
      {"limit_predict_batches", batches, ""},
      {"val_check_interval", batches, ""},
      {"check_val_every_n_epoch", either({integer(), typed("null")}), "null counts across epochs."},
      {"num_sanity_val_steps", integer(), ""},
      {"accumulate_grad_batches", integer(), ""},
      {"gradient_clip_val", number(), ""},
      {"gradient_clip_algorithm", keyword({"norm", "value"}), ""},
      {"sync_batchnorm", boolean(), ""},
      {"fast_dev_run", either({integer(), boolean()}), ""},
      {"logger", boolean(), "A CsvLogger. Off by default, as are the next three."},
      {"enable_checkpointing", boolean(), "On if there is a checkpoint section."},
      {"enable_progress_bar", boolean(), ""},
      {"enable_model_summary", boolean(), ""},
      {"log_every_n_steps", integer(), ""},
      {"default_root_dir", text(), "On the made-up cluster's own disk."},
      {"seed_each_rank", boolean(), "Ranks with different data draw different random numbers."},
      {"checkpoint", checkpoint, "Adds a ModelCheckpoint."},
      {"early_stopping", early_stopping, "Adds an EarlyStopping."},
  });
  return with(options, "x-checked-by-job", true);
}

Json launcher() {
  std::vector<Key> keys = launcher_keys();
  keys.push_back({"restarts", integer(0, 1000), "How often a failed job is started again."});
  keys.push_back({"after_restart",
                  section({{"cluster", cluster(), ""},
                           {"launcher", section(launcher_keys(), "kind"), ""},
                           {"trainer", with(trainer(), "x-keeps-nulls", true), ""}}),
                  "Keys that replace the first attempt's. null removes one of the trainer's."});
  Json type = section(keys, "kind");
  type["properties"]["kind"]["default"] = "local";
  return type;
}

Json scheduler() {
  const Names cosine{"cosine", "cosine_annealing"};
  const Names plateau{"plateau", "reduce_on_plateau"};
  const Names cycle{"one_cycle"};
  const Json kinds = keyword({"step", "multi_step", "exponential", "cosine", "cosine_annealing",
                              "linear", "one_cycle", "plateau", "reduce_on_plateau"});
  return section(
      {
          {"kind", with(kinds, "default", "step"), ""},
          {"interval", keyword({"epoch", "step"}), ""},
          {"frequency", integer(), ""},
          {"warm_up", integer(0), "Steps of a linear warm-up before it."},
          {"step_size", integer(), "", {"step"}},
          {"gamma", number(), "", {"step", "multi_step", "exponential"}},
          {"milestones", list(integer()), "", {"multi_step"}},
          {"t_max", integer(), "", cosine},
          {"eta_min", number(), "", cosine},
          {"start_factor", number(), "", {"linear"}},
          {"end_factor", number(), "", {"linear"}},
          {"total_iters", integer(), "", {"linear"}},
          {"max_lr", number(), "", cycle},
          {"total_steps", integer(), "", cycle},
          {"pct_start", number(), "", cycle},
          {"anneal_strategy", keyword({"cos", "linear"}), "", cycle},
          {"cycle_momentum", boolean(), "", cycle},
          {"base_momentum", number(), "", cycle},
          {"max_momentum", number(), "", cycle},
          {"div_factor", number(), "", cycle},
          {"final_div_factor", number(), "", cycle},
          {"three_phase", boolean(), "", cycle},
          {"monitor", text(), "", plateau},
          {"mode", keyword({"min", "max"}), "", plateau},
          {"factor", number(), "", plateau},
          {"patience", integer(), "", plateau},
          {"threshold", number(), "", plateau},
          {"threshold_mode", keyword({"rel", "abs"}), "", plateau},
          {"cooldown", integer(), "", plateau},
          {"min_lr", number(), "", plateau},
          {"eps", number(), "", plateau},
      },
      "kind");
}

Json transformer() {
  const Json size = integer(1, kMaxTransformerWidth);
  return section({
      {"layers", integer(1, kMaxTransformerLayers), "2 by default."},
      {"width", size, "32 by default."},
      {"heads", size, "4 by default."},
      {"kv_heads", size, "By default as many as heads."},
      {"ffn_width", size, "By default four times the width."},
      {"vocabulary", size, "64 by default."},
      {"gated", boolean(), "SwiGLU, or else GELU."},
      {"tied_embeddings", boolean(), ""},
      {"attention", keyword({"flash", "plain"}), ""},
      {"dropout", with(with(number(), "minimum", 0), "maximum", 1), "Within attention."},
  });
}

Json model() {
  const Json features = integer(1, kMaxFeatures);
  const Json in_out = with(with(list(features), "minItems", 2), "maxItems", 2);
  const Json rate = with(number(), "minimum", 0);
  const Json layer = section({{"linear", in_out, "[in, out]"},
                              {"frozen_linear", in_out, "Trainable, but run without gradients."},
                              {"batch_norm", features, "The number of features."},
                              {"dropout", with(rate, "maximum", 1), "The probability."}});
  const Json optimizer =
      section({{"kind", with(keyword({"sgd", "adam", "adamw"}), "default", "sgd"), ""},
               {"lr", rate, "0.1 by default."},
               {"momentum", rate, "", {"sgd"}},
               {"weight_decay", rate, ""},
               {"zero_redundancy", boolean(), "Each rank keeps a part of the state."}},
              "kind");
  const Json layers = list(either({keyword({"relu", "tanh"}), layer}));
  return section({
      {"layers", with(with(layers, "minItems", 1), "maxItems", 4096), ""},
      {"transformer", either({transformer(), text()}), "A Llama's sizes, or its config.json."},
      {"recompute", keyword({"none", "selective", "full"}), "For each block or layer."},
      {"sequence_parallel", boolean(),
       "Tensor ranks divide the tokens too, if they can. On by default."},
      {"fused", boolean(), "For an estimate: element-wise operators are fused, as if compiled."},
      {"registered", text(), "The name of a module that this program has registered."},
      {"loss", keyword({"mse", "cross_entropy"}), ""},
      {"optimizer", optimizer, ""},
      {"scheduler", scheduler(), ""},
      {"optimization", keyword({"automatic", "manual"}), ""},
      {"metrics",
       list(keyword({"accuracy", "precision", "recall", "f1", "auroc", "average_precision", "mae",
                     "r2", "pearson", "spearman"})),
       "Logged as val_accuracy, test_accuracy and so on."},
      {"weights", either({map_of(list(number())), text()}),
       "Initial values, flat, under names such as 0.weight. Or a file or folder."},
  });
}

Json data() {
  const Json split = section({
      {"samples", integer(0, kMaxSamples), "Learnable samples, made from job_seed."},
      {"inputs", list(list(number())), "A row for each sample."},
      {"targets", list(either({number(), list(number())})), "A class or a row for each sample."},
      {"batches_per_rank", list(integer(0, kMaxSamples)), "A stream for each rank."},
  });
  return section({{"batch_size", integer(1, kMaxSamples), "On each rank."},
                  {"sequence", integer(1, kMaxFeatures), "A transformer's tokens in a sample."},
                  {"shuffle", boolean(), ""},
                  {"train", split, ""},
                  {"val", split, ""},
                  {"test", split, ""}});
}

Json event() {
  const Names collectives{"all_reduce", "all_gather"};
  const Json dtypes =
      keyword({"float32", "float64", "float16", "bfloat16", "int64", "int32", "int16", "int8",
               "uint8", "bool", "float", "double", "half", "long"});
  const Json type = section(
      {
          {"do",
           keyword({"barrier",
                    "all_reduce",
                    "all_gather",
                    "log",
                    "save_checkpoint",
                    "stop",
                    "detach_loss",
                    "nan_loss",
                    "perturb_weights",
                    "allocate",
                    "throw",
                    "kill",
                    "signal",
                    "stall",
                    "partition",
                    "kill_during_checkpoint",
                    "touch_before_wait",
                    "forget_wait",
                    "read_copy_early",
                    "race_streams",
                    "free_while_in_use",
                    "swap",
                    "cross_groups",
                    "reduce_strided",
                    "skip_backward_collective"}),
           ""},
          {"step", integer(0), "Fires before the batch that follows so many optimizer steps."},
          {"ranks", list(rank()), "All by default."},
          {"device",
           text(),
           "Such as cuda:0.",
           {"barrier", "all_reduce", "all_gather", "allocate"}},
          {"shape", with(list(integer(0, kMaxFeatures)), "maxItems", 16), "", collectives},
          {"dtype", dtypes, "", collectives},
          {"key", text(), "", {"log"}},
          {"value", number(), "", {"log"}},
          {"rank_zero_only", boolean(), "The value is not synced across ranks.", {"log"}},
          {"bytes", quantity("size"), "", {"allocate"}},
          {"name", text(), "Such as SIGUSR1.", {"signal"}},
          {"duration", quantity("duration"), "", {"stall"}},
          {"grouped", boolean(), "The send and the recv are coalesced.", {"swap"}},
      },
      "do");
  return with(type, "required", Names{"do"});
}

Json expectation() {
  const Json real = either({number(), text()});
  const Json of_rank = section({
      {"rank", integer(), ""},
      {"local_rank", integer(), ""},
      {"node_rank", integer(), ""},
      {"host", text(), ""},
      {"device", text(), ""},
      {"physical_gpu", either({integer(), typed("null")}), ""},
      {"gpus_touched", list(integer()), ""},
      {"barrier_devices", list(integer()), ""},
      {"steps", integer(), ""},
      {"peak_gpu_bytes", quantity("size"), ""},
      {"gpu_bytes_at_exit", quantity("size"), ""},
      {"weights_digest", text(), ""},
  });
  return section({
      {"outcome",
       keyword({"completed", "misconfigured", "deadlock", "collective_mismatch", "out_of_memory",
                "diverged", "preempted", "crashed"}),
       "completed by default."},
      {"message", text(), ""},
      {"message_contains", either({list(text()), text()}), ""},
      {"findings", list(text()), "Codes that must appear."},
      {"resumes_exactly", boolean(), "It ends with the bits of a run without its faults."},
      {"version", integer(), ""},
      {"name", text(), ""},
      {"file", text(), ""},
      {"mode", keyword({"sim", "process", "gpu"}), ""},
      {"seed", integer(), ""},
      {"world_size", integer(), ""},
      {"accelerator", keyword({"cpu", "gpu"}), ""},
      {"strategy", text(), ""},
      {"backend", text(), ""},
      {"environment", text(), ""},
      {"main_address", text(), ""},
      {"main_port", integer(), ""},
      {"restarts", integer(), ""},
      {"ranks", with(map_of(of_rank), "propertyNames", {{"pattern", "^[0-9]+$"}}), "By number."},
      {"metrics", map_of(real), ""},
      {"weights", map_of(list(real)), ""},
      {"virtual_seconds", number(), ""},
      {"trace_digest", text(), ""},
  });
}

Json make_schema() {
  Json schema{{"$schema", "http://json-schema.org/draft-07/schema#"},
              {"title", "Lockstep scenario"}};
  schema.update(section({
      {"$schema", text(), "For editors."},
      {"version", integer(1, kScenarioVersion), "Of the format."},
      {"name", text(), "By default that of the file."},
      {"description", text(), ""},
      {"sim_only", text(), "Why the other modes must skip it."},
      {"seed", integer(0), "The simulator's: the schedule, and generators that are not seeded."},
      {"job_seed", integer(0), "The job's: data, initial weights, shuffling and dropout."},
      {"cluster", cluster(), ""},
      {"launcher", launcher(), ""},
      {"trainer", trainer(), "The Trainer's options."},
      {"model", model(), ""},
      {"data", data(), ""},
      {"events", with(list(event()), "maxItems", 4096), "Mistakes in user code, and faults."},
      {"expect", expectation(), "Fields of the report, and the values that they must have."},
  }));
  return schema;
}

}  // namespace

const Json& scenario_schema() {
  static const Json schema = make_schema();
  return schema;
}

}  // namespace lockstep::test::internal
