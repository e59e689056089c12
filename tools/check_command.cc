#include "lockstep/tools/check_command.h"

#include <algorithm>

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <nlohmann/json.hpp>

#include "lockstep/framework/internal/text.h"
#include "lockstep/framework/lockstep.h"
#include "lockstep/job_files/job_file.h"
#include "lockstep/mocks/sim/simulation.h"
#include "lockstep/scenarios/scenario.h"
#include "lockstep/testing/internal/refused.h"
#include "lockstep/testing/scratch_folder.h"
#include "lockstep/tools/check_trial.h"
#include "lockstep/tools/run_command.h"
#include "lockstep/tools/terminal.h"

namespace lockstep::tools {
namespace {

using test::JobFile;
using test::Outcome;
using test::Report;

/// Stands in for the user's program. One step takes every rank through rendezvous and a reduction.
class Probe : public Module {
 public:
  at::Tensor training_step(const Batch& batch, int64_t /*index*/) override {
    return layer_(batch["x"]).square().mean();
  }
  Optimizers configure_optimizers() override { return torch::optim::SGD(parameters(), 0.1); }
  std::optional<DataLoader> train_dataloader() override {
    return DataLoader(Batch{{"x", torch::ones({job().world_size(), 1})}});
  }

 private:
  torch::nn::Linear layer_ = register_module("layer", torch::nn::Linear(1, 1));
};

/// The line of the first option or variable that `message` names, or else the program's.
int line_to_change(const JobFile& job, std::string message) {
  std::ranges::replace_if(message, [](char c) { return c == '=' || c == ',' || c == '.'; }, ' ');
  for (const auto word : internal::split(message, ' ')) {
    for (const auto name : {word, word == "--ntasks-per-node" ? "--ntasks" : word}) {
      if (const auto found = job.lines.find(std::string(name)); found != job.lines.end())
        return found->second;
    }
  }
  return job.line;
}

Report simulate_trial(const CheckArguments& arguments, const JobFile& job, const Trial& trial) {
  Devices devices;
  if (trial.devices) {
    const auto count = internal::parse_integer(*trial.devices);
    devices = count ? Devices(*count) : Devices(*trial.devices);
  }
  const auto program = [&] {
    Probe model;
    Trainer({.accelerator = trial.on_cpu ? "cpu" : "gpu",
             .devices = devices,
             .num_nodes = trial.num_nodes,
             .strategy = "ddp",
             .max_steps = 1,
             .logger = false,
             .enable_checkpointing = false,
             .enable_progress_bar = false,
             .enable_model_summary = false})
        .fit(model, FitOptions(), CallSite());
  };
  const test::ScratchFolder folder;
  Report report =
      test::simulate(job.cluster, trial.launch, program, {.working_directory = folder.path()});
  if (report.outcome != Outcome::kCompleted) {
    const std::string prefix = fmt::format("{}: ", to_string(report.outcome));
    report.message.insert(
        report.message.starts_with(prefix) ? prefix.size() : 0,
        fmt::format("{}:{}: ", arguments.file, line_to_change(job, report.message)));
    if (!arguments.devices && trial.doubt.empty() &&
        report.message.find("devices=") != std::string::npos) {
      report.message += "\nThe program is taken to want every GPU. If it does not, add --devices.";
    }
  }
  for (test::Finding& finding : report.findings) {
    // More processes would break a program that drives several GPUs from each.
    if (finding.code == "idle_gpus" && job.program_kind != test::ProgramKind::kCompiled) {
      finding.message = finding.message.substr(0, finding.message.find(". ")) +
                        ", unless a process drives several.";
    }
  }
  return report;
}

test::JobFileOptions options_of(const CheckArguments& arguments) {
  test::JobFileOptions options{.sbatch_options = arguments.sbatch,
                               .gpus_per_node = arguments.gpus_per_node,
                               .arguments = arguments.arguments};
  for (const std::string& variable : arguments.variables) {
    const size_t equals = variable.find('=');
    if (equals == 0 || equals == std::string::npos) {
      throw MisconfigurationError(fmt::format("--set needs NAME=VALUE, but got \"{}\".", variable));
    }
    options.variables[variable.substr(0, equals)] = variable.substr(equals + 1);
  }
  return options;
}

/// Such as "2 nodes, 2 tasks, 8 GPUs, 8 ranks, started by srun and torchrun".
std::string layout_of(const JobFile& job, const Report& report) {
  int64_t gpus = 0;
  for (const auto& of_node : job.launch.allocated_gpus) gpus += std::ssize(of_node);
  std::string launchers = fmt::format("{}", fmt::join(job.launchers, " and "));
  if (launchers.empty()) launchers = runs_in_pods(job) ? "Kubernetes" : "the script";
  return fmt::format("{}, {}, {}, {}, started by {}",
                     internal::counted(std::ssize(job.cluster.nodes), "node"),
                     internal::counted(job.tasks, "task"), internal::counted(gpus, "GPU"),
                     internal::counted(report.world_size, "rank"), launchers);
}

struct Answer {
  Verdict verdict = Verdict::kUnknown;
  Report report;
  std::string layout;  ///< Of a job that works.
};

Answer undecided(const std::string& message, const std::vector<Warning>& warnings) {
  Answer answer{.report = {.message = "cannot tell: " + message}};
  for (const auto& [code, text] : warnings) {
    if (text != message) answer.report.findings.push_back({.code = code, .message = text});
  }
  return answer;
}

Answer judge(const CheckArguments& arguments) {
  const test::JobFileOptions options = options_of(arguments);
  JobFile job;
  try {
    job = test::read_job_file(arguments.file, options);
  } catch (const test::UndecidedJobError& error) {
    return undecided(error.what(), error.warnings());
  } catch (const test::JobFileError& error) {
    return {Verdict::kFail, test::internal::refused(error)};
  }
  const Trial trial = plan_trial(arguments, job);
  if (!trial.undecided.empty()) return undecided(trial.undecided, job.launch.warnings);
  const Report report = simulate_trial(arguments, job, trial);
  if (report.outcome == Outcome::kCompleted)
    return {Verdict::kPass, report, layout_of(job, report)};
  if (trial.doubt.empty()) return {Verdict::kFail, report};
  return undecided(
      fmt::format("{}\n{}", report.message.substr(report.message.find(": ") + 2), trial.doubt),
      trial.launch.warnings);
}

void print_json(const CheckArguments& arguments, const Answer& answer, std::ostream& out) {
  const bool unknown = answer.verdict == Verdict::kUnknown;
  const std::string_view outcome = unknown ? "unknown" : to_string(answer.report.outcome);
  test::ScenarioResult result{.name = std::filesystem::path(arguments.file).filename(),
                              .file = arguments.file,
                              .report = answer.report};
  if (answer.verdict != Verdict::kPass)
    result.unmet = {fmt::format("outcome: expected completed, got {}", outcome)};
  auto reports = nlohmann::ordered_json::parse(test::to_json({result}));
  reports[0]["outcome"] = outcome;
  reports[0]["verdict"] = unknown ? "unknown" : result.passed() ? "works" : "broken";
  reports[0]["layout"] = answer.layout;
  out << reports.dump(2) << '\n';
}

}  // namespace

int check_command(const CheckArguments& arguments, std::ostream& out) {
  const Answer answer = judge(arguments);
  if (arguments.json) {
    print_json(arguments, answer, out);
  } else if (answer.verdict == Verdict::kUnknown) {
    out << label(answer.verdict) << arguments.file << '\n';
    for (const test::Finding& finding : answer.report.findings) out << finding << '\n';
    out << answer.report.message << '\n';
  } else {
    out << label(answer.verdict) << arguments.file << (answer.layout.empty() ? "" : ": ")
        << answer.layout << '\n'
        << answer.report;
  }
  if (answer.verdict == Verdict::kUnknown) return kCannotTell;
  return answer.verdict == Verdict::kPass ? kAsExpected : kNotAsExpected;
}

}  // namespace lockstep::tools
