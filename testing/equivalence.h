// Two things that should be true of any module, each as one line of a test.
//
//   EXPECT_TRUE(lockstep::test::trains_like_one_process<Classifier>({.ranks = 4}));
//   EXPECT_TRUE(lockstep::test::resumes_exactly<Classifier>());
//
// Both fit the module to its own train_dataloader, on virtual GPUs.
#pragma once

#include <cfloat>
#include <functional>
#include <memory>

#include <gtest/gtest.h>

#include "lockstep/framework/module/module.h"
#include "lockstep/framework/trainer/trainer_options.h"

namespace lockstep::test {

struct EquivalenceOptions {
  int ranks = 2;
  int64_t steps = 8;
  /// Called in each process, to choose a strategy other than ddp, a precision and so on.
  std::function<void(TrainerOptions&)> configure;
  /// For trains_like_one_process, as torch::allclose takes them. Sums in another order round
  /// differently. If both are left as they are, a job in bfloat16 or float16 may also differ by
  /// what that makes of its updates. (Their last bit tells them from the same numbers given on
  /// purpose.)
  double rtol = 1e-4 * (1 + DBL_EPSILON);
  double atol = 1e-5 * (1 + DBL_EPSILON);
};

/// Called in each process, after seeding.
using ModuleFactory = std::function<std::shared_ptr<Module>()>;

/// The ranks end with the parameters and buffers of one process that is given all their batches of
/// each optimizer step, accumulated ones too, as one. If not, names the first step and tensor that
/// differ, and says how.
::testing::AssertionResult trains_like_one_process(const ModuleFactory& make,
                                                   const EquivalenceOptions& options = {});

/// A job that is killed at any step, and resumed from its checkpoint of that step, ends with the
/// bits of one that is not. If not, names the first such step and a tensor.
::testing::AssertionResult resumes_exactly(const ModuleFactory& make,
                                           const EquivalenceOptions& options = {});

template <std::derived_from<Module> T>
::testing::AssertionResult trains_like_one_process(const EquivalenceOptions& options = {}) {
  return trains_like_one_process([] { return std::make_shared<T>(); }, options);
}

template <std::derived_from<Module> T>
::testing::AssertionResult resumes_exactly(const EquivalenceOptions& options = {}) {
  return resumes_exactly([] { return std::make_shared<T>(); }, options);
}

}  // namespace lockstep::test
