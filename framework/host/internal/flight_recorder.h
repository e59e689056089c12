// PyTorch's Flight Recorder, which keeps a ring of a process's last collectives for each backend.
// PyTorch writes NCCL's when its own watchdog fires, and never Gloo's. A job may well end before
// that watchdog does, so this writes both.
#pragma once

#include <atomic>
#include <mutex>
#include <string>

namespace lockstep::internal {

class FlightRecorder {
 public:
  /// Switches recording on, unless the environment says otherwise. PyTorch reads that as it makes
  /// the process's first group.
  explicit FlightRecorder(int rank);

  /// This process has made a group on "gloo" or "nccl".
  void note_backend(const std::string& name) { (name == "nccl" ? has_nccl_ : has_gloo_) = true; }

  /// Writes the rings, unless it has done so at this count of collectives: the first dump shows a
  /// stuck call best. A file that cannot be written is warned of. Any thread may call it.
  void dump(int64_t calls_started);
  /// A line that says where the dumps are and what to do with them. Empty if there are none.
  std::string advice() const;

 private:
  void write(const std::string& infix, std::string (*ring)()) const;

  const int rank_;
  bool dumps_ = false;
  std::string prefix_;
  std::atomic<bool> has_nccl_ = false;
  std::atomic<bool> has_gloo_ = false;
  std::mutex mutex_;
  int64_t dumped_at_ = -1;
};

}  // namespace lockstep::internal
