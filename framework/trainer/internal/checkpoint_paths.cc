#include "lockstep/framework/trainer/internal/checkpoint_paths.h"

#include <set>

#include <fmt/format.h>

#include "lockstep/framework/callbacks/model_checkpoint.h"
#include "lockstep/framework/checkpoint/internal/folder.h"
#include "lockstep/framework/checkpoint/internal/together.h"
#include "lockstep/framework/errors.h"
#include "lockstep/framework/internal/text.h"
#include "lockstep/framework/trainer/internal/settings.h"

namespace lockstep::internal {
namespace {

using Path = std::filesystem::path;
using Relation = FitIdentity::Relation;

constexpr std::string_view kSnapshotPrefix = "hpc_ckpt_";
constexpr std::string_view kFitMarker = "-fit=";
constexpr std::string_view kVersionPrefix = "version_";
constexpr std::string_view kPathPurpose = "which checkpoint";

std::optional<int64_t> number_after(std::string_view marker, const Path& file) {
  const std::string stem = file.stem().string();
  const size_t at = stem.find(marker);
  if (at == std::string::npos) return std::nullopt;
  const std::string rest = stem.substr(at + marker.size());
  return parse_integer<int64_t>(split(rest, '-').front());
}

/// A checkpoint on disk. They are large, so a name that tells the step is believed, and the file is
/// read only if more is asked.
class SavedFile {
 public:
  explicit SavedFile(Path path) : path_(std::move(path)) {
    auto named = number_after(kSnapshotPrefix, path_);
    if (!named) named = number_after("-step=", path_);
    step_ = named ? *named : summary().step;
  }

  const Path& path() const { return path_; }
  int64_t step() const { return step_; }
  const FitIdentity& fit() { return summary().fit; }
  /// What its `fit` was given.
  const std::string& ckpt_path() { return summary().ckpt_path; }
  /// The logger's version_N in which its run kept checkpoints.
  std::optional<int64_t> version() { return summary().version; }

 private:
  struct Summary {
    int64_t step = -1;
    FitIdentity fit;
    std::string ckpt_path;
    std::optional<int64_t> version;
  };

  const Summary& summary() {
    if (summary_) return *summary_;
    const State file = open_saved(path_).contents;
    Summary& summary = summary_.emplace();
    if (!file.contains(kFormatKey) || !file.contains("loops")) return summary;
    const auto loops = file.get<State>("loops");
    summary = {file.get<int64_t>("global_step"), FitIdentity::saved_in(loops),
               loops.get<std::string>("ckpt_path")};
    const auto callbacks = file.get<State>("callbacks");
    for (const std::string& key : callbacks.keys()) {
      if (!key.starts_with("ModelCheckpoint{") || summary.version) continue;
      const Path folder = callbacks.get<State>(key).get<std::string>("dirpath");
      summary.version = number_after(kVersionPrefix, folder.parent_path());
    }
    return summary;
  }

