// The main function of a scenario_test: a GoogleTest test for each file.

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <iostream>

#include <gtest/gtest.h>

#include "lockstep/scenarios/internal/document.h"
#include "lockstep/scenarios/scenario.h"

namespace lockstep::test {
namespace {

namespace fs = std::filesystem;

constexpr size_t kMostProcesses = 8;

void check_simulated(const Scenario& scenario) {
  const ScenarioResult result = run_scenario(scenario, {.mode = RunMode::kSim});
  EXPECT_TRUE(result.passed()) << result;
}

// Gloo adds in another order than the simulator, which float32 would show.
Scenario in_float64(Scenario scenario) {
  const auto document = std::make_shared<internal::Document>(*scenario.document);
  document->root["trainer"]["precision"] = "64";
  scenario.document = document;
  return scenario;
}

void expect_same_weights(const Report& simulated, const Report& real) {
  ASSERT_EQ(real.weights.size(), simulated.weights.size()) << real;
  for (size_t i = 0; i < real.weights.size(); ++i) {
    const auto& [name, expected] = simulated.weights[i];
    EXPECT_TRUE(real.weights[i].second.allclose(expected, 1e-10, 1e-10, /*equal_nan=*/true))
        << name << " differs by " << (real.weights[i].second - expected).abs().max().item();
  }
}

void check_real_processes(const Scenario& scenario) {
  const Report simulated = run_scenario(scenario, {.mode = RunMode::kSim}).report;
  if (simulated.ranks.size() > kMostProcesses) {
    GTEST_SKIP() << "It has " << simulated.ranks.size() << " processes.";
  }
  const ScenarioResult real = run_scenario(scenario, {.mode = RunMode::kProcess});
  if (real.skipped) GTEST_SKIP() << *real.skipped;
  EXPECT_TRUE(real.passed()) << real;
  ASSERT_EQ(real.report.outcome, simulated.outcome) << real;
  if (simulated.weights.empty()) return;
  const Scenario exact = in_float64(scenario);
  expect_same_weights(run_scenario(exact, {.mode = RunMode::kSim}).report,
                      run_scenario(exact, {.mode = RunMode::kProcess}).report);
}

class ScenarioTest : public ::testing::Test {
 public:
  using Check = void (*)(const Scenario&);

  ScenarioTest(fs::path file, Check check) : file_(std::move(file)), check_(check) {}
  void TestBody() override { check_(read_scenario(file_)); }

 private:
  fs::path file_;
  Check check_;
};

void add_tests(const char* suite, const fs::path& folder, ScenarioTest::Check check) {
  for (const fs::path& file : find_scenarios(folder)) {
    std::string name = file.lexically_relative(folder).replace_extension();
    // These have a meaning in a --gtest_filter.
    std::ranges::replace_if(name, [](char c) { return std::strchr("-.:*? ", c) != nullptr; }, '_');
    ::testing::RegisterTest(suite, name.c_str(), nullptr, nullptr, file.c_str(), 1,
                            [=] { return new ScenarioTest(file, check); });
  }
}

std::string variable(const char* name) {
  const char* value = std::getenv(name);
  return value != nullptr ? value : "";
}

}  // namespace
}  // namespace lockstep::test

int main(int count, char** arguments) try {
  using namespace lockstep::test;
  ::testing::InitGoogleTest(&count, arguments);
  const std::string folder = variable("LOCKSTEP_SCENARIOS");
  if (folder.empty()) throw std::runtime_error("Set LOCKSTEP_SCENARIOS to a folder of scenarios.");
  add_tests("Simulated", folder, check_simulated);
  if (!variable("LOCKSTEP_ALSO_IN_PROCESSES").empty()) {
    add_tests("RealProcesses", folder, check_real_processes);
  }
  return RUN_ALL_TESTS();
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 2;
}
