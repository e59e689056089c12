#include "lockstep/job_files/job_file.h"

#include <algorithm>

#include "lockstep/framework/internal/text.h"
#include "lockstep/job_files/internal/batch_script.h"
#include "lockstep/job_files/internal/invisible.h"
#include "lockstep/job_files/internal/placeholders.h"
#include "lockstep/job_files/internal/pod_job.h"
#include "lockstep/job_files/internal/process.h"

namespace lockstep::test {
namespace {

using namespace launchers;

static_assert(kMaxJobFileBytes == kMaxFileBytes);

bool is_manifest(const std::string& text, const std::string& file_name,
                 std::optional<JobKind> kind) {
  if (kind)
    return kind == JobKind::kPyTorchJob || kind == JobKind::kTrainJob || kind == JobKind::kJobSet;
  if (text.starts_with("#!")) return false;
  const std::string name = lockstep::internal::lower_case(file_name);
  return name.ends_with(".yaml") || name.ends_with(".yml") || name.ends_with(".json") ||
         text.find("apiVersion") != std::string::npos;
}

struct Failure {
  std::string message;
  Certainty certainty;
  std::vector<Warning> warnings;
};

bool same_launch(const JobFile& a, const JobFile& b) {
  const auto same_process = [&](const ProcessSpec& one, const ProcessSpec& other) {
    return one.node == other.node &&
           visible_gpus_of(one, a.cluster) == visible_gpus_of(other, b.cluster);
  };
  return a.starts_workers == b.starts_workers && a.program_kind == b.program_kind &&
         a.launchers.empty() == b.launchers.empty() &&
         std::ranges::equal(a.launch.processes, b.launch.processes, same_process);
}

/// Reads a job once, and again for each outcome of every condition that bears on its launch.
class Reader {
 public:
  Reader(const std::string& text, const std::string& file_name, const JobFileOptions& options)
      : text_(text),
        file_name_(file_name),
        options_(options),
        is_manifest_(is_manifest(text, file_name, options.kind)),
        world_{.remarks = Remarks(file_name), .given = options.variables} {}

  void read_beside(const std::filesystem::path& path) { world_.files.read_beside(path); }

  JobFile read() {
    explore({});
    // A path that gives up before any launch is one that handles an error.
    if (std::ranges::count(failures_, Certainty::kNoProgram, &Failure::certainty) <
        std::ssize(failures_) + std::ssize(jobs_)) {
      std::erase_if(failures_,
                    [](const Failure& each) { return each.certainty == Certainty::kNoProgram; });
    }
    if (jobs_.empty()) {
      const Failure& first = failures_.front();
      const bool agree =
          std::ranges::count(failures_, first.message, &Failure::message) == std::ssize(failures_);
      if (agree && first.certainty == Certainty::kCertain)
        throw JobFileError(first.message, first.warnings);
      throw UndecidedJobError(agree ? first.message : depending(first.message), first.warnings);
    }
    JobFile job = std::move(jobs_.front());
    for (size_t i = 1; i < jobs_.size() && job.undecided.empty(); ++i) {
      job.undecided =
          same_launch(job, jobs_[i])
              ? jobs_[i].undecided
              : depending(world_.remarks.locate(jobs_[i].line, "The branches launch differently."));
    }
    if (job.undecided.empty() && !failures_.empty())
      job.undecided = depending(failures_.front().message);
    if (job.doubt.empty() && jobs_.size() > 1) job.doubt = depending("");
    return job;
  }

 private:
  static constexpr int kMaxReadings = 31;

  std::string depending(const std::string& message) const {
    return fmt::format(
        "{}{}That depends on the condition on line {}, whose outcome cannot be known. Give the "
        "variables that it tests or sets with --set NAME=VALUE.",
        message, message.empty() ? "" : " ", world_.remarks.in_job_file(first_condition_));
  }

  void explore(std::map<int, bool> choices) {
    // Each further reading goes over the whole text again.
    if (++readings_ > 1) world_.budget.charge(20 * std::ssize(text_));
    world_.start_over();
    world_.choices = choices;
    std::optional<int> condition;
    try {
      jobs_.push_back(read_once());
      return;
    } catch (const Refusal& refusal) {
      condition = world_.at.condition ? world_.at.condition : refusal.condition();
      if (!condition || choices.contains(*condition) || readings_ >= kMaxReadings ||
          world_.budget.is_spent()) {
        return fail(refusal.line(), refusal.what(),
                    condition ? Certainty::kUnknown : refusal.certainty());
      }
    } catch (const MisconfigurationError& error) {
      return fail(0, error.what(), Certainty::kCertain);
    }
    if (choices.empty()) first_condition_ = *condition;
    for (const bool outcome : {false, true}) {
      choices[*condition] = outcome;
      explore(choices);
    }
  }

  JobFile read_once() {
    if (text_.starts_with("\xFF\xFE") || text_.starts_with("\xFE\xFF") ||
        text_.find('\0') != std::string::npos) {
      refuse(0, "The file is UTF-16, or not text. Save it as UTF-8.");
    }
    if (text_.find('\r') != std::string::npos && text_.find('\n') == std::string::npos) {
      refuse(0, "The lines end in a bare carriage return. Save the file with UNIX line breaks.");
    }
    JobFile job = is_manifest_ ? read_pod_job(text_, options_, world_)
                               : read_batch_script(text_, file_name_, options_, world_);
    const Remarks& remarks = world_.remarks;
    job.launch.warnings = remarks.warnings();
    job.undecided = remarks.undecided();
    job.line = remarks.in_job_file(job.line);
    for (auto& [name, line] : job.lines) line = remarks.in_job_file(line);
    return job;
  }

  void fail(int line, const std::string& cause, Certainty certainty) {
    std::string message =
        world_.remarks.locate(line, shown(cause)) + invisible_cause(text_, line, is_manifest_);
    if (certainty == Certainty::kUnlessMoreNodes) certainty = Certainty::kCertain;
    const bool certain = certainty == Certainty::kCertain;
    std::string doubt =
        certain || !is_manifest_ ? placeholder_doubt(text_, line, is_manifest_) : "";
    if (doubt.empty() && certain) doubt = world_.at.doubt;
    if (!doubt.empty()) message += " " + doubt;
    if (!doubt.empty() && certain) certainty = Certainty::kUnknown;
    failures_.push_back({std::move(message), certainty, world_.remarks.warnings()});
  }

  const std::string& text_;
  const std::string& file_name_;
  const JobFileOptions& options_;
  bool is_manifest_;
  Surroundings world_;
  std::vector<JobFile> jobs_;
  std::vector<Failure> failures_;
  int readings_ = 0;
  int first_condition_ = 0;
};

}  // namespace

JobFile parse_job_file(const std::string& text, const std::string& file_name,
                       const JobFileOptions& options) {
  return Reader(text, file_name, options).read();
}

JobFile read_job_file(const std::filesystem::path& path, const JobFileOptions& options) {
  const std::string text = read_text(path);
  const std::string name = path.string();
  Reader reader(text, name, options);
  reader.read_beside(path);
  return reader.read();
}

}  // namespace lockstep::test
