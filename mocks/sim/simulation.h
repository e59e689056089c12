// Runs one attempt of a job on a made-up cluster, with a thread for each process. Tests usually
// come here through lockstep::test::run.
#pragma once

#include <chrono>
#include <cstdint>
#include <filesystem>
#include <functional>

#include "lockstep/mocks/gpu/virtual_gpus.h"
#include "lockstep/mocks/launchers/launch.h"
#include "lockstep/mocks/report/report.h"

namespace lockstep::test {

struct SimulationOptions {
  /// Decides the schedule, and the first seed of each process's generators.
  uint64_t seed = 0;
  /// How long, in wall-clock time, a process may run without a collective or a training batch.
  std::chrono::milliseconds watchdog = std::chrono::minutes(1);
  GpuBacking gpus = GpuBacking::kVirtual;
  /// Where the relative paths of the hosts' files start.
  std::filesystem::path working_directory;
  bool checks = true;  ///< For errors that would be silent.
  bool timeline = false;
  /// How much of the launch's time limit earlier attempts have used.
  std::chrono::nanoseconds elapsed{};
};

/// Calls `program` once for each process. One simulation can run at a time.
Report simulate(const Cluster& cluster, const Launch& launch, const std::function<void()>& program,
                const SimulationOptions& options);

}  // namespace lockstep::test
