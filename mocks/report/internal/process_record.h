// All that the harness notes about one process. A report is a pure function of these records.
#pragma once

#include <chrono>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "lockstep/framework/host/observer.h"
#include "lockstep/framework/host/warning.h"
#include "lockstep/mocks/report/internal/call_summary.h"
#include "lockstep/mocks/report/report.h"

namespace lockstep::test::internal {

struct Failure {
  Outcome outcome = Outcome::kCrashed;
  std::string message;
};

/// The outcome and the message that an exception stands for.
Failure classify(const std::exception_ptr& exception);

/// Of a real rank that is known only from its dump, or the lack of one, and that waits in no call.
struct Sighting {
  enum class State {
    kAbsent,  ///< Others wait for it.
    kIdle,
    kNoDump,
    kStaleDump,
  };
  State state = State::kIdle;
  std::optional<CallSummary> last_call;
};

/// As reports spell it, such as "no dump".
std::string to_string(Sighting::State state);

struct ProcessRecord {
  int index = 0;  ///< In the order of launching.
  int node = 0;
  std::string host;
  std::optional<JobFacts> job;

  int64_t step = -1;
  int64_t batches_started = 0;  ///< In this epoch.
  bool data_ran_out = false;    ///< In this epoch.

  bool finished = false;
  std::optional<Failure> failure;
  std::optional<CallSummary> waiting_in;
  bool connecting = false;  ///< It waits there for a communicator to be made.
  /// Where a partner's death threw at it. What it did next is an effect, which no verdict shows.
  std::optional<CallSummary> lost_partner_in;
  std::optional<std::chrono::nanoseconds> sleeping_for;
  std::optional<Sighting> last_seen;
  bool in_rendezvous = false;
  bool cut_off = false;
  bool killed = false;  ///< By a signal or by its parent. It takes no further part.
  bool killed_by_signal = false;

  std::vector<int> own_gpus;                ///< Physical. The first is the root device.
  std::map<int, std::string> gpus_touched;  ///< Physical GPU to what touched it first.
  std::optional<int> last_collective_gpu;   ///< Physical.
  int last_collective_device = 0;           ///< The same GPU, by the process's own index.
  std::set<int> barrier_devices;
  int64_t peak_gpu_bytes = 0;
  std::optional<int64_t> gpu_bytes_at_exit;

  std::string weights_digest;
  std::vector<std::pair<std::string, at::Tensor>> weights;  ///< Kept for rank 0 only.
  std::map<std::string, double> metrics;
  std::vector<Warning> warnings;
  std::string output;

  /// A process that has not got as far as a rank goes by its place in the launch.
  int rank() const { return job ? job->rank : index; }
};

std::string describe_data_end(const ProcessRecord& process);

using Records = std::vector<const ProcessRecord*>;

}  // namespace lockstep::test::internal
