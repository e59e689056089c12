// Carries a rank's failed assertions to the test's own thread, which reports them after the run.
#pragma once

#include <functional>
#include <memory>
#include <string>

namespace lockstep::test::internal {

struct Assertion {
  int kind = 0;  ///< The test framework's: fatal, not fatal, or a skip.
  std::string file;
  int line = 0;
  std::string message;
};

struct AssertionHooks {
  using Sink = std::function<void(Assertion)>;

  /// While the result lives, the calling thread's failures, or all threads', go to the sink.
  std::shared_ptr<void> (*intercept)(bool of_all_threads, Sink sink) = nullptr;
  void (*report)(const Assertion& assertion) = nullptr;
};

/// Set before main in a program that links GoogleTest through //testing.
inline constinit AssertionHooks assertion_hooks;

/// A spawned worker holds this while it replays the program, and while it exits, so that the
/// caller's assertions are not reported again.
inline std::shared_ptr<void> make_replay_scope() {
  if (assertion_hooks.intercept == nullptr) return nullptr;
  return assertion_hooks.intercept(/*of_all_threads=*/false, [](const Assertion&) {});
}

}  // namespace lockstep::test::internal
