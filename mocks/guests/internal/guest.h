// This process, as a rank of the `lockstep simulate` that it runs under.
#pragma once

#include "lockstep/mocks/guests/internal/ledger.h"
#include "lockstep/mocks/guests/internal/relay.h"

namespace lockstep::test::guests {

class Guest final : public internal::Rank {
 public:
  /// Gives all threads the virtual GPUs of the environment. Call it once, before any backward pass.
  static void prepare_process();
  /// Connects at the first call, and again in a fork. It is never destroyed. Throws IoError.
  static Guest& get();
  static Guest* get_if_made();
  /// Whether this is a fork of a process that had used a GPU, and so cannot use one itself.
  static bool is_bad_fork();
  /// For a fork that stands in for a new process.
  static void forget_parent();

  Uplink& uplink() { return *uplink_; }
  Relay& relay() { return relay_; }

  // These take a turn.

  /// Brings about the scenario's faults for this step. It may throw, or not return.
  void suffer_faults() override;
  /// Says why the program is about to end, and returns once the other ranks have stopped.
  void fail(internal::Failure failure, bool by_signal = false);
  /// Does nothing once it has failed or finished. Otherwise it sees its calls done first.
  void finish(int status);
  /// Makes finish() run ahead of all exit handlers that there are so far.
  static void finish_at_exit();

  void note_error(const internal::Failure& failure) override { last_error_ = failure; }
  void publish() override;
  void observe(const internal::Observation& observation) override;
  void report(const internal::Assertion& /*failed*/) override {}
  void raise_signal(int signal) override;
  void die(const std::string& reason) override;

  /// Counts the groups that it has made.
  int keys_used = 0;

 private:
  Guest(int node, std::unique_ptr<Uplink> uplink, const std::shared_ptr<GpuNode>& gpus);
  void note_first_touch(int gpu) override;

  std::unique_ptr<Uplink> uplink_;
  Relay relay_{*uplink_};
  Ledger ledger_{uplink_->welcome().ledger};
  std::optional<internal::Failure> last_error_;  ///< What an exit with a bad status is put down to.
  bool has_ended_ = false;
};

}  // namespace lockstep::test::guests
