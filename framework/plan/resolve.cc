#include "lockstep/framework/plan/resolve.h"

#include <algorithm>

#include <fmt/format.h>

#include "lockstep/framework/cluster/environments.h"
#include "lockstep/framework/cluster/internal/variables.h"
#include "lockstep/framework/devices/internal/selection.h"
#include "lockstep/framework/errors.h"
#include "lockstep/framework/host/internal/shared_gpu.h"
#include "lockstep/framework/internal/text.h"
#include "lockstep/framework/plan/internal/layout.h"
#include "lockstep/framework/plan/internal/names.h"

namespace lockstep {
namespace {

using internal::counted;
using internal::Situation;
using internal::strategy_named;

AcceleratorKind choose_accelerator(std::optional<AcceleratorKind> named,
                                   const internal::DeviceSelection& devices,
                                   const Machine& machine) {
  auto kind = named;
  if (devices.from_gpus) {
    kind = devices.count == 0 ? AcceleratorKind::kCpu : AcceleratorKind::kGpu;
  } else if (!devices.ids.empty()) {
    kind = AcceleratorKind::kGpu;
  }
  if (named && kind != named) {
    throw MisconfigurationError(
        named == AcceleratorKind::kCpu
            ? fmt::format("{} selects GPUs, but the job is to run on the CPU. Give devices the "
                          "number of processes, or set accelerator=gpu.",
                          devices.setting())
            : "gpus=0 conflicts with accelerator=gpu. Remove one of them.");
  }
  return kind.value_or(machine.gpu_count() > 0 ? AcceleratorKind::kGpu : AcceleratorKind::kCpu);
}

/// The environment and what it says. A process that a Trainer started believes that Trainer.
std::pair<std::shared_ptr<const ClusterEnvironment>, ClusterFacts> read_cluster(
    const Request& request, const Machine& machine) {
  auto environment = request.environment ? request.environment : detect_environment(machine);
  ClusterFacts facts;
  try {
    facts = environment->read(machine);
  } catch (const internal::IncompleteLaunchError& error) {
    if (!request.own_strategy || request.environment) throw;
    environment = std::make_shared<LocalEnvironment>();
    facts = environment->read(machine);
    facts.warnings.push_back({"outer_launcher_ignored", error.what()});
  }
  if (const auto processes = internal::read_count(machine, {internal::kSelfLaunched})) {
    facts = LocalEnvironment().read(machine);
    facts.local_world_size = processes;
  }
  return {environment, facts};
}

StrategyKind default_strategy(const Situation& s, Plan& plan) {
  const bool on_gpu = plan.accelerator == AcceleratorKind::kGpu;
  const int devices = s.devices.count.value_or(on_gpu ? s.machine.gpu_count() : 1);
  const int nodes = s.num_nodes.value_or(s.facts.num_nodes.value_or(1));
  // After a job that it launched itself, a program may go on with one device, as to test on rank 0.
  const bool alone_again = s.machine.env(internal::kSelfLaunched) && devices == 1 && nodes == 1;
  const bool has_peers = s.facts.world_size > 1 || s.facts.local_rank > 0 || s.facts.node_rank > 0;
  if (alone_again || (devices <= 1 && nodes == 1 && !has_peers)) return strategy_named("single");

  const char* name = "ddp";
  if (s.machine.interactive() && !s.facts.creates_processes_externally) {
    name = !on_gpu ? "ddp_spawn" : s.devices.count ? "dp" : "single";
  }
  plan.warnings.push_back(
      {"default_strategy",
       fmt::format("There are several devices and no strategy, so {0} is used. Set strategy={0} "
                   "to say so, or choose another.",
                   name)});
  return strategy_named(name);
}

void check_interactive(const Situation& s, const Plan& plan) {
  if (!s.machine.interactive() || s.facts.creates_processes_externally) return;
  // Only a fork can copy such a process, and CUDA does not survive one.
  const bool on_gpu = plan.accelerator == AcceleratorKind::kGpu;
  const bool spawns_on_gpus = plan.strategy.launching == Launching::kSpawn && on_gpu &&
                              s.devices.count.value_or(s.machine.gpu_count()) > 1;
  if (plan.strategy.launching != Launching::kRelaunch && !spawns_on_gpus) return;
  throw MisconfigurationError(fmt::format(
      "strategy={} starts the program again, which cannot be done in an interactive process. Use "
      "single or dp on GPUs, ddp_cpu, ddp_spawn or ddp_sharded_spawn on the CPU, or run the job as "
      "a program.",
      plan.strategy.name));
}

/// A user's strategy that states no needs of its own is trusted to know what it can do.
void check_strategy_fits(const Situation& s, const Plan& plan) {
  const StrategyKind& strategy = plan.strategy;
  const StrategyNeeds needs = strategy.needs();
  const auto refuse = [&](std::string_view problem) {
    throw MisconfigurationError(fmt::format("strategy={} {}", strategy.name, problem));
  };
  if (needs.full_precision && (plan.precision == PrecisionKind::kFloat16Mixed ||
                               plan.precision == PrecisionKind::kBFloat16Mixed)) {
    refuse("does not support 16-bit mixed precision. Set precision=32.");
  }
  if (plan.accelerator == AcceleratorKind::kCpu && needs.several_gpus) {
    refuse("drives several GPUs from one process, but the job runs on the CPU. Use ddp.");
  }
  if (needs.process_group) return;
  if (!needs.several_gpus && s.devices.count > 1) {
    refuse(fmt::format("uses one device, but {}. Use ddp, or select one.", s.devices.setting()));
  }
  if (s.num_nodes > 1)
    refuse(fmt::format("uses one node, but num_nodes={}. Use ddp.", *s.num_nodes));
  if (s.facts.world_size > 1 && s.facts.obstacle.empty() &&
      !s.machine.env(internal::kSelfLaunched)) {
    refuse(fmt::format(
        "runs in one process, but {} started {}, and each would train alone as rank 0. Use ddp, or "
        "start one process.",
        s.environment.name(), counted(*s.facts.world_size, "process")));
  }
}

/// A machine that counts its first GPU as several.
class WithSharedGpu final : public Machine {
 public:
  WithSharedGpu(const Machine& machine, int gpus) : machine_(machine), gpus_(gpus) {}

