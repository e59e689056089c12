#include "lockstep/tools/calibration/published.h"

#include <algorithm>
#include <cmath>

namespace lockstep::calibration {

test::Scenario scenario_of(const Json& run) {
  Json strategy = run["mesh"];
  strategy.update({{"name", "mesh"}, {"microbatches", run["microbatches"]}});
  if (run["zero_stage"] > 0) strategy["stage"] = run["zero_stage"];
  Json transformer = run["model"];
  transformer["attention"] = run["attention"];
  Json job{
      {"name", run["id"]},
      {"cluster",
       {{"nodes", run["nodes"]}, {"gpus_per_node", run["gpus_per_node"]}, {"gpu", run["gpu"]}}},
      {"trainer", {{"strategy", strategy}, {"precision", "bf16-mixed"}, {"gradient_clip_val", 1}}},
      {"model",
       {{"transformer", transformer},
        {"recompute", run["recompute"]},
        {"fused", run["fused"]},
        {"optimizer", {{"kind", "adamw"}}}}},
      {"data",
       {{"batch_size", run["micro_batch"].get<int>() * run["microbatches"].get<int>()},
        {"sequence", run["sequence"]}}}};
  if (const Json& network = run["network_gbps_per_node"]; !network.is_null())
    job["cluster"]["network"] = network.dump() + "Gb/s";
  return test::parse_scenario(job.dump(), kPublishedFile, test::Use::kEstimate);
}

double percentile(std::vector<double> values, double share) {
  std::ranges::sort(values);
  const double place = share * static_cast<double>(values.size() - 1);
  const auto below = static_cast<size_t>(place);
  return std::lerp(values[below], values[std::min(below + 1, values.size() - 1)],
                   place - std::floor(place));
}

}  // namespace lockstep::calibration