  Path path_;
  int64_t step_ = -1;
  std::optional<Summary> summary_;
};

using Found = std::optional<SavedFile>;
using Filter = std::function<bool(SavedFile&)>;

bool any_file(SavedFile& /*file*/) { return true; }

/// Most steps first.
std::vector<SavedFile> saved_in(const Path& folder, std::string_view prefix) {
  std::vector<SavedFile> files;
  const std::vector<std::string> names = current_host().files().list(folder);
  for (std::string name : names) {
    if (name.ends_with(kPreviousSuffix)) {
      name.resize(name.size() - kPreviousSuffix.size());
      if (std::ranges::binary_search(names, name)) continue;
    }
    if (name.starts_with(prefix) && name.ends_with(".ckpt")) files.emplace_back(folder / name);
  }
  std::ranges::stable_sort(files, std::greater(), &SavedFile::step);
  return files;
}

/// Replaces `newest` if the folder has one with more steps that is `wanted`.
void look_in(const Path& folder, std::string_view prefix, const Filter& wanted, Found& newest) {
  for (SavedFile& file : saved_in(folder, prefix)) {
    if (file.step() > (newest ? newest->step() : -1) && wanted(file)) newest = file;
  }
}

void look_in_callbacks_folders(const Call& job, const Filter& wanted, Found& newest) {
  for (const auto& callback : callbacks_of_type<ModelCheckpoint>(job.options())) {
    look_in(callback->dirpath(), "", wanted, newest);
  }
}

/// Each run gets a new version_N, so a restarted job's checkpoints are in earlier ones. These are
/// their folders back to version `first`, the latest first. None if the job keeps them elsewhere.
std::vector<Path> default_folders(const Call& job, int64_t first) {
  const Path& log_dir = job.log_dir();
  const auto callbacks = callbacks_of_type<ModelCheckpoint>(job.options());
  if (!callbacks.empty() &&
      std::ranges::count(callbacks, log_dir / "checkpoints", &ModelCheckpoint::dirpath) == 0) {
    return {};
  }
  std::vector<Path> folders{log_dir / "checkpoints"};
  for (int64_t version = number_after(kVersionPrefix, log_dir).value_or(0); --version >= first;) {
    folders.push_back(log_dir.parent_path() / fmt::format("{}{}", kVersionPrefix, version) /
                      "checkpoints");
  }
  return folders;
}

Found newest_of_all(const Call& job, const Filter& wanted) {
  Found newest;
  for (const Path& folder : default_folders(job, 0)) {
    if (!newest) look_in(folder, "", wanted, newest);
  }
  look_in(job.options().default_root_dir, kSnapshotPrefix, wanted, newest);
  look_in_callbacks_folders(job, wanted, newest);
  return newest;
}

Relation relation_of(const Call& job, SavedFile& file) {
  return job.state().fit.identity.relation_to(file.fit());
}

Filter related_as(const Call& job, std::set<Relation> relations) {
  return [&job, relations = std::move(relations)](SavedFile& file) {
    return relations.contains(relation_of(job, file));
  };
}

/// The newest snapshot that this fit has saved, or else the newest that names no fit.
Found own_snapshot(const Call& job) {
  std::set<int64_t> fits_seen;
  std::map<Relation, SavedFile> newest;
  for (SavedFile& file : saved_in(job.options().default_root_dir, kSnapshotPrefix)) {
    const int64_t fit = number_after(kFitMarker, file.path()).value_or(0);
    if (fit != 0 && fit < job.state().fit.identity.number()) continue;
    if (fits_seen.insert(fit).second) newest.emplace(relation_of(job, file), file);
  }
  for (const Relation relation : {Relation::kMoved, Relation::kSame, Relation::kUnknown}) {
    if (newest.contains(relation)) return newest.at(relation);
  }
  return std::nullopt;
}

/// A requeued job runs with the same arguments, and must not go back to where it first began.
Found where_a_requeue_goes_on(Call& job, const Path& ckpt_path) {
  Found snapshot = own_snapshot(job);
  if (!snapshot || (!ckpt_path.empty() && snapshot->ckpt_path() != ckpt_path)) return std::nullopt;
  const Relation relation = relation_of(job, *snapshot);
  if (relation == Relation::kMoved) job.state().fit.identity = snapshot->fit();
  const bool left = relation == Relation::kUnknown;
  const bool used_up = left && !FitIdentity::may_take_left_snapshot(job.options().default_root_dir);

  // The run that resumed from the snapshot may have saved since, and then failed.
  const Filter descends = [&](SavedFile& file) {
    const Relation its = relation_of(job, file);
    return (its == Relation::kSame || its == Relation::kUnknown ||
            (left && its == Relation::kEarlier)) &&
           (ckpt_path.empty() || file.ckpt_path() == ckpt_path);
  };
  Found newest = snapshot;
  look_in_callbacks_folders(job, descends, newest);
  if (snapshot->version() && !used_up) {
    for (const Path& folder : default_folders(job, *snapshot->version())) {
      look_in(folder, "", descends, newest);
    }
  }
  if (used_up && newest->path() == snapshot->path()) return std::nullopt;
  if (ckpt_path.empty()) return newest->step() >= job.global_step() ? newest : std::nullopt;
  const bool overtaken = current_host().files().exists(ckpt_path) &&
                         SavedFile(ckpt_path).step() >= newest->step() &&
                         SavedFile(ckpt_path).step() > snapshot->step();
  return overtaken ? std::nullopt : newest;
}

Found last_to_resume(Call& job) {
  if (Found snapshot = own_snapshot(job);
      snapshot && relation_of(job, *snapshot) == Relation::kMoved) {
    job.state().fit.identity = snapshot->fit();
  }
  Found last =
      newest_of_all(job, related_as(job, {Relation::kSame, Relation::kMoved, Relation::kUnknown}));
  if (!last) {
    return newest_of_all(job, [&](SavedFile& file) {
      return !is_hpc_snapshot(file.path()) && relation_of(job, file) == Relation::kEarlier;
    });
  }
  if (relation_of(job, *last) == Relation::kMoved) job.state().fit.identity = last->fit();
  return last;
}

Path as_rank_zero_finds(const Call& job, const std::function<Path()>& find) {
  return from_rank_zero(job.communicator(), kPathPurpose, {}, [&] { return find().string(); });
}

bool is_hpc_keyword(const Path& ckpt_path) {
  return ckpt_path == "hpc" && !current_host().files().exists(ckpt_path);
}

}  // namespace

Path hpc_snapshot_path(const Call& job) {
  const int64_t fit = job.running() ? job.state().fit.identity.number() : 0;
  return job.options().default_root_dir /
         fmt::format("{}{}{}.ckpt", kSnapshotPrefix, job.global_step(),
                     fit > 0 ? fmt::format("{}{}", kFitMarker, fit) : "");
}

bool is_hpc_snapshot(const Path& path) {
  return path.filename().string().starts_with(kSnapshotPrefix);
}

Path checkpoint_to_resume(Call& job, const Path& ckpt_path) {
  if (ckpt_path == "best") return checkpoint_to_evaluate(job, ckpt_path);
  return as_rank_zero_finds(job, [&]() -> Path {
    Path given = is_hpc_keyword(ckpt_path) ? Path() : ckpt_path;
    if (given != "last" && job.options().fast_dev_run > 0) return given;
    const FitIdentity own = job.state().fit.identity;
    Found found = given == "last" ? last_to_resume(job) : where_a_requeue_goes_on(job, given);
    if (!found) return given == "last" ? Path() : given;
    const Relation relation = relation_of(job, *found);
    const bool unlike = relation == Relation::kSame && own.began_unlike(found->fit());
    if ((relation == Relation::kEarlier || unlike) && job.global_step() == 0) {
      current_host().warn(
          {"resumed_another_fit",
           fmt::format("This fit resumes from {}, which {}. If it is of another model, give its "
                       "Trainer a default_root_dir of its own.",
                       found->path().string(),
                       unlike ? "a fit with other initial weights saved"
                              : "an earlier fit of the program saved")});
    }
    return found->path();
  });
}

Path checkpoint_to_evaluate(Call& job, const Path& ckpt_path) {
  if (ckpt_path != "best" && ckpt_path != "last" && ckpt_path != "hpc") return ckpt_path;
  Path path = as_rank_zero_finds(job, [&] {
    if (ckpt_path == "best") {
      const auto callbacks = callbacks_of_type<ModelCheckpoint>(job.options());
      for (const auto& callback : callbacks) {
        if (callback->best_model_score()) return callback->best_model_path();
      }
      return callbacks.empty() ? Path() : callbacks.front()->best_model_path();
    }
    if (ckpt_path != "last" && !is_hpc_keyword(ckpt_path)) return ckpt_path;
    Found newest;
    if (ckpt_path == "last") {
      // After a fit in this Trainer, other fits' checkpoints may have more steps.
      if (job.global_step() > 0) newest = newest_of_all(job, related_as(job, {Relation::kSame}));
      if (!newest) newest = newest_of_all(job, any_file);
    } else {
      look_in(job.options().default_root_dir, kSnapshotPrefix, any_file, newest);
    }
    return newest ? newest->path() : Path();
  });
  if (path.empty()) {
    throw MisconfigurationError(fmt::format(
        "ckpt_path is \"{}\", but no {} has saved one. Give a path.", ckpt_path.string(),
        ckpt_path == "hpc" ? "pre-emption" : "ModelCheckpoint of this Trainer"));
  }
  return path;
}

}  // namespace lockstep::internal
