// Runs in gpu mode. A cluster without GPUs takes the same path, and so runs on any machine.

#include <c10/util/ScopeExit.h>

#include "lockstep/framework/host/internal/child_process.h"
#include "lockstep/mocks/process/processes.h"
#include "lockstep/mocks/sim/internal/process_globals.h"
#include "lockstep/testing/internal/support.h"

namespace lockstep::test {
namespace {

/// The test's own process has these variables and no others, for as long as the result lives.
auto on_a_machine_with(const Variables& variables) {
  using internal::ProcessGlobals;
  const Variables own = lockstep::internal::current_variables();
  ProcessGlobals::replace_env(variables);
  return c10::make_scope_exit([own] { ProcessGlobals::replace_env(own); });
}

std::string as_ranks_see(RunMode mode, const Variables& env,
                         const std::vector<std::string>& names) {
  const Report report = run({.mode = mode, .env = env}, [&] {
    current_host().init_process_group({});
    for (const std::string& name : names)
      std::cout << current_host().env(name).value_or("-") << ' ';
  });
  EXPECT_THAT(report, Completed());
  return report.rank(0).output;
}

TEST(GpuMode, RanksGetTheMachinesSettingsOfCudaNcclAndLibTorchAndNoOthers) {
  const std::vector<std::string> names{"NCCL_DEBUG",          "TORCH_NCCL_DESYNC_DEBUG",
                                       "TORCH_FR_CPP_STACK",  "CUBLAS_WORKSPACE_CONFIG",
                                       "PYTORCH_ALLOC_CONF",  "SLURM_NTASKS",
                                       "CUDA_VISIBLE_DEVICES"};
  Variables changes;
  for (const std::string& name : names) changes[name] = "0";
  changes["PYTORCH_ALLOC_CONF"] = "expandable_segments:False";
  const auto machine = on_a_machine_with(changes);
  EXPECT_EQ(as_ranks_see(RunMode::kGpu, {}, names), "0 0 0 0 expandable_segments:False - - ");
  EXPECT_EQ(as_ranks_see(RunMode::kGpu, {{"NCCL_DEBUG", "WARN"}}, {"NCCL_DEBUG"}), "WARN ");
  EXPECT_EQ(as_ranks_see(RunMode::kProcess, {}, names), "- - - - - - - ");
}

TEST(GpuMode, NcclUsesLoopbackUnlessTheMachineItselfNamesAnInterface) {
  const std::string name = "NCCL_SOCKET_IFNAME";
  const auto unset = on_a_machine_with({});
  EXPECT_EQ(as_ranks_see(RunMode::kGpu, {{name, "made_up0"}}, {name}), "lo ");
  const auto set = on_a_machine_with({{name, "=lo"}});
  EXPECT_EQ(as_ranks_see(RunMode::kGpu, {{name, "made_up0"}}, {name}), "=lo ");
}

TEST(GpuMode, RanksConnectOnLoopbackWhateverTheirClusterSays) {
  const Report report = run({.mode = RunMode::kGpu,
                             .nodes = 2,
                             .env = {{"GLOO_SOCKET_IFNAME", "made_up0"}},
                             .launcher = TorchrunLauncher{"--nnodes=2 --nproc-per-node=1 "
                                                          "--rdzv-backend=c10d "
                                                          "--rdzv-endpoint=node0"}},
                            [] {
                              ToyModel model;
                              Trainer(quiet({.strategy = "ddp", .max_steps = 2})).fit(model);
                            });
  EXPECT_THAT(report, AllOf(Completed(), HasEqualReplicas()));
  EXPECT_EQ(report.world_size, 2);
}

TEST(GpuMode, ARankLeavesDumpsOnlyInAFolderThatWasNamedForThem) {
  const ScratchFolder home;
  Host& real_host = current_host();
  const auto fail_for_real = [&](Variables env) {
    env["HOME"] = home.path();
    const Report report = run({.mode = RunMode::kProcess, .env = env}, [&] {
      current_host().init_process_group({});
      const auto group = real_host.init_process_group({.main_port = real_host.free_port()});
      real_host.observer().on_job_start({.world_size = 2});
      real_host.observer().on_failure(Error("On purpose."));
    });
    EXPECT_THAT(report, Completed());
    return DiskFileSystem().list(home.path());
  };
  EXPECT_THAT(fail_for_real({}), IsEmpty());
  EXPECT_THAT(fail_for_real({{"TORCH_FR_DUMP_TEMP_FILE", home.path() / "rank_"}}),
              ElementsAre("rank_gloo_0"));
}

LOCKSTEP_GPU_TEST(GpuMode, ARankThatMissesTheFirstOrALaterCollectiveIsNamed, /*gpus=*/2) {
  for (const int shared_calls : {0, 1}) {
    const Report report = run_ranks({.backend = "nccl"}, [&](const Communicator& ranks) {
      const at::Tensor ones = at::ones({2}, ranks.device());
      for (int i = ranks.rank(); i <= shared_calls; ++i) ranks.all_reduce(ones);
      EXPECT_GT(ones.sum().item<double>(), 0);
    });
    EXPECT_THAT(report, EndedIn(Outcome::kDeadlock, Says("all_reduce", "rank 1", "finished")));
  }
}

LOCKSTEP_GPU_TEST(GpuMode, MemoryAtExitIsThatOfTensorsWithoutTheWorkspacesOfCublas, /*gpus=*/1) {
  const Report report = run({.gpus_per_node = 1}, [] {
    ToyModel model;
    at::Tensor kept;
    const auto keep =
        callback({.on_train_end = [&](Job& job) { kept = at::empty({1024}, job.device()); }});
    Trainer(quiet({.max_steps = 2, .callbacks = {keep}})).fit(model);
    EXPECT_EQ(current_host().gpu_memory(0).allocated_bytes, 4096);
  });
  ASSERT_THAT(report, Completed());
  EXPECT_EQ(report.rank(0).gpu_bytes_at_exit, 4096);
}

TEST(SharedGpu, NeedsOneRealGpu) {
  const auto shared = on_a_machine_with({{"LOCKSTEP_SHARE_GPU", "8"}});
  EXPECT_EQ(why_no_real_gpus(8).has_value(), why_no_real_gpus(1).has_value());
  EXPECT_THAT(why_no_real_gpus(1000), Optional(Says("1000 real GPUs")));
  EXPECT_EQ(reason_to_skip({.separate_gpus = 8}), std::nullopt);
}

}  // namespace
}  // namespace lockstep::test
