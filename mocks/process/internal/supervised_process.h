// A rank that is a real process. Whatever concerns other processes, it asks of its stand-in in the
// supervisor, and each message also brings the stand-in's record of it up to date.
//
//   const int port = process.ask(message::FreePort());
#pragma once

#include <future>
#include <mutex>

#include "lockstep/mocks/process/internal/fork.h"
#include "lockstep/mocks/process/internal/messages.h"
#include "lockstep/mocks/process/mode.h"

namespace lockstep::test::internal {

class SupervisedProcess final : public Rank {
 public:
  using OnAnswer = std::function<void(const message::Answer&)>;

  /// From now on the process exits the moment its supervisor is gone.
  SupervisedProcess(RankSetup given, std::shared_ptr<GpuNode> node, RunMode mode, bool shares_gpu,
                    Channel& channel);

  static SupervisedProcess& current() { return dynamic_cast<SupervisedProcess&>(Rank::current()); }
  RunMode mode() const { return mode_; }
  /// Whether all of its job's GPUs are one real GPU, which is its cuda:0.
  bool shares_gpu() const { return shares_gpu_; }

  /// Does not wait, and returns the message's id. `on_answer` runs on another thread.
  int64_t tell(const message::Message& message, OnAnswer on_answer = nullptr);
  /// Returns the reply, or throws what the stand-in met.
  template <typename Question>
  Question::Reply ask(const Question& question) {
    const std::string reply = exchange(question);
    if constexpr (!std::is_void_v<typename Question::Reply>)
      return unpack<typename Question::Reply>(reply);
  }

  /// Runs `work`, says how it ended, and waits to be ended.
  [[noreturn]] void finish_with(const std::function<std::string()>& work);

  int64_t gpu_bytes() override;
  void publish() override { tell(message::Publish()); }
  void observe(const Observation& observation) override { tell(observation); }
  void report(const Assertion& failed) override { tell(failed); }
  void raise_signal(int signal) override;
  void die(const std::string& reason) override;

 private:
  std::string exchange(const message::Message& question);
  [[noreturn]] void read_answers();

  Channel& channel_;
  const RunMode mode_;
  const bool shares_gpu_;
  const std::thread::id main_thread_ = std::this_thread::get_id();
  std::mutex mutex_;
  int64_t messages_sent_ = 0;
  std::map<int64_t, OnAnswer> unanswered_;
};

}  // namespace lockstep::test::internal
