// Compares the resolver with what Lightning made of the same variables.

#include <gmock/gmock.h>

#include "lockstep/framework/cluster/environments.h"
#include "lockstep/framework/plan/resolve.h"
#include "lockstep/mocks/launchers/fake_machine.h"
#include "lockstep/testing/reference/reference.h"

namespace lockstep {
namespace {

using nlohmann::json;
using ::testing::HasSubstr;
using ::testing::ThrowsMessage;

/// Where Lockstep gives another answer on purpose: the fields that differ.
const json& departures() {
  static const json cases = {
      // The other variables of torchrun are enough to recognize it.
      {"elastic_no_run_id", {{"environment", "TorchElasticEnvironment"}}},
      // A PyTorchJob is detected. Undetected, every pod would take itself for rank 0.
      {"kubeflow_not_detected",
       {{"environment", "KubeflowEnvironment"},
        {"global_rank", 1},
        {"node_rank", 1},
        {"creates_processes_externally", true}}},
      // --ntasks alone is a valid request, which Lightning refuses.
      {"slurm_no_ntasks_per_node",
       {{"environment", "SLURMEnvironment"},
        {"world_size", 8},
        {"global_rank", 6},
        {"local_rank", 0},
        {"node_rank", 3},
        {"main_address", "gpu1"},
        {"main_port", 23129},
        {"creates_processes_externally", true}}},
  };
  return cases;
}

/// What the refusal of each case that Lightning refuses must name.
const std::map<std::string, std::string>& refusals() {
  static const std::map<std::string, std::string> cases = {
      {"slurm_devices_mismatch", "8 tasks were started, but 4 nodes x 3 devices needs 12"},
      {"slurm_nodes_mismatch", "num_nodes=5, but slurm started the job on 4 nodes"},
      {"slurm_bad_port", "MASTER_PORT=\"port1\""},
      {"elastic_world_mismatch", "8 processes were started, but 4 nodes x 3 devices needs 12"},
      {"kubeflow_no_port", "MASTER_PORT"},
      {"lsf_unlisted_host", "stranger"},
      {"mix46_slurm_no_slurm_procid", "SLURM_PROCID"},
      {"mix47_slurm_no_slurm_procid", "SLURM_PROCID"},
      {"mix49_slurm_no_slurm_nodeid", "SLURM_NODEID"},
  };
  return cases;
}

test::FakeMachine machine_of(const json& recorded) {
  test::FakeMachine machine(0, recorded["env"].get<Variables>());
  machine.host = recorded.value("hostname", "node0");
  machine.files = recorded.value("files", std::map<std::string, std::string>{});
  // The cases describe tasks, but leave out the step id that srun sets. Without it, rank 0 is a
  // batch script that lacks its srun, which Lockstep refuses and Lightning does not notice.
  if (machine.env("SLURM_JOB_ID")) machine.variables["SLURM_STEP_ID"] = "0";
  return machine;
}

json as_recorded(const Plan& plan) {
  static const std::map<std::string, std::string> kClasses = {
      {"local", "LightningEnvironment"},
      {"slurm", "SLURMEnvironment"},
      {"torchrun", "TorchElasticEnvironment"},
      {"kubeflow", "KubeflowEnvironment"},
      {"lsf", "LSFEnvironment"}};
  const Placement& placement = plan.placement;
  return {{"environment", kClasses.at(plan.environment)},
          {"world_size", placement.world_size},
          {"global_rank", placement.rank},
          {"local_rank", placement.local_rank},
          {"node_rank", placement.node_rank},
          {"main_address", placement.main_address},
          {"main_port", placement.main_port}};
}

TEST(LightningParity, EveryRecordedEnvironmentResolvesAlike) {
  const json cases = test::read_reference("cluster_env")["cases"];
  ASSERT_EQ(cases.size(), 50);
  for (const json& recorded : cases) {
    const std::string name = recorded["name"];
    SCOPED_TRACE(name);
    const test::FakeMachine machine = machine_of(recorded);
    Request request{.accelerator = "cpu",
                    .devices = recorded["devices"].get<int>(),
                    .num_nodes = recorded["num_nodes"].get<int>(),
                    .strategy = "ddp"};
    if (recorded.contains("plugin")) request.environment = std::make_shared<KubeflowEnvironment>();

    const bool refused = recorded.contains("error") || recorded.contains("validate_error") ||
                         recorded.contains("field_errors");
    if (refused && !departures().contains(name)) {
      EXPECT_THAT([&] { resolve(request, machine); },
                  ThrowsMessage<MisconfigurationError>(HasSubstr(refusals().at(name))));
      continue;
    }
    json expected = recorded.value("expected", json::object());
    if (recorded.contains("peer_bug"))
      expected["main_address"] = recorded["peer_bug"]["first_host"];
    expected.update(departures().value(name, json::object()));
    json actual = as_recorded(resolve(request, machine));
    actual["creates_processes_externally"] =
        detect_environment(machine)->read(machine).creates_processes_externally;
    if (!expected.contains("main_port")) actual.erase("main_port");
    EXPECT_EQ(actual.dump(), expected.dump());
  }
}

}  // namespace
}  // namespace lockstep
