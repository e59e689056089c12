// The part of the harness that lives with a rank's own code, be that on a thread of the simulator
// or in a process of its own.
#pragma once

#include <streambuf>

#include "lockstep/framework/host/host.h"
#include "lockstep/mocks/gpu/virtual_gpus.h"
#include "lockstep/mocks/internal/checks/probe.h"
#include "lockstep/mocks/internal/rank/assertions.h"
#include "lockstep/mocks/report/internal/process_record.h"

namespace lockstep::test::internal {

struct RankSetup {
  int index = 0;  ///< In the order of launching.
  int node = 0;
  std::string host;
  std::optional<std::vector<int>> accessible_gpus;
  uint64_t gpu_seed = 0;
  bool checks = true;
};

class Rank {
 public:
  /// That of the calling thread. Throws Error on any other thread.
  static Rank& current();

  Rank(RankSetup given, std::shared_ptr<GpuNode> node);
  Rank(const Rank&) = delete;
  Rank& operator=(const Rank&) = delete;
  virtual ~Rank();

  /// Calls `body` with this as the calling thread's rank, with its GPUs and `host`.
  void enter(Host& host, const std::function<void()>& body);
  /// While the result lives, failed assertions go to report().
  std::shared_ptr<void> intercept_assertions(bool of_all_threads);
  GpuProcess& gpus() const { return *gpus_; }
  /// The order of its work, and what is known of its accesses.
  gpu_internal::Process& gpu_state() const { return *gpu_state_; }
  /// Moves the races that have been found into the record.
  void note_races();
  /// For when the program ends: warns of calls that it never waited for, and sees all calls done.
  void finish_calls();
  /// What std::cout needs to write to the record.
  std::streambuf* output() { return &output_; }

  /// Whether it may still have an effect. If not, this throws, unless the stack unwinds already.
  virtual bool check_alive() { return true; }
  /// Tells the watchdog that the job is getting somewhere.
  virtual void note_progress() {}
  /// Lets another rank run, where they take turns.
  virtual void yield() {}
  /// Lets the judge see the record as it is now, in case the rank crashes.
  virtual void publish() {}
  /// What its tensors hold now, on all GPUs.
  virtual int64_t gpu_bytes() { return gpus_->allocated_bytes(); }
  /// A training batch is about to begin.
  virtual void suffer_faults() {}
  /// An exception is leaving the Trainer, and the program may yet handle it.
  virtual void note_error(const Failure& /*failure*/) {}
  virtual void observe(const Observation& observation) = 0;
  virtual void report(const Assertion& failed) = 0;
  virtual void raise_signal(int signal) = 0;
  /// Ends the calling rank as an uncaught signal would, and does not return.
  virtual void die(const std::string& reason) = 0;

  const RankSetup setup;
  ProcessRecord record;
  std::unique_ptr<Probe> probe;  ///< Null if the checks are off.
  int64_t calls_started = 0;
  /// Says what is about to touch a GPU, for the record of first touches.
  std::string_view activity;
  /// If there are any, it dies in its next checkpoint, once it has called them.
  std::vector<std::function<void()>> before_death_in_checkpoint;

 protected:
  virtual void note_first_touch(int gpu);

 private:
  struct Output : std::streambuf {
    explicit Output(std::string& destination) : text(destination) {}
    int_type overflow(int_type character) override {
      if (character != traits_type::eof()) text.push_back(traits_type::to_char_type(character));
      return traits_type::not_eof(character);
    }

    std::string& text;
  };

  std::shared_ptr<GpuProcess> gpus_;
  gpu_internal::Process* gpu_state_;
  Output output_{record.output};
};

/// For a terminate handler: why the calling rank ends.
std::string describe_termination();

}  // namespace lockstep::test::internal
