// Reads a batch script for Slurm, PBS or LSF, or the manifest of a PyTorchJob, TrainJob or JobSet,
// and works out what it would launch. Nothing in the file is ever run.
//
//   const JobFile job = read_job_file("train.sbatch");
//   job.cluster.nodes.size();     // 2
//   job.launch.processes.size();  // 8
#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "lockstep/framework/errors.h"
#include "lockstep/job_files/launch.h"

namespace lockstep::test {

inline constexpr int kMaxJobFileBytes = 1 << 20;

enum class JobKind { kSbatchScript, kPyTorchJob, kPbsScript, kLsfScript, kTrainJob, kJobSet };

enum class ProgramKind {
  kCompiled,  ///< Started by its path, and not a script.
  kPython,
  kOther,  ///< It may be a launcher in its turn.
};

struct JobFile {
  JobKind kind = JobKind::kSbatchScript;
  Cluster cluster;
  Launch launch;
  /// The command that was taken for the training, and the line that starts it.
  std::string program;
  int line = 0;
  /// What the program's arguments seem to ask for, through --devices, --gpus, --num-nodes and such.
  std::optional<std::string> devices;
  std::optional<int> num_nodes;
  /// Where each launcher option and variable of the program was last given: "--nodes" to 3, or
  /// "MASTER_ADDR" to 7.
  std::map<std::string, int> lines;

  ProgramKind program_kind = ProgramKind::kCompiled;
  std::vector<std::string> launchers;  ///< The outermost first, such as srun and torchrun.
  /// The innermost launcher starts each node's workers, and gives them their ranks.
  bool starts_workers = false;
  int tasks = 0;             ///< The tasks or pods that run the program, or its innermost launcher.
  int gpus_per_process = 0;  ///< What the first process sees.
  /// If not empty, `launch` is a guess. This says what is unknown, with file and line.
  std::string undecided;
  /// If not empty, a failure of `launch` would not be certain. This says why.
  std::string doubt;
};

struct JobFileOptions {
  /// Unset means a manifest if the name or the text looks like one, and otherwise a script.
  std::optional<JobKind> kind;
  /// Unset means the smallest cluster that fits the request.
  std::optional<Cluster> cluster;
  std::string sbatch_options;  ///< As on sbatch's command line, which overrules the script.
  int64_t job_id = 1000;
  bool constrain_devices = false;
  int restart_count = 0;
  /// What a node has. A job that asks for no GPUs is then given whole nodes.
  std::optional<int> gpus_per_node;
  /// Exported to the job. Each also stands in where the script works it out in a way that cannot be
  /// followed, and in a manifest for $NAME.
  Variables variables;
  std::vector<std::string> arguments;  ///< The script's own.
};

/// The job would be refused, or would never start. The warnings up to then often say why.
class JobFileError : public MisconfigurationError {
 public:
  JobFileError(const std::string& message, std::vector<Warning> warnings)
      : MisconfigurationError(message),
        warnings_(std::make_shared<std::vector<Warning>>(std::move(warnings))) {}
  const std::vector<Warning>& warnings() const { return *warnings_; }

 private:
  std::shared_ptr<const std::vector<Warning>> warnings_;  // So that copying cannot throw.
};

/// The job may well work, but its launch cannot be worked out. The message says what would help.
class UndecidedJobError : public JobFileError {
 public:
  using JobFileError::JobFileError;
};

/// Scripts and configuration files that it names are read too, if they lie in or below its folder.
/// Throws JobFileError, with file, line and fix, if the job would be refused or would never start,
/// and UndecidedJobError if that cannot be told. Throws IoError if the file cannot be read or is
/// above kMaxJobFileBytes.
JobFile read_job_file(const std::filesystem::path& path, const JobFileOptions& options = {});

/// As above, for a file's contents. It reads no other file.
JobFile parse_job_file(const std::string& text, const std::string& file_name,
                       const JobFileOptions& options = {});

}  // namespace lockstep::test
