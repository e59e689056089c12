// Runs one attempt of a job on real processes. Tests usually come here through lockstep::test::run.
//
// Each process is a fork of the caller, so a program keeps its captures. Its tensors travel through
// Gloo on loopback, or NCCL, while a simulation in the caller follows its calls and gives the
// verdict.
#pragma once

#include <functional>
#include <optional>
#include <string>

#include "lockstep/mocks/process/mode.h"
#include "lockstep/mocks/sim/simulation.h"

namespace lockstep::test {

/// The most real processes that one attempt of a job may start.
inline constexpr int kMaxRealProcesses = 256;

/// `mode` is kProcess or kGpu. No process outlives the call, or the caller if that is killed.
Report run_processes(RunMode mode, const Cluster& cluster, const Launch& launch,
                     const std::function<void()>& program, SimulationOptions options);

/// Why gpu mode cannot have so many GPUs in this build or on this machine, or nothing. It does not
/// start CUDA in the caller, which then could not fork.
std::optional<std::string> why_no_real_gpus(int count);

namespace internal {

/// Whether gpu mode gives a cluster of so many GPUs one that they all share. It does so where this
/// machine has too few, and LOCKSTEP_SHARE_GPU is at least `count`.
bool shares_one_gpu(int count);

}  // namespace internal
}  // namespace lockstep::test
