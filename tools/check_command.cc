#include "lockstep/tools/check_command.h"

#include <algorithm>
#include <set>

#include <fmt/format.h>

#include "lockstep/framework/internal/text.h"
#include "lockstep/framework/lockstep.h"
#include "lockstep/job_files/job_file.h"
#include "lockstep/mocks/sim/simulation.h"
#include "lockstep/scenarios/scenario.h"
#include "lockstep/testing/internal/refused.h"
#include "lockstep/testing/scratch_folder.h"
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

/// The GPUs of each of the job's nodes. Nothing if nodes differ, since `devices` is one number.
std::optional<int> gpus_per_node(const JobFile& job) {
  std::set<size_t> counts;
  for (const auto& gpus : job.launch.allocated_gpus) counts.insert(gpus.size());
  return counts.size() == 1 ? std::optional<int>(*counts.begin()) : std::nullopt;
}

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

/// Says where the check rests on something that the file does not settle.
void note_assumptions(const CheckArguments& arguments, const JobFile& job, Report& report) {
  const auto note = [&](const std::string& message) {
    report.findings.push_back(
        {.code = "unknown_value",
         .message = fmt::format("{}:{}: {}", arguments.file, job.line, message)});
  };
  const std::optional<int> gpus = gpus_per_node(job);
  if (gpus == 0) note("The job asks for no GPUs, so it is checked on the CPU.");
  if (!arguments.devices && job.devices && gpus > 0 && *job.devices != std::to_string(*gpus)) {
    note(fmt::format(
        "{0} seems to be told to use devices {1}, but is taken to want all {2} GPUs of a node. "
        "To check that, add --devices '{1}'.",
        job.program, *job.devices, *gpus));
  }
  if (!arguments.num_nodes && job.num_nodes && job.num_nodes != std::ssize(job.cluster.nodes)) {
    note(
        fmt::format("{0} seems to be told a node count of {1}, but the job's is {2}. To check "
                    "that, add --num-nodes {1}.",
                    job.program, *job.num_nodes, job.cluster.nodes.size()));
  }
}

Report simulate_job(const CheckArguments& arguments, const JobFile& job) {
  const std::optional<int> gpus = gpus_per_node(job);
  Devices devices;
  if (arguments.devices) {
    const auto count = internal::parse_integer(*arguments.devices);
    devices = count ? Devices(*count) : Devices(*arguments.devices);
  } else if (gpus > 0) {
    devices = *gpus;
  }
  const auto program = [&] {
    Probe model;
    Trainer({.accelerator = gpus == 0 ? "cpu" : "gpu",
             .devices = devices,
             .num_nodes = arguments.num_nodes,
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
      test::simulate(job.cluster, job.launch, program, {.working_directory = folder.path()});
  if (report.outcome != Outcome::kCompleted) {
    const std::string prefix = fmt::format("{}: ", to_string(report.outcome));
    report.message.insert(
        report.message.starts_with(prefix) ? prefix.size() : 0,
        fmt::format("{}:{}: ", arguments.file, line_to_change(job, report.message)));
    if (!arguments.devices && report.message.find("devices=") != std::string::npos) {
      report.message += "\nThe program is taken to want every GPU. If it does not, add --devices.";
    }
  }
  note_assumptions(arguments, job, report);
  return report;
}

}  // namespace

int check_command(const CheckArguments& arguments, std::ostream& out) {
  test::ScenarioResult result{.name = std::filesystem::path(arguments.file).filename(),
                              .file = arguments.file};
  try {
    const JobFile job = test::read_job_file(arguments.file);
    result.report = simulate_job(arguments, job);
  } catch (const test::JobFileError& error) {
    result.report = test::internal::refused(error);
  }
  if (result.report.outcome != Outcome::kCompleted) {
    result.unmet = {
        fmt::format("outcome: expected completed, got {}", to_string(result.report.outcome))};
  }
  if (arguments.json) {
    out << test::to_json({result});
  } else {
    out << label(result.passed() ? Verdict::kPass : Verdict::kFail) << arguments.file << '\n'
        << result.report;
  }
  return result.passed() ? kAsExpected : kNotAsExpected;
}

}  // namespace lockstep::tools
