#include "lockstep/job_files/job_file.h"

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstring>
#include <fstream>

#include "lockstep/framework/internal/text.h"
#include "lockstep/job_files/internal/invisible.h"
#include "lockstep/job_files/internal/json_escapes.h"
#include "lockstep/job_files/internal/manifest.h"
#include "lockstep/job_files/internal/programs.h"
#include "lockstep/job_files/internal/slurm_options.h"
#include "lockstep/job_files/internal/slurm_time.h"
#include "lockstep/job_files/internal/tracer.h"

namespace lockstep::test {
namespace {

using namespace launchers;

JobKind guess_kind(const std::string& text, const std::string& file_name) {
  if (text.starts_with("#!")) return JobKind::kSbatchScript;
  const std::string name = lockstep::internal::lower_case(file_name);
  const bool manifest = name.ends_with(".yaml") || name.ends_with(".yml") ||
                        name.ends_with(".json") || text.find("apiVersion") != std::string::npos;
  return manifest ? JobKind::kPyTorchJob : JobKind::kSbatchScript;
}

/// Leaves the variables as the program would get them, and says where that took a guess.
void settle_variables(ProcessSpec& process, const std::string& first_host, const JobFile& job,
                      Remarks& remarks) {
  const auto line_of = [&](const std::string& name) {
    return job.lines.contains(name) ? job.lines.at(name) : job.line;
  };
  constexpr auto kDeciding =
      std::to_array<std::string_view>({"MASTER_ADDR", "MASTER_PORT", "RANK", "LOCAL_RANK",
                                       "NODE_RANK", "WORLD_SIZE", "CUDA_VISIBLE_DEVICES"});
  std::erase_if(process.env, [&](auto& entry) {
    const auto& [name, value] = entry;
    if (!has_unknown(value) || name == "MASTER_ADDR" || name == "MASTER_PORT") return false;
    if (std::ranges::count(kDeciding, name) > 0) {
      remarks.warn("unknown_value", line_of(name),
                   fmt::format("{} is left out of this check, because {}.", name, *doubt(value)));
    }
    return true;
  });
  for (auto& [name, value] : process.env) {
    const auto reason = doubt(value);
    if (!reason) continue;
    const bool guessed = has_unknown(value);
    value = !guessed ? with_unset_as_empty(value) : name == "MASTER_ADDR" ? first_host : "29500";
    if (std::ranges::count(kDeciding, name) == 0) continue;
    remarks.warn("unknown_value", line_of(name),
                 fmt::format("{} is taken to be \"{}\", because {}.{}", name, value, *reason,
                             guessed ? "" : " Check the spelling and letter case of that name."));
  }
}

/// Sites name a node's fast interface by a suffix, as in node0-ib or node0i.
void alias_main_address(JobFile& job) {
  const ProcessSpec& first = job.launch.processes.front();
  if (!first.env.contains("MASTER_ADDR")) return;
  const std::string& address = first.env.at("MASTER_ADDR");
  const std::string& host = job.cluster.nodes[first.node].name;
  if (address.starts_with(host) && address.find_first_of("0123456789", host.size()) > host.size()) {
    job.launch.host_aliases.emplace(address, first.node);
  }
}

void note_lines(const Options& options, JobFile& job) {
  for (const Option& option : options.all()) {
    if (option.line > 0) job.lines["--" + option.name] = option.line;
  }
}

void describe_program(const Start& start, Remarks& remarks, JobFile& job) {
  job.program = program_name(start.command);
  job.line = start.line;
  for (const auto& [name, line] : start.lines) job.lines[name] = line;
  note_lines(start.runs.front().options, job);
  for (const char* name : {"rdzv-endpoint", "master-addr", "master-port"}) {
    const Option* option = start.runs.front().options.find(name);
    if (option == nullptr || !has_unknown(option->values.front())) continue;
    remarks.warn("unknown_value", option->line,
                 fmt::format("--{} is taken to be right, because {}.", name,
                             *doubt(option->values.front())));
  }
  const auto devices =
      find_argument(start.command, {"devices", "gpus", "num_gpus", "num_devices", "gpus_per_node",
                                    "trainer.devices", "trainer.gpus"});
  if (devices && !devices->text.empty() && devices->text != "0" &&
      devices->text.find_first_not_of("0123456789, []") == std::string::npos) {
    job.devices = devices->text;
  }
  if (const auto nodes =
          find_argument(start.command, {"num_nodes", "nodes", "nnodes", "trainer.num_nodes"})) {
    job.num_nodes = lockstep::internal::parse_integer(nodes->text);
  }
  const std::string_view name = base_name(job.program);
  if (has_unknown(start.command.front().text) || name.ends_with(".sh") || name == "deepspeed" ||
      name == "ssh") {
    remarks.warn("unknown_value", start.line,
                 fmt::format("What {} starts cannot be known from this file. It is taken to be the "
                             "training program itself.",
                             job.program));
  }
}

void launch_training(const Tracer& tracer, int restart_count, Remarks& remarks, JobFile& job) {
  if (const int gpus = std::ranges::max(job.cluster.nodes, {}, &Node::gpus).gpus;
      gpus > kMaxGpusPerNode) {
    refuse(0, "A node is to have {} GPUs, above the limit of {}.", gpus, kMaxGpusPerNode);
  }
  const Start* start = tracer.training();
  if (start == nullptr) refuse(0, "The job starts no program that could be the training.");
  describe_program(*start, remarks, job);
  auto& processes = job.launch.processes;
  processes.clear();
  if (start->by_torchrun) {
    processes = start_workers(start->runs, job.cluster, job.launch, restart_count);
  } else {
    for (const Agent& run : start->runs) processes.push_back(run.process);
  }
  const std::string& first_host = job.cluster.nodes[processes.front().node].name;
  for (ProcessSpec& process : processes) settle_variables(process, first_host, job, remarks);
  alias_main_address(job);
}

void refuse_other_schedulers(const std::string& text) {
  if (text.find("\n#SBATCH") != std::string::npos) return;
  int number = 0;
  for (const std::string_view line : lockstep::internal::split(text, '\n')) {
    ++number;
    for (const auto& [directive, scheduler] :
         {std::pair{"#BSUB ", "LSF"}, {"#PBS ", "PBS"}, {"#$ -", "Grid Engine"}}) {
      if (!line.starts_with(directive)) continue;
      refuse(number, "This script is for {}. Only sbatch scripts and PyTorchJobs can be checked.",
             scheduler);
    }
  }
}

/// A backslash before a blank escapes that blank, where it was meant to escape the line's end.
void warn_of_broken_continuations(const std::string& text, Remarks& remarks) {
  const auto lines = lockstep::internal::split(text, '\n');
  for (int number = 1; number < std::ssize(lines); ++number) {
    const std::string_view line = lockstep::internal::trim(lines[number - 1]);
    const size_t backslashes = line.size() - (line.find_last_not_of('\\') + 1);
    if (backslashes % 2 == 0 || lines[number - 1].ends_with('\\') || line.starts_with('#') ||
        lockstep::internal::trim(lines[number]).empty()) {
      continue;
    }
    remarks.warn("broken_continuation", number,
                 "A blank follows the backslash, so the command ends here and the next line runs "
                 "as another. Remove the blank.");
  }
}

JobFile read_script(const std::string& text, const std::string& file_name,
                    const JobFileOptions& settings, Remarks& remarks) {
  refuse_other_schedulers(text);
  Options options;
  options.add({"job-name", {std::string(base_name(file_name))}});
  options.add(read_directives(text, remarks));
  warn_of_broken_continuations(text, remarks);
  options.add(submission_options(settings.cluster ? settings.cluster->env : Variables{},
                                 settings.sbatch_options));

  JobFile job{.kind = JobKind::kSbatchScript,
              .cluster = settings.cluster ? *settings.cluster : cluster_for(options)};
  const SlurmJob slurm =
      submit(options, job.cluster,
             {settings.job_id, settings.restart_count, settings.constrain_devices}, remarks);
  job.launch.allocated_gpus = allocated_gpus(slurm, job.cluster);
  note_lines(options, job);

  Tracer tracer(job.cluster, &slurm);
  tracer.run_script(text, slurm.batch);
  launch_training(tracer, /*restart_count=*/0, remarks, job);
  const Start& training = *tracer.training();
  if (!training.by_launcher) warn_of_unreachable_signal(slurm, remarks);
  job.launch.time_limit = read_time_limit(options, {training.by_launcher, training.replaces_shell});
  return job;
}

Cluster cluster_for(const PyTorchJob& manifest) {
  Cluster cluster;
  int64_t gpus = 0;
  for (const auto& [role, replicas] :
       {std::pair{"master", &manifest.master}, {"worker", &manifest.workers}}) {
    gpus += int64_t{replicas->count} * replicas->gpus.value_or(0);
    if (gpus > kMaxProcesses)
      refuse(replicas->line, "The job asks for more than {} GPUs.", kMaxProcesses);
    for (int i = 0; i < replicas->count; ++i) {
      cluster.nodes.push_back(
          {fmt::format("{}-{}-{}", manifest.name, role, i), replicas->gpus.value_or(0)});
    }
  }
  return cluster;
}

JobFile read_pytorch_job(const std::string& text, const JobFileOptions& settings,
                         Remarks& remarks) {
  const PyTorchJob manifest = read_manifest(join_surrogates(text));
  JobFile job{.kind = JobKind::kPyTorchJob,
              .cluster = settings.cluster ? *settings.cluster : cluster_for(manifest)};
  job.launch = create_pods(manifest, job.cluster);

  Tracer tracer(job.cluster, nullptr);
  for (const ProcessSpec& pod : job.launch.processes) {
    const Replicas& replicas =
        pod.node < manifest.master.count ? manifest.master : manifest.workers;
    Words command = replicas.command;
    for (Word& word : command) word.text = substitute(word.text, pod.env);
    if (command.empty()) command = {{"./entrypoint", replicas.line}};
    tracer.run_beside_others(command, pod);
  }
  const size_t pods = job.launch.processes.size();
  launch_training(tracer, settings.restart_count, remarks, job);
  if (manifest.master.count == 0 && pods > 1 && !tracer.training()->by_torchrun) {
    refuse(manifest.workers.line,
           "Without a Master the operator sets no RANK or WORLD_SIZE, so each of the {} Workers "
           "would train alone. Add a Master, or run torchrun under an elasticPolicy.",
           pods);
  }
  return job;
}

}  // namespace

JobFile parse_job_file(const std::string& text, const std::string& file_name,
                       const JobFileOptions& options) {
  Remarks remarks(file_name);
  const JobKind kind = options.kind.value_or(guess_kind(text, file_name));
  try {
    if (text.starts_with("\xFF\xFE") || text.starts_with("\xFE\xFF") ||
        text.find('\0') != std::string::npos) {
      refuse(0, "The file is UTF-16, or not text. Save it as UTF-8.");
    }
    if (text.find('\r') != std::string::npos && text.find('\n') == std::string::npos) {
      refuse(0, "The lines end in a bare carriage return. Save the file with UNIX line breaks.");
    }
    JobFile job = kind == JobKind::kSbatchScript ? read_script(text, file_name, options, remarks)
                                                 : read_pytorch_job(text, options, remarks);
    job.launch.warnings = remarks.warnings();
    return job;
  } catch (const MisconfigurationError& error) {
    const auto* refusal = dynamic_cast<const Refusal*>(&error);
    const int line = refusal != nullptr ? refusal->line() : 0;
    throw JobFileError(remarks.locate(line, error.what()) +
                           invisible_cause(text, line, kind == JobKind::kPyTorchJob),
                       remarks.warnings());
  }
}

JobFile read_job_file(const std::filesystem::path& path, const JobFileOptions& options) {
  std::ifstream file(path, std::ios::binary);
  std::string text(kMaxJobFileBytes + 1, '\0');
  file.read(text.data(), std::ssize(text));
  if (!file.is_open() || file.bad()) {
    throw IoError(fmt::format("Cannot read {}: {}.", path.string(), std::strerror(errno)));
  }
  if (file.gcount() > kMaxJobFileBytes) {
    throw IoError(fmt::format("{} is above the limit of 1 MiB for a job file.", path.string()));
  }
  text.resize(file.gcount());
  return parse_job_file(text, path.string(), options);
}

}  // namespace lockstep::test
