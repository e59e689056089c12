// Real processes with a live process group, which many tests share.
//
//   Pool& two_ranks() { static Pool pool({.world_size = 2}); return pool; }
//
//   const PoolResult result = two_ranks().map([](const Communicator& ranks, const IValue& own) {
//     ranks.all_reduce(own.toTensor());
//     return own;
//   }, {torch::ones({2}), torch::ones({2})});
//   EXPECT_THAT(result, Completed());
#pragma once

#include <memory>
#include <vector>

#include <ATen/core/ivalue.h>

#include "lockstep/testing/ranks.h"

namespace lockstep::test {

namespace internal {
class Fork;
}

/// Of a report it has the outcome, the message, and each rank's output.
struct PoolResult : Report {
  std::vector<c10::IValue> values;  ///< By rank, with tensors on the CPU. Empty unless completed.
};

/// The workers start at the first task, and again after one that crashed, hung or made a group.
/// Each task finds the environment, generators, default dtype, gradient mode, current GPU and
/// working folder as the first did. The program's own globals persist. Not thread-safe.
class Pool {
 public:
  using Task = c10::IValue (*)(const Communicator& ranks, const c10::IValue& argument);

  /// The mode sim stands for process here.
  explicit Pool(RanksOptions options = {});
  Pool(const Pool&) = delete;
  Pool& operator=(const Pool&) = delete;
  ~Pool();

  /// Calls `task` on every rank, with that rank's argument, or with None if there are none. An
  /// argument is what a checkpoint can hold. Failed assertions in the task fail the calling test.
  PoolResult map(Task task, const std::vector<c10::IValue>& arguments = {});
  PoolResult run(void (*body)(const Communicator& ranks));

  /// How often the workers have been started.
  int starts() const { return starts_; }

 private:
  void stop();

  RanksOptions options_;
  std::unique_ptr<internal::Fork> keeper_;
  int starts_ = 0;
};

}  // namespace lockstep::test
