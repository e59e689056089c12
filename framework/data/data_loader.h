// Turns a dataset or a stream into batches. The Trainer shards it and sets its epoch.
//
//   DataLoader loader(Batch{{"x", x}, {"y", y}}, {.batch_size = 32, .shuffle = true});
//
// In a loop of your own:
//
//   Batches batches = loader.open({.rank = rank, .world_size = size, .epoch = epoch});
//   while (const std::optional<Batch> batch = batches.next()) { ... }
#pragma once

#include <cstdint>
#include <functional>
#include <future>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "lockstep/framework/data/dataset.h"
#include "lockstep/framework/data/sampler.h"
#include "lockstep/framework/host/observer.h"

namespace lockstep {

/// Returns the next batch, or nothing at the end.
using BatchSource = std::function<std::optional<Batch>()>;

/// Data of unknown length. It is opened once per epoch, and yields that shard's batches. Resuming
/// skips the batches already seen, so they should depend on the shard and on nothing else.
using Stream = std::function<BatchSource(const Shard&)>;

struct LoaderOptions {
  int64_t batch_size = 1;  ///< On each rank.
  bool shuffle = false;
  /// Leaves out a short last batch in training. Evaluation always sees every sample.
  bool drop_last = false;
  std::optional<uint64_t> seed;  ///< For shuffling. By default that of seed_everything, or 0.
  /// Fetches the next batch on another thread while this one is used. The dataset must then not
  /// draw from the default generator, or runs cannot be repeated, and must keep to the CPU. No
  /// loader reads any dataset while that thread does.
  bool prefetch = false;
};

enum class Reading { kTraining, kEvaluation };

/// How far into an epoch a run had got.
struct Position {
  int64_t batches = 0;  ///< On each rank. A stream resumes from this.
  int64_t samples = 0;  ///< On all ranks together. A dataset resumes from this.
};

/// One pass over one shard.
class Batches {
 public:
  std::optional<Batch> next();
  /// Whether next() would return nothing. On a stream it fetches that batch ahead of time.
  bool done();
  /// The batches that are left, unless this is a stream.
  std::optional<int64_t> remaining() const;
  /// The dataset's indices of the last batch returned. Empty for a stream.
  std::span<const int64_t> last_indices() const;
  /// What the host's observer is told of this pass.
  const DataPass& pass() const { return pass_; }

 private:
  friend class DataLoader;

  std::shared_ptr<Dataset> dataset_;
  std::vector<int64_t> indices_;
  size_t batch_size_ = 1;
  size_t begin_ = 0;
  size_t end_ = 0;
  bool prefetch_ = false;
  std::future<Batch> fetching_;
  BatchSource source_;
  std::optional<Batch> ahead_;
  DataPass pass_;
};

class DataLoader {
 public:
  explicit DataLoader(std::shared_ptr<Dataset> dataset, LoaderOptions options = {});
  /// Over a TensorDataset.
  explicit DataLoader(Batch tensors, LoaderOptions options = {});
  explicit DataLoader(Stream stream);

  Batches open(const Shard& shard, Reading reading = Reading::kTraining,
               const Position& from = {}) const;

  /// Unknown for a stream.
  std::optional<int64_t> batch_size() const;

 private:
  std::shared_ptr<Dataset> dataset_;
  LoaderOptions options_;
  Stream stream_;
};

/// None, one or several loaders.
struct DataLoaders : std::vector<DataLoader> {
  using std::vector<DataLoader>::vector;
  DataLoaders(DataLoader loader) { push_back(std::move(loader)); }
  DataLoaders(std::vector<DataLoader> loaders) : std::vector<DataLoader>(std::move(loaders)) {}
};

}  // namespace lockstep
