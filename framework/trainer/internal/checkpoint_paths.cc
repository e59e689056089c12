#include "lockstep/framework/trainer/internal/checkpoint_paths.h"

#include <fmt/format.h>

#include "lockstep/framework/callbacks/model_checkpoint.h"
#include "lockstep/framework/checkpoint/internal/file.h"
#include "lockstep/framework/errors.h"
#include "lockstep/framework/internal/text.h"
#include "lockstep/framework/trainer/internal/settings.h"

namespace lockstep::internal {
namespace {

using Path = std::filesystem::path;

constexpr std::string_view kSnapshotPrefix = "hpc_ckpt_";
constexpr std::string_view kPathPurpose = "which checkpoint";

/// The checkpoint with the most steps among those that it has been shown.
struct Newest {
  Path path;
  int64_t step = -1;

  void look_in(const Path& folder, std::string_view prefix) {
    for (const std::string& name : current_host().files().list(folder)) {
      if (!name.starts_with(prefix) || !name.ends_with(".ckpt")) continue;
      if (const int64_t its = step_of(folder / name); its > step) *this = {folder / name, its};
    }
  }

  // Checkpoints are large, so a name that tells the step is believed.
  static int64_t step_of(const Path& file) {
    const std::string stem = file.stem().string();
    for (const std::string_view marker : {kSnapshotPrefix, std::string_view("-step=")}) {
      const size_t at = stem.find(marker);
      if (at == std::string::npos) continue;
      const std::string rest = stem.substr(at + marker.size());
      if (const auto number = parse_integer<int64_t>(split(rest, '-').front())) return *number;
    }
    const State contents = read_dictionary(file);
    return contents.contains(kFormatKey) ? contents.get<int64_t>("global_step") : -1;
  }
};

Newest newest_snapshot(const RunningJob& job) {
  Newest newest;
  newest.look_in(job.options.default_root_dir, kSnapshotPrefix);
  return newest;
}

void look_in_callbacks_folders(const RunningJob& job, Newest& newest) {
  for (const auto& callback : callbacks_of_type<ModelCheckpoint>(job.options)) {
    newest.look_in(callback->dirpath(), "");
  }
}

// Each run gets a new version_N, so a restarted job's checkpoints are in an earlier one.
Newest newest_in_versions(const Path& log_dir) {
  constexpr std::string_view kVersion = "version_";
  Newest newest;
  newest.look_in(log_dir / "checkpoints", "");
  const std::string name = log_dir.filename().string();
  int version =
      name.starts_with(kVersion) ? parse_integer(name.substr(kVersion.size())).value_or(0) : 0;
  while (newest.path.empty() && --version >= 0) {
    newest.look_in(log_dir.parent_path() / fmt::format("{}{}", kVersion, version) / "checkpoints",
                   "");
  }
  return newest;
}

Path newest_of_all(const RunningJob& job) {
  const auto callbacks = callbacks_of_type<ModelCheckpoint>(job.options);
  const bool in_log_dir =
      callbacks.empty() || std::ranges::any_of(callbacks, [&](const auto& each) {
        return each->dirpath() == job.log_dir() / "checkpoints";
      });
  Newest newest = in_log_dir ? newest_in_versions(job.log_dir()) : Newest();
  newest.look_in(job.options.default_root_dir, kSnapshotPrefix);
  look_in_callbacks_folders(job, newest);
  return newest.path;
}

Path as_rank_zero_finds(const RunningJob& job, const std::function<Path()>& find) {
  Path path;
  on_rank_zero(job.communicator(), kPathPurpose, {}, [&] { path = find(); });
  return job.communicator().broadcast_text(path.string(), 0, kPathPurpose);
}

}  // namespace

Path hpc_snapshot_path(const RunningJob& job) {
  return job.options.default_root_dir /
         fmt::format("{}{}.ckpt", kSnapshotPrefix, job.global_step());
}

Path checkpoint_to_resume(RunningJob& job, const Path& ckpt_path) {
  if (ckpt_path == "best") return checkpoint_to_evaluate(job, ckpt_path);
  return as_rank_zero_finds(job, [&]() -> Path {
    if (ckpt_path == "last") return newest_of_all(job);
    if (job.options.fast_dev_run > 0) return ckpt_path;
    Newest newest = newest_snapshot(job);
    if (newest.path.empty()) return ckpt_path;
    // The run that resumed from the snapshot may have saved since, and then failed.
    if (ckpt_path.empty()) {
      look_in_callbacks_folders(job, newest);
      return newest.step >= job.global_step() ? newest.path : Path();
    }
    // A requeued job runs with the same arguments, and must not go back to where it first began.
    const auto loops = read_dictionary(newest.path).get<State>("loops");
    const bool requeued = loops.get<std::string>("ckpt_path") == ckpt_path.string();
    const bool overtaken = requeued && current_host().files().exists(ckpt_path) &&
                           Newest::step_of(ckpt_path) > newest.step;
    return requeued && !overtaken ? newest.path : ckpt_path;
  });
}

Path checkpoint_to_evaluate(RunningJob& job, const Path& ckpt_path) {
  if (ckpt_path != "best" && ckpt_path != "last") return ckpt_path;
  Path path = as_rank_zero_finds(job, [&] {
    if (ckpt_path == "last") return newest_of_all(job);
    const auto callbacks = callbacks_of_type<ModelCheckpoint>(job.options);
    for (const auto& callback : callbacks) {
      if (callback->best_model_score()) return callback->best_model_path();
    }
    return callbacks.empty() ? Path() : callbacks.front()->best_model_path();
  });
  if (path.empty()) {
    throw MisconfigurationError(fmt::format(
        "ckpt_path is \"{}\", but no ModelCheckpoint of this Trainer has saved one. Give a path.",
        ckpt_path.string()));
  }
  return path;
}

}  // namespace lockstep::internal
