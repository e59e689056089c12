// The library's scenarios in gpu mode.

#include <regex>

#include "lockstep/scenarios/scenario.h"
#include "lockstep/testing/internal/support.h"

namespace lockstep::test {
namespace {

namespace fs = std::filesystem;

constexpr const char* kLibrary = "scenarios/library";

std::string why_not_on_gpus(const Scenario& scenario) {
  return run_scenario(scenario, {.mode = RunMode::kGpu}).skipped.value_or("");
}

TEST(ScenariosOnGpus, ThoseThatNeedTheChecksAreSkippedForThat) {
  for (const fs::path& file : find_scenarios(fs::path(kLibrary) / "silent")) {
    EXPECT_THAT(why_not_on_gpus(read_scenario(file)), AnyOf(Says("checks"), Says("only in sim")))
        << file;
  }
  const std::string job = "cluster: {nodes: 100, gpus_per_node: 8}\ntrainer: {max_steps: 1}\n";
  EXPECT_THAT(why_not_on_gpus(parse_scenario(job + "expect: {findings: [Non_Finite]}")),
              Says("checks"));
  EXPECT_THAT(why_not_on_gpus(parse_scenario(job + "expect: {findings: [default_strategy]}")),
              Says("800 real GPUs"));
}

class Library : public TestWithParam<fs::path> {};

TEST_P(Library, EndsAsExpected) {
  LOCKSTEP_SKIP_UNLESS({.backend = "nccl"});
  const ScenarioResult result = run_scenario(read_scenario(GetParam()), {.mode = RunMode::kGpu});
  if (result.skipped) GTEST_SKIP() << *result.skipped;
  EXPECT_TRUE(result.passed()) << result;
}

GTEST_ALLOW_UNINSTANTIATED_PARAMETERIZED_TEST(Library);
INSTANTIATE_TEST_SUITE_P(
    Gpu, Library, ValuesIn(is_standalone() ? find_scenarios(kLibrary) : std::vector<fs::path>()),
    [](const auto& each) {
      const std::string name = each.param.lexically_relative(kLibrary).replace_extension();
      return std::regex_replace(name, std::regex("\\W"), "_");
    });

}  // namespace
}  // namespace lockstep::test
