#include "lockstep/scenarios/internal/simulate.h"

#include <sstream>
#include <thread>

#include <fmt/format.h>

#include "lockstep/framework/errors.h"
#include "lockstep/framework/host/file_system.h"
#include "lockstep/mocks/guests/internal/run_command.h"
#include "lockstep/mocks/process/processes.h"
#include "lockstep/mocks/report/internal/summary.h"
#include "lockstep/scenarios/internal/events.h"
#include "lockstep/scenarios/internal/fields.h"
#include "lockstep/scenarios/internal/options.h"
#include "lockstep/scenarios/internal/report_json.h"
#include "lockstep/scenarios/internal/units.h"
#include "lockstep/testing/internal/refused.h"
#include "lockstep/testing/internal/restarts.h"
#include "lockstep/testing/scratch_folder.h"

namespace lockstep::test::internal {
namespace {

RunOptions cluster_and_launcher(const Document& document, const SimulateOptions& options,
                                bool restarted) {
  RunOptions run;
  apply_setup(setup_of(document, restarted), document, run);
  if (options.nodes) run.nodes = *options.nodes;
  if (options.gpus_per_node) run.gpus_per_node = *options.gpus_per_node;
  if (!options.gpu_memory) return run;
  const auto bytes = parse_bytes(*options.gpu_memory);
  if (!bytes)
    throw Error(fmt::format("--gpu-memory is \"{}\", but must be a size such as 80GiB.",
                            *options.gpu_memory));
  run.gpu_memory = *bytes;
  return run;
}

/// Gives the processes what real ones need: the launcher's files on a disk, and a share of the
/// cores.
void make_real(Launch& launch, const Cluster& cluster, const SimulateOptions& options,
               const std::filesystem::path& folder) {
  if (std::ssize(launch.processes) > kMaxRealProcesses) {
    throw Error(fmt::format("The launcher starts {} processes, but at most {} can be real ones.",
                            launch.processes.size(), kMaxRealProcesses));
  }
  std::map<std::string, std::string> moved;
  for (const auto& [path, text] : launch.files) {
    moved[path] = folder / fmt::format("launcher_{}", moved.size());
    DiskFileSystem().write(moved[path], text);
  }
  size_t ranks = 0;
  for (const Node& node : cluster.nodes) ranks += std::max(node.gpus, 1);
  for (ProcessSpec& process : launch.processes) {
    Variables& env = process.env;
    for (auto& [name, value] : env) {
      if (moved.contains(value)) value = moved[value];
    }
    env.insert(options.env.begin(), options.env.end());
    if (std::getenv("OMP_NUM_THREADS") == nullptr)
      env.emplace("OMP_NUM_THREADS",
                  std::to_string(std::max<size_t>(std::thread::hardware_concurrency() / ranks, 1)));
  }
}

ScenarioResult result_of(const Scenario& scenario, Report report) {
  if (report.outcome == Outcome::kCompleted && report.ranks.empty()) {
    report.message = report.attempts.back().message = "completed: the command ended normally";
    report.findings.push_back(
        {.code = "nothing_simulated",
         .message = "No process of the command used a virtual GPU or a process group. A Python "
                    "program needs the package lockstep in its own environment."});
  }
  ScenarioResult result{scenario.name, scenario.file, std::move(report)};
  result.mode = RunMode::kProcess;
  result.unmet = find_unmet(section(scenario.document->root, "expect"),
                            report_json(result, /*with_weights=*/false));
  return result;
}

}  // namespace

Simulated simulate_command(const Scenario& scenario, const SimulateOptions& options) {
  const Document& document = *scenario.document;
  const Json& expect = section(document.root, "expect");
  for (const char* key : {"weights", "resumes_exactly"}) {
    if (expect.contains(key))
      document.refuse(
          fmt::format("expect.{}", key),
          fmt::format("expect.{} needs the scenario's own model, so simulate cannot check it.",
                      key));
  }
  guests::Faults faults(read_faults(document));
  const ScratchFolder folder;
  const guests::CommandOptions settings{
      .command = options.command,
      .scratch = folder.path(),
      .faults = &faults,
      .seed = options.seed.value_or(document.root.value("seed", uint64_t{0})),
      .checks = options.checks,
      .timeline = options.timeline,
      .keep_going = options.keep_going,
      .describe = [&](const Report& report) {
        std::ostringstream text;
        text << report;
        return std::pair(to_json({result_of(scenario, report)}), text.str());
      }};

  Restarts restarts;
  guests::CommandResult whole;
  for (bool again = true; again;) {
    const bool is_first = restarts.count() == 0;
    const RunOptions run = cluster_and_launcher(document, options, !is_first);
    const Cluster cluster = make_cluster(run);
    guests::CommandResult next;
    try {
      Launch launch = restarts.launch(run.launcher, cluster);
      make_real(launch, cluster, options, folder.path());
      next = guests::run_command(cluster, launch, settings);
    } catch (const MisconfigurationError& error) {
      next = {refused(error), 1};
      next.report.attempts.push_back({next.report.outcome, next.report.message});
    }
    again = restarts.follow(next.report, run.restarts);
    if (!is_first) continue_from(std::move(whole.report), next.report);
    whole = std::move(next);
  }
  whole.report.trace_digest.clear();
  const std::vector<Finding> missed = faults.missed();
  std::ranges::copy(missed, std::back_inserter(whole.report.findings));
  Simulated simulated{result_of(scenario, std::move(whole.report)), whole.status};
  fail_for_missed(missed, expect, simulated.result);
  return simulated;
}

}  // namespace lockstep::test::internal
