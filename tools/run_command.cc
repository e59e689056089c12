#include "lockstep/tools/run_command.h"

#include <iostream>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "lockstep/framework/host/file_system.h"
#include "lockstep/scenarios/pictures.h"
#include "lockstep/scenarios/scenario.h"
#include "lockstep/tools/local_launch.h"
#include "lockstep/tools/terminal.h"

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

void write_files(const RunArguments& arguments, const std::vector<test::ScenarioResult>& results) {
  for (const auto& [file, text] :
       {std::pair{std::filesystem::path(arguments.junit), &test::to_junit},
        {arguments.html, &test::to_html},
        {arguments.trace, &test::to_trace}}) {
    if (!file.empty()) write_output(file, text(results));
  }
}

}  // namespace

// In `run --html a.yaml b.yaml` the page's name has been forgotten.
void refuse_to_overwrite(const std::vector<std::string>& outputs,
                         const std::vector<std::string>& inputs) {
  for (const std::string& output : outputs) {
    const auto is_output = [&](const std::string& input) {
      std::error_code absent;
      return std::filesystem::equivalent(input, output, absent);
    };
    if (output.ends_with(".yaml") || output.ends_with(".yml") ||
        std::filesystem::path(output).filename() == "config.json" ||
        std::ranges::any_of(inputs, is_output)) {
      throw Error(fmt::format(
          "{} is a scenario's name. Give --html, --trace and --junit a file of their own to write.",
          output));
    }
  }
}

void write_output(const std::filesystem::path& file, const std::string& text) {
  DiskFileSystem disk;
  if (file.has_parent_path()) disk.create_directories(file.parent_path());
  disk.write(file, text);
}

int run_command(const RunArguments& arguments) {
  const test::RunMode mode =
      arguments.mode ? test::parse_mode(*arguments.mode) : test::default_mode();
  const auto scenarios = read_all(arguments.paths);
  if (!scenarios) return kBadUsage;
  std::vector<std::string> files;
  for (const test::Scenario& scenario : *scenarios) files.push_back(scenario.file);
  refuse_to_overwrite({arguments.html, arguments.trace, arguments.junit}, files);
  const bool timeline = !arguments.html.empty() || !arguments.trace.empty();
  std::vector<test::ScenarioResult> results;
  std::vector<std::string> failed;
  for (const test::Scenario& scenario : *scenarios) {
    test::ScenarioResult& result =
        results.emplace_back(test::run_scenario(scenario, {.mode = mode,
                                                           .seed = arguments.seed,
                                                           .timeline = timeline,
                                                           .weights = arguments.weights}));
    if (!result.passed()) failed.push_back(result.file);
    if (!arguments.weights) result.report.weights.clear();
    if (arguments.json) continue;
    std::cout << label(result.skipped    ? Verdict::kSkip
                       : result.passed() ? Verdict::kPass
                                         : Verdict::kFail)
              << result;
    print_weights(result.report);
    std::cout << '\n' << std::flush;
  }
  if (arguments.json) {
    std::cout << test::to_json(results, arguments.weights);
  } else {
    for (const std::string& file : failed) std::cout << "failed: " << file << '\n';
    const auto skipped =
        std::ranges::count_if(results, [](const auto& each) { return each.skipped.has_value(); });
    std::cout << fmt::format("{} passed, {} failed{}\n", results.size() - failed.size() - skipped,
                             failed.size(),
                             skipped > 0 ? fmt::format(", {} skipped", skipped) : "");
  }
  write_files(arguments, results);
  return failed.empty() ? kAsExpected : kNotAsExpected;
}

int launch_command(const std::string& file, const std::vector<std::string>& program) {
  const test::Launch launch = test::launch_of(test::read_scenario(file));
  return launch_locally(launch, program, std::cout) ? kAsExpected : kNotAsExpected;
}

int schema_command() {
  std::cout << test::scenario_json_schema();
  return kAsExpected;
}

}  // namespace lockstep::tools
