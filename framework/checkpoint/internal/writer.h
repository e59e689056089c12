// Writes a job's checkpoints, one at a time, at once or in the background.
#pragma once

#include <functional>
#include <memory>

#include "lockstep/framework/checkpoint/checkpoint_options.h"
#include "lockstep/framework/checkpoint/internal/shard_writer.h"
#include "lockstep/framework/collectives/communicator.h"
#include "lockstep/framework/state/internal/deferred.h"

namespace lockstep::internal {

struct SaveRequest {
  std::filesystem::path path;
  /// In the background, a further path that gets the same, without another wait.
  std::filesystem::path copy;
  /// Checkpoints to remove once `path` is safely on disk.
  std::vector<std::filesystem::path> displaces;
  /// Called by finish() before it throws, if `path` was not written.
  std::function<void()> on_failure;
  /// False for a process that is rank 0 of a world of one, but not the job's.
  bool writes = true;
  CallSite site;
};

/// Every rank must make the same calls, except for abandon(). What fails on one rank throws on all.
class CheckpointWriter {
 public:
  CheckpointWriter();
  CheckpointWriter(const CheckpointWriter&) = delete;
  CheckpointWriter& operator=(const CheckpointWriter&) = delete;
  /// Waits as abandon() does.
  ~CheckpointWriter();

  // Each of these first finishes the one before.

  /// Rank 0's `contents` are written. All ranks have the same `deferred` tensors.
  void write_single(SaveRequest request, const State& contents, DeferredTensors& deferred,
                    const Communicator& ranks, bool background);
  void write_sharded(SaveRequest request, ShardWriter shards, const Communicator& ranks,
                     bool background);

  /// Waits until the last checkpoint is on disk, and throws the error of its writing, if any.
  void finish();
  /// For when other ranks may be gone: waits for this rank's own share, and warns if that failed.
  void abandon();

 private:
  struct Write;
  void start(std::shared_ptr<Write> write, std::function<void()> work, bool background);

  std::shared_ptr<Write> current_;
};

/// What a job offers ModelCheckpoint beyond Job::save_checkpoint.
class SavesCheckpoints {
 public:
  virtual void save(SaveRequest request) = 0;
  virtual void finish_saving() = 0;
  virtual bool saves_in_background() const = 0;

 protected:
  ~SavesCheckpoints() = default;
};

}  // namespace lockstep::internal
