// Skips a test, with the reason, where the build or the machine lacks what it needs.
//
//   TEST(Kernels, MatchTheCpu) {
//     LOCKSTEP_SKIP_UNLESS({.min_gpus = 1, .standalone = true});
//     ...
//   }
//
//   LOCKSTEP_GPU_TEST(Classifier, Learns, /*gpus=*/2) {
//     EXPECT_THAT(run({.gpus_per_node = 2}, train), Completed());
//   }
#pragma once

#include <optional>
#include <source_location>
#include <string>

#include <gtest/gtest.h>

namespace lockstep::test {

struct Needs {
  int min_gpus = 0;         ///< Real ones. Under LOCKSTEP_SHARE_GPU, one may stand for them.
  bool standalone = false;  ///< A process of its own, as the runner of gated tests gives each.
  std::string backend;      ///< "nccl" or "gloo", for real.
  /// For a test of which GPU is which: in gpu mode, so many that are not one shared GPU.
  int separate_gpus = 0;
};

/// Nothing if all needs are met. Throws MisconfigurationError for a backend that does not exist.
std::optional<std::string> reason_to_skip(const Needs& needs);

/// Whether tools/gpu_proof.py or tools/standalone.py has started this process.
bool is_standalone();

namespace internal {
bool register_gpu_twin(const std::string& suite, const char* name, int gpus, void (*body)(),
                       std::source_location place = std::source_location::current());
}

}  // namespace lockstep::test

#define LOCKSTEP_SKIP_UNLESS(...)                                               \
  do {                                                                          \
    const auto lockstep_reason = ::lockstep::test::reason_to_skip(__VA_ARGS__); \
    if (lockstep_reason) GTEST_SKIP() << *lockstep_reason;                      \
  } while (false)

/// TEST(suite, name), and for the standalone runner also Gpu/suite.name: the same body, whose runs
/// are in gpu mode, behind a gate for so many GPUs.
#define LOCKSTEP_GPU_TEST(suite, name, gpus)                                                     \
  void suite##_##name##_body();                                                                  \
  TEST(suite, name) { suite##_##name##_body(); }                                                 \
  [[maybe_unused]] const bool suite##_##name##_twin =                                            \
      ::lockstep::test::internal::register_gpu_twin(#suite, #name, gpus, suite##_##name##_body); \
  void suite##_##name##_body()
