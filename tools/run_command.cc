#include "lockstep/tools/run_command.h"

#include <iostream>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "lockstep/scenarios/scenario.h"

namespace lockstep::tools {
namespace {

/// Nothing if any file is bad. Each such file is reported, so that one run shows them all.
std::optional<std::vector<test::Scenario>> read_all(const std::vector<std::string>& paths) {
  std::vector<test::Scenario> scenarios;
  bool readable = true;
  const auto reporting = [&](const auto& read) {
    try {
      read();
    } catch (const test::ScenarioError& error) {
      std::cerr << error.what() << '\n';
      readable = false;
    }
  };
  for (const std::string& path : paths) {
    reporting([&] {
      for (const auto& file : test::find_scenarios(path)) {
        reporting([&] { scenarios.push_back(test::read_scenario(file)); });
      }
    });
  }
  return readable ? std::optional(std::move(scenarios)) : std::nullopt;
}

void print_weights(const test::Report& report) {
  for (const auto& [name, tensor] : report.weights) {
    const at::Tensor flat = tensor.to(at::kDouble).contiguous();
    std::cout << fmt::format("  {}: {}\n", name, std::span(flat.data_ptr<double>(), flat.numel()));
  }
}

}  // namespace

int run_command(const RunArguments& arguments) {
  const auto scenarios = read_all(arguments.paths);
  if (!scenarios) return kBadUsage;
  std::vector<test::ScenarioResult> results;
  std::vector<std::string> failed;
  for (const test::Scenario& scenario : *scenarios) {
    test::ScenarioResult& result =
        results.emplace_back(test::run_scenario(scenario, {.seed = arguments.seed}));
    if (!result.passed()) failed.push_back(result.file);
    if (!arguments.weights) result.report.weights.clear();
    if (arguments.json) continue;
    std::cout << (result.passed() ? "PASS " : "FAIL ") << result;
    print_weights(result.report);
    std::cout << '\n' << std::flush;
  }
  if (arguments.json) {
    std::cout << test::to_json(results, arguments.weights);
  } else {
    for (const std::string& file : failed) std::cout << "failed: " << file << '\n';
    std::cout << fmt::format("{} passed, {} failed\n", results.size() - failed.size(),
                             failed.size());
  }
  return failed.empty() ? kAsExpected : kNotAsExpected;
}

int schema_command() {
  std::cout << test::scenario_json_schema();
  return kAsExpected;
}

}  // namespace lockstep::tools
