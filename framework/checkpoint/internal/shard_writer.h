// One rank's share in writing a sharded checkpoint. The ranks meet only in the file system, so any
// thread can do it: each leaves a receipt, and the last to finish writes the index and gives the
// folder its name.
#pragma once

#include "lockstep/framework/host/file_system.h"
#include "lockstep/framework/state/part.h"
#include "lockstep/framework/state/state.h"

namespace lockstep::internal {

class ShardWriter {
 public:
  /// Rank 0's `contents` are saved. `weights` lists all, also those of which the rank has nothing.
  ShardWriter(int rank, int world_size, const State& contents,
              const std::vector<HeldTensor>& weights);
  /// Each tensor of `state` has the elements of its parameter's part.
  void add_optimizer(const State& state, const std::vector<Part>& parts);

  /// From here on it has no tensor in common with the job.
  void copy_to_host();

  /// One rank calls it before any writes.
  static void prepare(FileSystem& files, const std::filesystem::path& path);
  /// Returns whether this rank was the last, and must now call complete().
  bool write(FileSystem& files, const std::filesystem::path& path) const;
  /// Throws IoError if a rank's receipt is not there.
  static void complete(FileSystem& files, const std::filesystem::path& path, int world_size);

 private:
  int rank_;
  int world_size_;
  State receipt_;
  std::vector<State> optimizers_;
  // Only those that this rank saves.
  std::vector<HeldTensor> weights_;
  std::vector<HeldTensor> moments_;
};

/// Gives `sink` the bytes of the tensor's elements in order, a few megabytes at a time.
void stream_bytes(const at::Tensor& tensor, const ByteSink& sink);

/// A contiguous tensor on the CPU that shares nothing with `tensor`.
at::Tensor host_copy(const at::Tensor& tensor);

}  // namespace lockstep::internal
