// What happened to a job in the harness: its verdict, and what each rank did.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <ostream>
#include <string>
#include <string_view>
#include <vector>

#include <ATen/core/Tensor.h>

#include "lockstep/mocks/report/finding.h"
#include "lockstep/mocks/report/timeline.h"

namespace lockstep::test {

/// The root cause of how a job ended. The earliest cause wins over its effects.
enum class Outcome {
  kCompleted,
  kMisconfigured,
  kDeadlock,
  kCollectiveMismatch,
  kOutOfMemory,
  kDiverged,
  kPreempted,
  kCrashed,
};

/// As reports spell it, such as "collective_mismatch".
std::string_view to_string(Outcome outcome);
std::ostream& operator<<(std::ostream& out, Outcome outcome);

struct RankReport {
  int rank = 0;
  int local_rank = 0;
  int node_rank = 0;
  std::string host;
  std::string device = "cpu";  ///< As the process sees it.
  std::optional<int> physical_gpu;
  std::vector<int> gpus_touched;     ///< Physical, ascending.
  std::vector<int> barrier_devices;  ///< As the process sees them; distinct and ascending.
  int64_t steps = 0;
  int64_t peak_gpu_bytes = 0;
  int64_t gpu_bytes_at_exit = 0;  ///< Once `fit` has returned; otherwise when the process stopped.
  std::string weights_digest;     ///< Of the parameters after `fit`. Empty if it did not return.
  std::string output;             ///< What the process printed through its host or std::cout.
};

/// One start of a job's processes, and how it ended.
struct Attempt {
  Outcome outcome = Outcome::kCompleted;
  std::string message;
  bool killed = false;  ///< The cause was a signal that a process did not catch.
  Timeline timeline;    ///< Empty unless it was asked for.
};

struct Report {
  uint64_t seed = 0;
  Outcome outcome = Outcome::kCompleted;
  std::string message;
  std::vector<Finding> findings;

  // What was resolved, in the last attempt. Empty or 0 if the job did not get that far.
  int world_size = 0;
  std::string accelerator;
  std::string strategy;
  std::string backend;
  std::string environment;
  std::string main_address;
  int main_port = 0;
  int restarts = 0;

  std::vector<RankReport> ranks;          ///< In rank order.
  std::map<std::string, double> metrics;  ///< The last values that rank 0 logged.
  /// Rank 0's parameters and buffers after `fit`, on the CPU.
  std::vector<std::pair<std::string, at::Tensor>> weights;
  /// The commands that the job ran, such as scontrol. The harness only records them.
  std::vector<std::vector<std::string>> commands;

  std::vector<Attempt> attempts;  ///< One more than `restarts`.

  double virtual_seconds = 0;
  std::string trace_digest;  ///< Covers every scheduling decision and collective.

  /// Throws Error if no process had this rank.
  const RankReport& rank(int rank) const;
};

/// A table of ranks, the findings and the verdict, for a person.
std::ostream& operator<<(std::ostream& out, const Report& report);
std::ostream& operator<<(std::ostream& out, const RankReport& rank);
std::ostream& operator<<(std::ostream& out, const Finding& finding);

}  // namespace lockstep::test