  int gpu_count() const override { return machine_.gpu_count() > 0 ? gpus_ : 0; }

  std::optional<std::string> env(const std::string& name) const override {
    return machine_.env(name);
  }
  std::string host_name() const override { return machine_.host_name(); }
  bool interactive() const override { return machine_.interactive(); }
  int free_port() const override { return machine_.free_port(); }
  std::string read_file(const std::filesystem::path& path) const override {
    return machine_.read_file(path);
  }

 private:
  const Machine& machine_;
  int gpus_;
};

Plan make_plan(const Request& request, const Machine& machine) {
  if (request.num_nodes && *request.num_nodes < 1) {
    throw MisconfigurationError(fmt::format("num_nodes={} must be 1 or more.", *request.num_nodes));
  }
  const internal::Choice choice = internal::parse_choice(request);
  internal::DeviceSelection devices = internal::parse_devices(request.devices, request.gpus);

  Plan plan;
  plan.precision = internal::parse_precision(request.precision);
  plan.accelerator = choose_accelerator(choice.accelerator, devices, machine);
  if (devices.count == 0) devices = {};  // gpus=0 has chosen the CPU, and says no more.

  const auto [environment, facts] = read_cluster(request, machine);
  const Situation situation{machine, *environment, facts, devices, request.num_nodes};
  plan.environment = environment->name();
  plan.warnings = facts.warnings;
  plan.strategy = choice.strategy ? *choice.strategy : default_strategy(situation, plan);
  if (!request.own_strategy && plan.strategy.name == "ddp_cpu") {
    const bool launched =
        facts.creates_processes_externally && !machine.env(internal::kSelfLaunched);
    plan.strategy = strategy_named(launched ? "ddp" : "ddp_spawn");
  }
  check_interactive(situation, plan);
  if (!request.own_strategy || plan.strategy.own_needs) check_strategy_fits(situation, plan);

  if (!plan.strategy.needs().process_group) {
    internal::lay_out_one_process(situation, plan);
  } else if (facts.creates_processes_externally) {
    internal::lay_out_existing_launch(situation, plan);
  } else {
    internal::lay_out_own_launch(situation, plan);
  }
  return plan;
}

}  // namespace

Plan resolve(const Request& request, const Machine& machine) {
  const int shared = internal::shared_gpu_count(machine.env(internal::kShareGpu));
  if (shared == 0) return make_plan(request, machine);
  Plan plan = make_plan(request, WithSharedGpu(machine, shared));
  if (plan.own_gpus.empty()) return plan;
  std::ranges::fill(plan.own_gpus, 0);
  plan.warnings.push_back(
      {"shared_gpu", fmt::format("{}={}, so all ranks of a node take turns on its first GPU. Unset "
                                 "it for real training.",
                                 internal::kShareGpu, shared)});
  return plan;
}

}  // namespace lockstep
