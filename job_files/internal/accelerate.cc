#include "lockstep/job_files/internal/accelerate.h"

#include <algorithm>

#include <yaml-cpp/yaml.h>

#include "lockstep/job_files/internal/process.h"

namespace lockstep::test::launchers {
namespace {

/// The settings that bear on the launch, as options.
Options read_configuration(const Files::File& file, Surroundings& world) {
  Options options;
  require_known(file.text, "accelerate's configuration", file.first_line);
  world.budget.spend(50 * std::ssize(file.text), file.first_line);
  try {
    const YAML::Node root = YAML::Load(file.text);
    const auto add = [&](const YAML::Node& map, std::string key) {
      if (!map || !map.IsMap() || !map[key] || !map[key].IsScalar()) return;
      const YAML::Node value = map[key];
      std::ranges::replace(key, '_', '-');
      options.add({key, {value.Scalar()}, file.first_line + value.Mark().line});
    };
    for (const char* key : {"distributed_type", "num_processes", "num_machines", "machine_rank",
                            "main_process_ip", "main_process_port", "gpu_ids", "rdzv_backend"}) {
      add(root, key);
    }
    if (root.IsMap()) add(root["deepspeed_config"], "deepspeed_multinode_launcher");
  } catch (const YAML::Exception& error) {
    refuse(file.first_line + std::max(error.mark.line, 0),
           "accelerate finds no valid YAML here: {}.", error.msg);
  }
  return options;
}

/// The command line over the configuration file.
Options configured(const Agent& agent, size_t nodes, Surroundings& world) {
  const Options& given = agent.options;
  const Option* path = given.find("config-file");
  const Files::File* file =
      path != nullptr ? world.files.open(path->values.front(), path->line, world.remarks) : nullptr;
  if (file != nullptr) {
    Options options = read_configuration(*file, world);
    if (options.text("rdzv-backend").value_or("static") != "static" &&
        given.find("rdzv-backend") == nullptr) {
      world.at.doubt =
          "accelerate 1.13 passes over the configuration's rdzv_backend, and other releases may "
          "not.";
    }
    options.add({"rdzv-backend", {"static"}, agent.line});
    if (options.find("num-processes") == nullptr && options.text("distributed-type") == "NO")
      options.add({"num-processes", {"1"}, file->first_line});
    options.add(given);
    if (options.find("num-processes") == nullptr) {
      // The file may be another of the same name.
      cannot_tell(file->first_line,
                  "If this is accelerate's configuration, it lacks num_processes, which accelerate "
                  "then needs as --num_processes.");
    }
    return options;
  }
  if (path != nullptr && given.find("num-processes") == nullptr) {
    const std::string& name = path->values.front();
    if (condition_in(name) || doubt(base_name(name)))
      require_known(name, path->written(), path->line);
    cannot_tell(
        path->line,
        "accelerate takes the process count from {}, which is not beside this file. Put it there.",
        shown(name));
  }
  if (given.unread && given.find("num-processes") == nullptr) {
    require_known(given.unread->text, given.unread->text, given.unread->line);
  }
  const bool meets =
      given.find("main-process-ip") != nullptr &&
      (given.find("machine-rank") != nullptr || given.find("rdzv-backend") != nullptr);
  if (nodes > 1 && (given.find("num-machines") == nullptr || !meets)) {
    world.at.doubt =
        path != nullptr
            ? fmt::format("{} may say otherwise: put it beside this file.",
                          shown(path->values.front()))
            : "accelerate's default configuration may say otherwise: name it with --config_file.";
  }
  return given;
}

}  // namespace

const OptionTable& accelerate_table() {
  // With the options that older releases had.
  static const OptionTable table(
      "accelerate launch",
      "config-file= quiet|q cpu multi-gpu tpu mixed-precision= num-processes= num-machines= "
      "num-cpu-threads-per-process= enable-cpu-affinity dynamo-backend= dynamo-mode= "
      "dynamo-use-fullgraph dynamo-use-dynamic dynamo-use-regional-compilation use-deepspeed "
      "use-fsdp use-parallelism-config use-megatron-lm gpu-ids= same-network machine-rank= "
      "main-process-ip= main-process-port= tee|t= log-dir= role= rdzv-backend= rdzv-conf= "
      "max-restarts= monitor-interval= module|m no-python tpu-cluster no-tpu-cluster tpu-use-sudo "
      "vm= env= main-training-function= downcast-bf16 deepspeed-multinode-launcher= deepspeed-*= "
      "zero-stage= offload-*= gradient-accumulation-steps= gradient-clipping= zero3-*= fsdp-*= "
      "megatron-*= fp8-*= fp8-use-autocast-during-eval parallelism-*= aws-*= mpirun-*= debug fp16 "
      "ipex use-xpu use-mps-device",
      {.underscores = true, .abbreviations = false});
  return table;
}

Agent accelerate_as_torchrun(Agent agent, const Allocation& allocation, Surroundings& world) {
  const Options given = configured(agent, allocation.cluster.nodes.size(), world);
  const auto has = [&](const char* name) { return given.find(name) != nullptr; };
  const int line = agent.line;
  int modes = 0;
  for (const char* mode : {"cpu", "multi-gpu", "tpu", "use-deepspeed", "use-fsdp"})
    modes += has(mode) ? 1 : 0;
  if (modes > 1) {
    refuse(
        line,
        "accelerate takes only one of --cpu, --multi_gpu, --tpu, --use_deepspeed and --use_fsdp.");
  }
  const std::string type = given.text("distributed-type").value_or("");
  if (has("cpu") || has("tpu") || type == "XLA" || type == "MULTI_CPU") {
    cannot_tell(line, "accelerate's launches on CPUs and TPUs are not simulated.");
  }
  if (!has("num-processes") && !allocation.has_gpus())
    require_known(unknown_gpus(), "accelerate's process count", line);
  const int gpus = visible_gpu_count(agent.process, allocation.cluster);
  const int machines = given.count("num-machines").value_or(1);
  int processes = given.count("num-processes").value_or(std::max(gpus, 1));
  if (has("multi-gpu") && agent.options.count("num-processes") == 1) {
    refuse(line, "accelerate refuses --multi_gpu with one process. Remove it.");
  }
  if (modes == 0 && type == "NO" && machines == 1) processes = 1;
  if (machines > 1 && (has("use-deepspeed") || (modes == 0 && type == "DEEPSPEED")) &&
      given.text("deepspeed-multinode-launcher") != "standard") {
    cannot_tell(line,
                "accelerate hands this launch to DeepSpeed's own launcher, which is simulated only "
                "where it is called directly.");
  }
  if (machines > 1 && modes == 0 && !has("config-file") && gpus == 1) {
    world.remarks.leave_open(
        line,
        "With one GPU on a node, accelerate joins the nodes only under --multi_gpu, or a default "
        "configuration that says so. Name that with --config_file.");
  }
  if (processes < machines) {
    refuse(has("num-processes") ? given.line("num-processes") : line,
           "accelerate's --num_processes is the total, here {}, and must cover {} machines.",
           processes, machines);
  }
  if (const auto ids = given.text("gpu-ids"); ids && ids != "all")
    agent.process.env["CUDA_VISIBLE_DEVICES"] = *ids;

  Options& options = agent.options = {};
  options.add({"nnodes",
               {std::to_string(machines)},
               has("num-machines") ? given.line("num-machines") : line});
  options.add({"nproc-per-node",
               {std::to_string(processes / machines)},
               has("num-processes") ? given.line("num-processes") : line});
  if (machines == 1) return agent;

  const auto pass_on = [&](const char* name, const char* as) {
    if (const Option* option = given.find(name)) options.add({as, option->values, option->line});
  };
  pass_on("machine-rank", "node-rank");
  pass_on("rdzv-backend", "rdzv-backend");
  if (const Option* host = given.find("main-process-ip")) {
    const Option* port = given.find("main-process-port");
    options.add({"rdzv-endpoint",
                 {host->values.front() + ":" + (port != nullptr ? port->values.front() : "29500")},
                 host->line});
  }
  return agent;
}

}  // namespace lockstep::test::launchers
