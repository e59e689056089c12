// The lockstep command's arguments. What each subcommand does is in a file of its own.

#include <malloc.h>

#include <algorithm>
#include <cstdlib>
#include <filesystem>
#include <iostream>

#include <CLI/CLI.hpp>

#include "lockstep/framework/version.h"
#include "lockstep/tools/capture_command.h"
#include "lockstep/tools/check_command.h"
#include "lockstep/tools/estimate_command.h"
#include "lockstep/tools/explain_command.h"
#include "lockstep/tools/explore_command.h"
#include "lockstep/tools/run_command.h"
#include "lockstep/tools/simulate_command.h"
#include "lockstep/tools/terminal.h"
#include "lockstep/tools/weights_commands.h"

namespace lockstep::tools {
namespace {

int reporting_errors(const std::function<int()>& command) {
  try {
    return with_checked_output(command);
  } catch (const std::exception& error) {
    std::cerr << "lockstep: " << error.what() << '\n';
    return kBadUsage;
  }
}

int simulating(const std::function<int()>& command) {
  return interruptibly([&] { return reporting_errors(command); });
}

std::string examples() {
  std::error_code absent;
  const auto program = std::filesystem::read_symlink("/proc/self/exe", absent);
  std::filesystem::path library = program.parent_path().parent_path() / "share/lockstep/scenarios";
  if (!std::filesystem::is_directory(library, absent)) library = "scenarios/library";
  return "Examples:\n"
         "  lockstep simulate --gpus 8 -- torchrun --nproc-per-node 8 train.py\n"
         "  lockstep run " +
         library.string() +
         "\n"
         "  lockstep run hang.yaml --html hang.html\n"
         "  lockstep check train.sbatch --devices 4\n"
         "  lockstep estimate config.json --gpus 64 --gpu h100-sxm-80gb --search\n"
         "  lockstep explain dumps/\n"
         "  lockstep export last.ckpt tuned/ --dtype bfloat16\n"
         "  lockstep explore job.yaml --seeds 1000\n"
         "  lockstep launch job.yaml -- python train.py\n"
         "  srun lockstep capture > job.yaml\n\n"
         "The exit status is 0 if all was as expected, 1 if not, and 2 for bad usage or a bad "
         "file.";
}

void add_run(CLI::App& app, int& status) {
  const auto arguments = std::make_shared<RunArguments>();
  CLI::App* run = app.add_subcommand("run", "Run scenario files, or every scenario under a folder");
  run->add_option("PATH", arguments->paths, "Files and folders")->required();
  run->add_option("--seed", arguments->seed, "The simulator's seed, in place of each file's")
      ->check(CLI::NonNegativeNumber);
  run->add_option("--mode", arguments->mode, "sim (the default), process or gpu");
  run->add_flag("--json", arguments->json, "Print the report as JSON, and nothing else");
  run->add_flag("--weights", arguments->weights, "Report the final weights too");
  run->add_option("--html", arguments->html, "Write a page with each rank's collectives")
      ->type_name("FILE");
  run->add_option("--trace", arguments->trace, "Write a trace that Perfetto opens")
      ->type_name("FILE");
  run->add_option("--junit", arguments->junit, "Write JUnit XML, for CI")->type_name("FILE");
  run->callback(
      [arguments, &status] { status = simulating([&] { return run_command(*arguments); }); });
}

void add_explore(CLI::App& app, int& status) {
  const auto arguments = std::make_shared<ExploreArguments>();
  CLI::App* explore = app.add_subcommand(
      "explore", "Search schedules and faults, and shrink what fails to a new scenario");
  explore->add_option("FILE", arguments->file, "A scenario")->required();
  explore->add_option("--seeds", arguments->seeds, "How many to try")->capture_default_str();
  explore->add_option("--seed", arguments->first_seed, "The first of them")
      ->check(CLI::NonNegativeNumber);
  explore->add_option("--workers", arguments->workers, "Processes; by default one for each core");
  explore->add_option("--folder", arguments->folder,
                      "For the shrunk scenario; by default this one");
  explore->add_flag("--json", arguments->json, "Print the result as JSON, and nothing else");
  explore->callback(
      [arguments, &status] { status = simulating([&] { return explore_command(*arguments); }); });
}

void add_check(CLI::App& app, const std::vector<std::string>& script_arguments, int& status) {
  const auto arguments = std::make_shared<CheckArguments>();
  CLI::App* check =
      app.add_subcommand("check", "Simulate the launch of a batch script or a Kubernetes job");
  check->usage("lockstep check FILE [OPTIONS] [-- ARGUMENTS...]");
  check->footer(
      "The exit status is 0 if the job works, 1 if it is broken, and 3 if that cannot be told.");
  check->add_option("FILE", arguments->file, "The script or manifest, which is never run")
      ->required();
  check->add_option("--sbatch", arguments->sbatch, "The options that sbatch is given")
      ->type_name("OPTIONS");
  check->add_option("--gpus-per-node", arguments->gpus_per_node, "What a node of the cluster has")
      ->check(CLI::Range(1, 64));
  check->add_option("--set", arguments->variables, "A variable that the job gets from elsewhere")
      ->type_name("NAME=VALUE")
      ->allow_extra_args(false);
  check->add_flag("--spawns", arguments->spawns, "The program starts a worker for each GPU itself");
  check->add_option("--devices", arguments->devices, "The devices of the program's Trainer");
  check->add_option("--num-nodes", arguments->num_nodes, "The program's num_nodes")
      ->check(CLI::Range(1, 65536));
  check->add_flag("--json", arguments->json, "Print the report as JSON, and nothing else");
  check->callback([arguments, &script_arguments, &status] {
    arguments->arguments = script_arguments;
    status = simulating([&] { return check_command(*arguments, std::cout); });
  });
}

void add_estimate(CLI::App& app, int& status) {
  const auto arguments = std::make_shared<EstimateArguments>();
  CLI::App* estimate =
      app.add_subcommand("estimate", "Say whether a job fits its GPUs, and how fast it will go");
  estimate->footer(
      "The exit status is 0 if it fits, or a layout of the search does, and 1 if not.");
  estimate->add_option("FILE", arguments->file, "A scenario, or a Llama's config.json")->required();
  estimate->add_option("--gpus", arguments->gpus, "In all; 8 for a config.json")
      ->check(CLI::Range(1, 1 << 22));
  estimate->add_option("--gpus-per-node", arguments->gpus_per_node, "8 by default")
      ->check(CLI::Range(1, 64));
  estimate->add_option("--gpu", arguments->gpu, "Such as a100-sxm-80gb; h100-sxm-80gb by default");
  estimate->add_option("--network", arguments->network, "Of each node, such as 400Gb/s");
  estimate->add_option("--sequence", arguments->sequence, "In tokens; 4096 for a config.json");
  estimate->add_option("--batch-size", arguments->batch_size, "On each rank; 1 for a config.json");
  estimate->add_option("--recompute", arguments->recompute, "none, selective or full");
  estimate->add_flag("--fused", arguments->fused,
                     "Element-wise operators are fused, as if compiled");
  estimate->add_flag("--search", arguments->search, "List the fastest layouts that fit");
  estimate->add_flag("--in-full", arguments->in_full, "Run every rank and every microbatch");
  estimate->add_flag("--json", arguments->json, "Print it as JSON, and nothing else");
  estimate->add_option("--html", arguments->html, "Write a page that draws a step")
      ->type_name("FILE");
  estimate->add_option("--trace", arguments->trace, "Write a trace that Perfetto opens")
      ->type_name("FILE");
  estimate->callback([arguments, &status] {
    status = simulating([&] { return estimate_command(*arguments, std::cout); });
  });
}

void add_explain(CLI::App& app, int& status) {
  const auto arguments = std::make_shared<ExplainArguments>();
  CLI::App* explain =
      app.add_subcommand("explain", "Say why a real job hung, from its Flight Recorder dumps");
  explain->add_option("PATH", arguments->paths, "Dumps, and folders of them")->required();
  explain->add_flag("--json", arguments->json, "Print the report as JSON, and nothing else");
  explain->add_option("--html", arguments->html, "Write a page with each rank's last calls")
      ->type_name("FILE");
  explain->callback([arguments, &status] { status = explain_command(*arguments, std::cout); });
}

void add_export(CLI::App& app, int& status) {
  const auto arguments = std::make_shared<ExportArguments>();
  CLI::App* command = app.add_subcommand(
      "export", "Write a checkpoint's weights as safetensors, which Transformers loads");
  command->add_option("CHECKPOINT", arguments->checkpoint, "Or any other weights")->required();
  command->add_option("FOLDER", arguments->folder, "Or one file, if it ends in .safetensors")
      ->required();
  command
      ->add_option("--dtype", arguments->dtype, "Of floating-point tensors; by default their own")
      ->check(CLI::IsMember({"float64", "float32", "float16", "bfloat16"}));
  command->add_option("--prefix", arguments->prefix, "Take only names that begin so, and drop it");
  command->add_option("--config", arguments->config, "Copy this to FOLDER as config.json")
      ->type_name("FILE");
  command->add_option("--max-shard-size", arguments->max_shard_size, "Of each file")
      ->type_name("SIZE")
      ->capture_default_str();
  command->callback([arguments, &status] { status = export_command(*arguments, std::cout); });
}

void add_inspect(CLI::App& app, int& status) {
  const auto arguments = std::make_shared<InspectArguments>();
  CLI::App* inspect =
      app.add_subcommand("inspect", "Say what a checkpoint holds, and whether it is whole");
  inspect->add_option("PATH", arguments->path, "A checkpoint, or any other weights")->required();
  inspect->add_flag("--tensors", arguments->tensors, "List the weights");
  inspect->add_flag("--json", arguments->json, "Print it as JSON, and nothing else");
  inspect->callback([arguments, &status] { status = inspect_command(*arguments, std::cout); });
}

void add_launch(CLI::App& app, const std::vector<std::string>& program, int& status) {
  const auto file = std::make_shared<std::string>();
  CLI::App* launch = app.add_subcommand(
      "launch", "Start a program as real local processes, with a scenario's launcher variables");
  launch->usage("lockstep launch FILE -- PROGRAM...");
  launch->add_option("FILE", *file, "The scenario")->required();
  launch->callback([file, &program, &status] {
    if (program.empty()) throw CLI::RequiredError("A PROGRAM after --");
    status = launch_command(*file, program);
  });
}

void add_simulate(CLI::App& app, const std::vector<std::string>& command, int& status) {
  const auto arguments = std::make_shared<SimulateArguments>();
  CLI::App* simulate = app.add_subcommand("simulate", "Run an unmodified program on virtual GPUs");
  simulate->usage("lockstep simulate [FILE] [OPTIONS] -- COMMAND...");
  simulate->add_option("FILE", arguments->file,
                       "A scenario, for its cluster, launcher, events and expect");
  simulate->add_option("--nodes", arguments->nodes, "The command is started once on each")
      ->check(CLI::Range(1, 256));
  simulate->add_option("--gpus", arguments->gpus, "On each node; 1 without a FILE")
      ->check(CLI::Range(0, 64));
  simulate->add_option("--gpu-memory", arguments->gpu_memory, "Of each GPU; by default 80GiB")
      ->type_name("SIZE");
  simulate->add_option("--seed", arguments->seed, "For generators that the program does not seed")
      ->check(CLI::NonNegativeNumber);
  simulate->add_option("--report", arguments->report, "Write the report as JSON")
      ->type_name("FILE");
  simulate->add_option("--html", arguments->html, "Write a page with each rank's collectives")
      ->type_name("FILE");
  simulate->add_flag("--no-checks", arguments->no_checks,
                     "Do not look for races, or for replicas that diverge");
  simulate->add_flag(
      "--keep-going", arguments->keep_going,
      "For a test runner: raise a hang's verdict in its ranks, and exit as the command does");
  simulate->callback([arguments, &command, &status] {
    if (command.empty()) throw CLI::RequiredError("A COMMAND after --");
    arguments->command = command;
    keep_temporary_paths_short();
    status = simulating([&] { return simulate_command(*arguments); });
  });
}

// Takes the words after the `--` of `check`, `launch` or `simulate` off the end, since CLI11 would
// split a word like [a,b].
std::vector<std::string> take_program(int& count, char** arguments) {
  char** const end = arguments + count;
  char** const dashes = std::find(arguments, end, std::string_view("--"));
  if (dashes == end) return {};
  if (const std::string_view name = arguments[1];
      name != "check" && name != "launch" && name != "simulate")
    return {};
  count = static_cast<int>(dashes - arguments);
  return {dashes + 1, end};
}

void add_capture(CLI::App& app) {
  const auto options = std::make_shared<CaptureOptions>();
  CLI::App* capture = app.add_subcommand(
      "capture", "Under a launcher, print a scenario that reproduces the launch");
  capture->add_option("--devices", options->devices, "The program's devices");
  capture->add_option("--num-nodes", options->num_nodes, "The program's num_nodes")
      ->check(CLI::Range(1, 65536));
  capture->add_flag("--any-rank", options->any_rank, "Print it even if this is not rank 0");
  capture->callback([options] { capture_command(*options); });
}

int dispatch(int count, char** arguments) {
  CLI::App app("Runs distributed training jobs on a simulated cluster, and says what went wrong.",
               "lockstep");
  app.require_subcommand(1);
  app.set_version_flag("--version", "lockstep " + std::string(kVersion));
  app.get_formatter()->enable_footer_formatting(false);
  int status = kAsExpected;
  add_run(app, status);
  add_explore(app, status);
  const std::vector<std::string> program = take_program(count, arguments);
  add_check(app, program, status);
  add_estimate(app, status);
  add_explain(app, status);
  add_export(app, status);
  add_inspect(app, status);
  add_simulate(app, program, status);
  add_launch(app, program, status);
  add_capture(app);
  app.add_subcommand("schema", "Print the JSON Schema of scenario files, for editors")
      ->callback([&status] { status = schema_command(); });
  app.footer(examples);  // Last, or each subcommand would inherit it.
  try {
    // `bazel run` starts the program elsewhere, but paths are meant from where the user stands.
    if (const char* folder = std::getenv("BUILD_WORKING_DIRECTORY")) {
      std::filesystem::current_path(folder);
    }
    app.parse(count, arguments);
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? kAsExpected : kBadUsage;
  }
  return status;
}

}  // namespace
}  // namespace lockstep::tools

int main(int count, char** arguments) {
  using namespace lockstep::tools;
  // Ranks run one at a time, so one heap serves them all. Each further one grows a page at a time.
  ::mallopt(M_ARENA_MAX, 1);
  return reporting_errors([&] { return dispatch(count, arguments); });
}
