// Makes every test that fails after a simulated run print its seed and the command that replays it.

#include <cerrno>
#include <cstdlib>
#include <iostream>

#include <fmt/format.h>
#include <gtest/gtest.h>

#include "lockstep/mocks/report/internal/text.h"
#include "lockstep/testing/internal/seed_in_use.h"
#include "lockstep/testing/seed.h"

namespace lockstep::test::internal {
namespace {

class ReplayListener final : public ::testing::EmptyTestEventListener {
  void OnTestStart(const ::testing::TestInfo& /*test*/) override {
    seed_in_use.reset();
    at_first_failure_.reset();
  }

  void OnTestPartResult(const ::testing::TestPartResult& result) override {
    if (result.failed() && !at_first_failure_) at_first_failure_ = seed_in_use;
  }

  void OnTestEnd(const ::testing::TestInfo& test) override {
    if (!at_first_failure_) return;
    const auto [seed, variable] = *at_first_failure_;
    const std::string name = shell_word(fmt::format("{}.{}", test.test_suite_name(), test.name()));
    const char* target = std::getenv("TEST_TARGET");
    std::cout << fmt::format("The run had seed {}. Replay it with:\n  ", seed)
              << (target != nullptr
                      ? fmt::format("bazel test {} --test_filter={} --test_env=LOCKSTEP_SEED={}",
                                    shell_word(target), name, variable)
                      : fmt::format("LOCKSTEP_SEED={} {} --gtest_filter={}", variable,
                                    shell_word(program_invocation_name), name))
              << '\n'
              << std::flush;
  }

  std::optional<SeedInUse> at_first_failure_;
};

[[maybe_unused]] const bool kListening = [] {
  ::testing::UnitTest::GetInstance()->listeners().Append(new ReplayListener);
  return true;
}();

}  // namespace
}  // namespace lockstep::test::internal
