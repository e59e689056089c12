// What the ranks of a run are made of.
#pragma once

#include <ostream>
#include <string_view>

namespace lockstep::test {

enum class RunMode {
  kSim,      ///< Threads, simulated collectives and virtual GPUs.
  kProcess,  ///< Real processes, real Gloo on loopback and virtual GPUs.
  kGpu,      ///< Real processes, real NCCL and real GPUs. Needs --config=cuda.
};

/// "sim", "process" or "gpu".
std::string_view to_string(RunMode mode);
std::ostream& operator<<(std::ostream& out, RunMode mode);
/// Throws MisconfigurationError for any other text.
RunMode parse_mode(std::string_view text);

/// The mode of a run that names none: that of the innermost ScopedMode, or else the one that
/// LOCKSTEP_MODE names, or else sim.
RunMode default_mode();

class ScopedMode {
 public:
  explicit ScopedMode(RunMode mode);
  ScopedMode(const ScopedMode&) = delete;
  ScopedMode& operator=(const ScopedMode&) = delete;
  ~ScopedMode();

 private:
  friend RunMode default_mode();

  RunMode mode_;
  const ScopedMode* outer_;
};

}  // namespace lockstep::test
