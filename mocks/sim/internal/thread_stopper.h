// Stops, for good, a thread that never gives up the baton.
//
// A thread cannot be killed safely, so a signal parks it instead. Parked inside malloc or LibTorch
// it could hold a lock that everything else needs, so the signal is repeated until it finds the
// thread in the program's own code, or until it is clear that the thread is blocked in a library.
#pragma once

#include <pthread.h>

#include <chrono>
#include <csignal>

namespace lockstep::test::internal {

class ThreadStopper {
 public:
  /// A thread can be stopped only while its innermost Exemption is `false`.
  class Exemption {
   public:
    explicit Exemption(bool exempt = true);
    Exemption(const Exemption&) = delete;
    Exemption& operator=(const Exemption&) = delete;
    ~Exemption();

   private:
    bool previous_;
  };

  ThreadStopper();
  ThreadStopper(const ThreadStopper&) = delete;
  ThreadStopper& operator=(const ThreadStopper&) = delete;
  ~ThreadStopper();

  /// One attempt. True if the thread will never run again.
  bool try_stop(pthread_t thread);

 private:
  std::chrono::steady_clock::time_point started_ = std::chrono::steady_clock::now();
  struct sigaction previous_{};
};

}  // namespace lockstep::test::internal
