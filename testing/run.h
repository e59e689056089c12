// Runs a program as a whole cluster would, and reports what happened.
//
//   const auto run = lockstep::test::run({.gpus_per_node = 4}, [] {   // What main() would do.
//     Classifier model;
//     lockstep::Trainer({.accelerator = "gpu", .devices = {1, 3}, .strategy = "ddp"}).fit(model);
//   });
//   EXPECT_THAT(run, Completed());
#pragma once

#include <chrono>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <initializer_list>
#include <string>
#include <vector>

#include "lockstep/mocks/launchers/launcher.h"
#include "lockstep/mocks/process/mode.h"
#include "lockstep/mocks/report/report.h"
#include "lockstep/testing/internal/exit_status.h"
#include "lockstep/testing/seed.h"

namespace lockstep::test {

/// A count, for hosts named node0, node1 and so on, or a Slurm host list such as "gpu-[01-04]".
struct Nodes {
  Nodes(int nodes) : count(nodes) {}
  Nodes(const char* hosts) : host_list(hosts) {}
  Nodes(std::string hosts) : host_list(std::move(hosts)) {}

  int count = 0;
  std::string host_list;
};

/// One count for all nodes, or one for each.
struct GpusPerNode {
  GpusPerNode(int all) : counts{all} {}
  GpusPerNode(std::initializer_list<int> each) : counts(each) {}
  GpusPerNode(std::vector<int> each) : counts(std::move(each)) {}

  std::vector<int> counts;
};

struct RunOptions {
  RunMode mode = default_mode();
  Nodes nodes = 1;
  GpusPerNode gpus_per_node = 0;
  int64_t gpu_memory = int64_t{80} << 30;  ///< In bytes, of each GPU.
  /// Inherited by every process. Nothing is inherited from the real machine.
  Variables env;
  std::vector<int> ports_in_use;  ///< Held by another job, on every node.
  bool interactive = false;       ///< The program runs in a notebook or REPL.
  Launcher launcher;
  /// How often a job that has failed or been requeued is started again, in the same folder.
  /// torchrun's --max-restarts needs no help from this.
  int restarts = 0;
  /// Called before each restart, and may change the options.
  std::function<void(RunOptions&)> after_restart;
  /// Decides the schedule, and the first seed of each process's generators.
  uint64_t seed = default_seed();
  /// How long, in wall-clock time, a process may run without a collective or a training batch.
  std::chrono::milliseconds watchdog = std::chrono::minutes(1);
  /// Where the job's relative paths start. By default a scratch folder, removed after the run.
  std::filesystem::path working_directory;
  /// Looks for silent errors, such as replicas that differ. Turn it off if they are meant to.
  bool checks = true;
  /// Keeps every collective of every rank in Report::attempts, for a picture.
  bool timeline = false;
  GpuAllocator gpu_allocator;
};

/// The most nodes that a made-up cluster can have.
inline constexpr int kMaxNodes = 65536;

/// Calls `program` once for each process: on a thread of its own, or outside sim in a fork, whose
/// writes to captured variables the caller does not see. Whatever goes wrong in the job, and a
/// launcher's refusal too, is in the report and is not thrown.
Report run(RunOptions options, const std::function<void()>& program);

/// The same for a program that returns an exit status. With any but 0, its process has crashed.
template <internal::ReturnsStatus Program>
Report run(RunOptions options, Program program) {
  return run(std::move(options), [&] { internal::throw_unless_zero(program()); });
}

/// For the program: how often its job has been restarted.
int restart_count();

/// The cluster that the options describe. Throws MisconfigurationError.
Cluster make_cluster(const RunOptions& options);

}  // namespace lockstep::test
