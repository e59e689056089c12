#include "lockstep/tools/estimate_command.h"

#include <fmt/format.h>

#include "lockstep/scenarios/estimate.h"
#include "lockstep/scenarios/internal/document.h"
#include "lockstep/scenarios/internal/fields.h"
#include "lockstep/scenarios/internal/report_json.h"
#include "lockstep/tools/run_command.h"

namespace lockstep::tools {
namespace {

namespace fs = std::filesystem;
using test::internal::Json;

bool is_model_config(const fs::path& file) {
  const Json json =
      Json::parse(test::internal::read_text(file), nullptr, /*allow_exceptions=*/false,
                  /*ignore_comments=*/true);
  return file.filename() == "config.json"
             ? !json.contains("cluster")
             : json.contains("hidden_size") || json.contains("model_type");
}

/// How such a model is usually trained.
Json usual_job(const fs::path& config) {
  return {
      {"name", (config.filename() == "config.json" && config.has_parent_path()
                    ? fs::absolute(config).lexically_normal().parent_path().filename()
                    : config.filename())
                   .string()},
      {"cluster", {{"gpus_per_node", 8}}},
      {"trainer", {{"strategy", "mesh"}, {"precision", "bf16-mixed"}, {"gradient_clip_val", 1}}},
      {"model", {{"transformer", config.filename().string()}, {"optimizer", {{"kind", "adamw"}}}}},
      {"data", {{"batch_size", 1}, {"sequence", 4096}}}};
}

void set_gpus(const EstimateArguments& arguments, Json& job) {
  if (!arguments.gpus && !arguments.gpus_per_node) return;
  Json& cluster = job["cluster"];
  const Json& known = test::internal::section(cluster, "gpus_per_node");
  int per_node =
      arguments.gpus_per_node.value_or(known.is_number() && known > 0 ? known.get<int>() : 8);
  if (arguments.gpus) {
    per_node = std::min(per_node, *arguments.gpus);
    if (*arguments.gpus % per_node != 0) {
      throw Error(
          fmt::format("--gpus {} is no whole number of nodes with {} GPUs. Change it, or "
                      "--gpus-per-node.",
                      *arguments.gpus, per_node));
    }
    cluster["nodes"] = *arguments.gpus / per_node;
  }
  cluster["gpus_per_node"] = per_node;
  job.erase("launcher");
  for (const char* key : {"devices", "gpus", "num_nodes"}) {
    if (job.contains("trainer")) job["trainer"].erase(key);
  }
}

test::Scenario scenario_of(const EstimateArguments& arguments) {
  fs::path file = arguments.file;
  if (fs::is_directory(file)) file /= "config.json";
  std::optional<test::Scenario> given;
  if (!is_model_config(file)) given = test::read_scenario(file, test::Use::kEstimate);
  Json job = given ? given->document->root : usual_job(file);
  set_gpus(arguments, job);
  if (arguments.gpu) {
    job["cluster"]["gpu"] = *arguments.gpu;
    job["cluster"].erase("gpu_memory");
  }
  if (arguments.network) job["cluster"]["network"] = *arguments.network;
  if (arguments.sequence) job["data"]["sequence"] = *arguments.sequence;
  if (arguments.batch_size) job["data"]["batch_size"] = *arguments.batch_size;
  if (arguments.recompute) job["model"]["recompute"] = *arguments.recompute;
  if (arguments.fused) job["model"]["fused"] = true;
  if (given && (job == given->document->root || !given->document->errors_for_job.empty()))
    return *given;
  try {
    return test::parse_scenario(test::internal::to_text(job), file.string(), test::Use::kEstimate);
  } catch (const test::ScenarioError& error) {
    throw test::ScenarioError(file.string(), 0, error.problem());  // Its line is not the file's.
  }
}

}  // namespace

int estimate_command(const EstimateArguments& arguments, std::ostream& out) {
  const test::Scenario scenario = scenario_of(arguments);
  refuse_to_overwrite({arguments.html, arguments.trace}, {scenario.file});
  const test::Estimate estimate =
      test::estimate(scenario, {.search = arguments.search,
                                .in_full = arguments.in_full,
                                .timeline = !arguments.html.empty() || !arguments.trace.empty()});
  arguments.json ? out << test::to_json(estimate) : out << estimate;
  if (!arguments.html.empty()) write_output(arguments.html, test::to_html(estimate));
  if (!arguments.trace.empty()) write_output(arguments.trace, test::to_trace(estimate));
  const bool fits = estimate.fits || (estimate.layouts && !estimate.layouts->empty());
  return fits ? kAsExpected : kNotAsExpected;
}

}  // namespace lockstep::tools
