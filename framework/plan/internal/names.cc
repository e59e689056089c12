#include "lockstep/framework/plan/internal/names.h"

#include <algorithm>
#include <array>

#include <fmt/format.h>

#include "lockstep/framework/errors.h"
#include "lockstep/framework/internal/text.h"

namespace lockstep::internal {
namespace {

struct StrategyRow {
  std::string_view name;
  Launching launching;
  Replication replication;
  int zero_stage;
};

constexpr auto kStrategies = std::to_array<StrategyRow>({
    {"single", Launching::kNone, Replication::kNone, 0},
    {"ddp", Launching::kRelaunch, Replication::kDdp, 0},
    {"ddp_spawn", Launching::kSpawn, Replication::kDdp, 0},
    {"ddp_cpu", Launching::kSpawn, Replication::kDdp, 0},
    {"dp", Launching::kNone, Replication::kInProcess, 0},
    {"ddp2", Launching::kRelaunch, Replication::kInProcessAndDdp, 0},
    {"ddp_sharded", Launching::kRelaunch, Replication::kDdp, 2},
    {"ddp_sharded_spawn", Launching::kSpawn, Replication::kDdp, 2},
    {"zero", Launching::kRelaunch, Replication::kDdp, 2},
    {"deepspeed", Launching::kRelaunch, Replication::kDdp, 2},
    {"pipeline", Launching::kRelaunch, Replication::kPipeline, 0},
    {"mesh", Launching::kRelaunch, Replication::kDdp, 3},
});

std::string normalized(std::string_view name) { return lower_case(trim(name)); }

const StrategyRow* find_strategy(std::string_view name) {
  const auto row = std::ranges::find(kStrategies, normalized(name), &StrategyRow::name);
  return row == kStrategies.end() ? nullptr : &*row;
}

}  // namespace

StrategyKind strategy_named(std::string_view name) {
  if (const auto* row = find_strategy(name)) {
    return {std::string(row->name), row->launching, row->replication, row->zero_stage};
  }
  std::string known = "auto";
  for (const auto& row : kStrategies) known += fmt::format(", {}", row.name);
  throw MisconfigurationError(
      fmt::format("strategy=\"{}\" is unknown. Choose one of: {}.", name, known));
}

Choice parse_choice(const Request& request) {
  Choice choice;
  const std::string accelerator = normalized(request.accelerator);
  if (accelerator == "cpu" || accelerator == "ddp_cpu") choice.accelerator = AcceleratorKind::kCpu;
  if (accelerator == "gpu" || accelerator == "cuda") choice.accelerator = AcceleratorKind::kGpu;
  if (find_strategy(accelerator) != nullptr) {
    choice.strategy = strategy_named(accelerator);
  } else if (!choice.accelerator && accelerator != "auto") {
    throw MisconfigurationError(fmt::format(
        "accelerator=\"{}\" is unknown. Choose one of: auto, cpu, gpu.", request.accelerator));
  }

  if (request.own_strategy) {
    choice.strategy = request.own_strategy;
  } else if (normalized(request.strategy) != "auto") {
    choice.strategy = strategy_named(request.strategy);
  }
  if (choice.strategy && choice.strategy->name == "ddp_cpu") {
    if (choice.accelerator == AcceleratorKind::kGpu) {
      throw MisconfigurationError(
          "strategy=ddp_cpu conflicts with accelerator=gpu. Use strategy=ddp_spawn on GPUs.");
    }
    choice.accelerator = AcceleratorKind::kCpu;
  }
  return choice;
}

PrecisionKind parse_precision(std::string_view name) {
  const std::string precision = normalized(name);
  if (precision == "32" || precision == "32-true") return PrecisionKind::kFloat32;
  if (precision == "64" || precision == "64-true") return PrecisionKind::kFloat64;
  if (precision == "bf16" || precision == "bf16-mixed") return PrecisionKind::kBFloat16Mixed;
  if (precision == "16" || precision == "16-mixed") return PrecisionKind::kFloat16Mixed;
  throw MisconfigurationError(fmt::format(
      "precision=\"{}\" is unknown. Choose one of: 32, 64, bf16-mixed, 16-mixed.", name));
}

}  // namespace lockstep::internal
