#include "lockstep/job_files/internal/batch_script.h"

#include <algorithm>

#include "lockstep/framework/internal/text.h"
#include "lockstep/job_files/internal/lsf.h"
#include "lockstep/job_files/internal/pbs.h"
#include "lockstep/job_files/internal/slurm_options.h"
#include "lockstep/job_files/internal/slurm_time.h"
#include "lockstep/job_files/internal/submissions.h"
#include "lockstep/job_files/internal/training.h"

namespace lockstep::test::launchers {
namespace {

/// Whether a line before the first command starts so.
bool has_directive(std::string_view text, std::string_view marker) {
  for (const std::string_view line : lockstep::internal::split(text, '\n')) {
    if (line.starts_with(marker)) return true;
    const std::string_view rest = lockstep::internal::trim(line);
    if (!rest.empty() && !rest.starts_with('#') && !rest.starts_with("\xEF\xBB\xBF")) break;
  }
  return false;
}

JobKind scheduler_of(const Submission& job) {
  const std::string& text = job.script.text;
  if (!job.scheduler.empty())
    return job.scheduler == "qsub" ? JobKind::kPbsScript : JobKind::kLsfScript;
  if (has_directive(text, "#SBATCH")) return JobKind::kSbatchScript;
  if (has_directive(text, "#PBS")) return JobKind::kPbsScript;
  if (has_directive(text, "#BSUB")) return JobKind::kLsfScript;
  for (const char* marker : {"#$ -", "#COBALT", "#PJM", "#OAR", "#FLUX", "#flux:", "#MSUB"}) {
    if (has_directive(text, marker))
      cannot_tell(0, "Of the schedulers, only Slurm, PBS and LSF are simulated.");
  }
  return JobKind::kSbatchScript;
}

/// A backslash before a blank escapes that blank, where it was meant to escape the line's end.
void warn_of_broken_continuations(const Files::File& script, Remarks& remarks) {
  const auto lines = lockstep::internal::split(script.text, '\n');
  for (int number = 1; number < std::ssize(lines); ++number) {
    const std::string_view line = lockstep::internal::trim(lines[number - 1]);
    const size_t backslashes = line.size() - (line.find_last_not_of('\\') + 1);
    if (backslashes % 2 == 0 || lines[number - 1].ends_with('\\') || line.starts_with('#') ||
        lockstep::internal::trim(lines[number]).empty()) {
      continue;
    }
    remarks.warn("broken_continuation", script.first_line - 1 + number,
                 "A blank follows the backslash, so the command ends here and the next line runs "
                 "as another. Remove the blank.");
  }
}

Options slurm_request(const Submission& job, const JobFileOptions& settings, Remarks& remarks) {
  Options options;
  options.add({"job-name", {std::string(base_name(job.arguments.front()))}});
  options.add(read_directives(job.script.text, job.script.first_line, remarks));
  options.add(job.sbatch);
  Variables env = job.env;
  if (settings.cluster) env.insert(settings.cluster->env.begin(), settings.cluster->env.end());
  options.add(submission_options(env, settings.sbatch_options));
  options.drop_doubtful({"time", "signal", "cpus-per-task", "cpus-per-gpu", "exclude", "array"});
  if (settings.gpus_per_node > 0 && !Resources(options).asks_for_gpus()) {
    options.add({"gres", {fmt::format("gpu:{}", *settings.gpus_per_node)}});
    if (options.find("oversubscribe") == nullptr) options.add({"exclusive"});
  }
  return options;
}

Allocation submit_to_slurm(const Options& options, const JobFileOptions& settings,
                           Remarks& remarks) {
  Allocation allocation{.cluster = settings.cluster ? *settings.cluster
                                                    : cluster_for(options, settings.gpus_per_node)};
  const SlurmJob& job = allocation.slurm.emplace(submit(
      options, allocation.cluster,
      {settings.job_id, settings.restart_count, settings.constrain_devices, !settings.cluster},
      remarks));
  allocation.launch.allocated_gpus = allocated_gpus(job, allocation.cluster);
  allocation.batch = job.batch;
  for (const auto& node : job.nodes) allocation.slots.push_back({node.node, node.tasks});

  const Resources r(options);
  if (settings.cluster) return allocation;
  Variables& env = allocation.batch.env;
  for (const char* name : {"SLURM_CLUSTER_NAME", "SLURM_JOB_PARTITION"})
    env[name] = held_by(unknown(fmt::format("${}", name)), name);
  if (const Option* partition = options.find("partition");
      partition != nullptr && partition->values.front().find(',') == std::string::npos) {
    env["SLURM_JOB_PARTITION"] = partition->values.front();
  }
  if (!r.min_nodes && r.hosts.empty() && !r.tasks_per_node &&
      (r.tasks > 1 || (r.gpus > 4 && !settings.gpus_per_node))) {
    allocation.doubt =
        "The request leaves the number of nodes to the site. Give it with --sbatch \"--nodes=N\".";
  }
  return allocation;
}

/// Under --exclusive a job has all of a node's GPUs, however few it asks for.
void note_whole_nodes(const Options& options, const JobFileOptions& settings, JobFile& job) {
  if (options.find("exclusive") == nullptr || settings.gpus_per_node || settings.cluster ||
      !job.doubt.empty())
    return;
  const int first = job.launch.processes.front().node;
  const auto here = std::ranges::count(job.launch.processes, first, &ProcessSpec::node);
  if (job.starts_workers && here > job.cluster.nodes[first].gpus &&
      job.cluster.nodes[first].gpus < 8) {
    job.doubt =
        "Under --exclusive the node may have more GPUs than were asked for. Give them with "
        "--gpus-per-node N.";
  }
}

JobFile trace(const Submission& submission, JobKind kind, Allocation& allocation,
              Surroundings& world) {
  if (const int gpus = std::ranges::max(allocation.cluster.nodes, {}, &Node::gpus).gpus;
      gpus > kMaxGpusPerNode) {
    cannot_tell(0, "A node is to have {} GPUs, above the limit of {}.", gpus, kMaxGpusPerNode);
  }
  if (submission.script.text.find("\r\n") != std::string::npos) {
    refuse(submission.script.first_line,
           "The shell fails on DOS line breaks (CRLF). Save the script with UNIX ones, or run "
           "dos2unix.");
  }
  if (!is_shell_script(submission.script.text)) {
    cannot_tell(submission.script.first_line, "Only scripts for bash, sh or zsh can be followed.");
  }
  allocation.batch.env.insert(submission.env.begin(), submission.env.end());
  for (const auto& [name, value] : world.given) allocation.batch.env[name] = value;
  for (const auto& [path, text] : allocation.launch.files)
    world.files.write(path, text, /*append=*/false, 0);
  JobFile job{.kind = kind,
              .cluster = allocation.cluster,
              .launch = allocation.launch,
              .doubt = allocation.doubt};
  if (allocation.slurm) note_lines(allocation.slurm->options, job);

  Tracer tracer(allocation, world);
  tracer.run_script(submission.script, submission.arguments);
  const Start& training = launch_training(tracer, /*restart_count=*/0, world, job);
  if (allocation.slurm) {
    if (!training.by_launcher()) warn_of_unreachable_signal(*allocation.slurm, world.remarks);
    job.launch.time_limit = read_time_limit(
        allocation.slurm->options, {training.by_launcher(), training.context.replaces_shell});
  }
  return job;
}

JobFile read_slurm_script(const Submission& submission, const JobFileOptions& settings,
                          Surroundings& world) {
  const Options options = slurm_request(submission, settings, world.remarks);
  const bool ignored =
      std::ranges::count(world.remarks.warnings(), "ignored_directive", &Warning::code) > 0;
  try {
    Allocation allocation = submit_to_slurm(options, settings, world.remarks);
    JobFile job = trace(submission, JobKind::kSbatchScript, allocation, world);
    note_whole_nodes(options, settings, job);
    // The one option is the job's name.
    if (options.all().size() == 1 && job.launchers == std::vector<std::string>{"srun"} &&
        job.tasks == 1) {
      world.remarks.leave_open(job.line,
                               "Nothing here says how large the job is. Give sbatch's options with "
                               "--sbatch \"OPTIONS\".");
    }
    return job;
  } catch (const Refusal& refusal) {
    const bool sized = ignored || options.find("nodes") || options.find("ntasks") ||
                       options.find("gpus") || options.find("nodelist");
    if (refusal.certainty() == Certainty::kUnlessMoreNodes && !sized) {
      world.at.doubt =
          "The script does not say how large the job is. If sbatch is told so, give that with "
          "--sbatch \"--nodes=N\".";
    }
    throw;
  }
}

}  // namespace

JobFile read_batch_script(const std::string& text, const std::string& file_name,
                          const JobFileOptions& settings, Surroundings& world) {
  Submission submission{.script = {text, 1},
                        .arguments = {std::string(base_name(file_name))},
                        .env = settings.variables};
  submission.arguments.insert(submission.arguments.end(), settings.arguments.begin(),
                              settings.arguments.end());
  JobKind kind = scheduler_of(submission);
  if (kind == JobKind::kSbatchScript && !has_directive(text, "#SBATCH") && is_shell_script(text) &&
      !text.starts_with("\xEF\xBB\xBF")) {
    if (auto inner = find_submission(submission, world)) {
      submission = std::move(*inner);
      kind = scheduler_of(submission);
    } else {
      world.files.forget_written();
    }
    world.at = {};
  }
  warn_of_broken_continuations(submission.script, world.remarks);
  if (kind == JobKind::kSbatchScript) return read_slurm_script(submission, settings, world);

  const bool pbs = kind == JobKind::kPbsScript;
  if (settings.cluster || !settings.sbatch_options.empty()) {
    cannot_tell(0,
                "This script is for {}, so it takes neither sbatch's options nor a Slurm cluster.",
                pbs ? "PBS" : "LSF");
  }
  Words words =
      directive_words(submission.script.text, pbs ? "#PBS" : "#BSUB", submission.script.first_line);
  words.insert(words.end(), submission.scheduler_options.begin(),
               submission.scheduler_options.end());
  Allocation allocation = (pbs ? submit_to_pbs : submit_to_lsf)(words, settings.gpus_per_node);
  return trace(submission, kind, allocation, world);
}

}  // namespace lockstep::test::launchers
