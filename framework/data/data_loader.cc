#include "lockstep/framework/data/data_loader.h"

#include <algorithm>
#include <mutex>

#include <fmt/format.h>

#include "lockstep/framework/data/internal/global_seed.h"
#include "lockstep/framework/data/seed.h"
#include "lockstep/framework/errors.h"

namespace lockstep {
namespace {

/// Puts every read of a dataset after the prefetches that were started before it. Loaders may share
/// a dataset, and different datasets may share a file or a cache, so the process has one queue.
class ReadQueue {
 public:
  /// Before a read on the calling thread.
  void wait() {
    if (!prefetching_) wait_for(replace_last({}));
  }

  std::future<Batch> prefetch(std::shared_ptr<Dataset> dataset, std::vector<int64_t> rows) {
    if (prefetching_) return {};
    std::promise<void> turn;
    std::shared_future<void> before = replace_last(turn.get_future());
    return std::async(std::launch::async,
                      [dataset = std::move(dataset), rows = std::move(rows),
                       before = std::move(before), turn = std::move(turn)]() mutable {
                        const std::promise<void> ends_with_this_call = std::move(turn);
                        prefetching_ = true;
                        wait_for(before);
                        return dataset->get(rows);
                      });
  }

 private:
  static void wait_for(const std::shared_future<void>& turn) {
    if (turn.valid()) turn.wait();
  }

  /// Returns the last one, and keeps it unless `next` is valid.
  std::shared_future<void> replace_last(std::shared_future<void> next) {
    const std::scoped_lock lock(mutex_);
    return next.valid() ? std::exchange(last_, std::move(next)) : last_;
  }

  /// A dataset may read through a loader of its own, which must not wait for its caller.
  static inline thread_local bool prefetching_ = false;
  std::mutex mutex_;
  std::shared_future<void> last_;
};

ReadQueue& read_queue() {
  static auto* const queue = new ReadQueue;
  return *queue;
}

}  // namespace

std::optional<Batch> Batches::next() {
  if (done()) return std::nullopt;
  if (!dataset_) return std::exchange(ahead_, std::nullopt);
  begin_ = end_;
  end_ = std::min(begin_ + batch_size_, indices_.size());
  if (!fetching_.valid()) read_queue().wait();
  Batch batch = fetching_.valid() ? fetching_.get() : dataset_->get(last_indices());
  if (prefetch_ && !done()) {
    const auto next =
        std::span(indices_).subspan(end_, std::min(batch_size_, indices_.size() - end_));
    fetching_ = read_queue().prefetch(dataset_, {next.begin(), next.end()});
  }
  return batch;
}

bool Batches::done() {
  if (dataset_) return end_ == indices_.size();
  if (!ahead_ && source_) {
    read_queue().wait();
    ahead_ = source_();
  }
  if (!ahead_) source_ = nullptr;
  return !ahead_;
}

std::optional<int64_t> Batches::remaining() const {
  if (!dataset_) return std::nullopt;
  return (indices_.size() - end_ + batch_size_ - 1) / batch_size_;
}

std::span<const int64_t> Batches::last_indices() const {
  return std::span(indices_).subspan(begin_, end_ - begin_);
}

DataLoader::DataLoader(std::shared_ptr<Dataset> dataset, LoaderOptions options)
    : dataset_(std::move(dataset)), options_(options) {
  if (!dataset_) throw MisconfigurationError("A DataLoader needs a dataset, but got null.");
  if (options.batch_size < 1) {
    throw MisconfigurationError(
        fmt::format("batch_size is {}, but must be at least 1.", options.batch_size));
  }
  if (!options_.seed) options_.seed = internal::global_seed();
}

DataLoader::DataLoader(Batch tensors, LoaderOptions options)
    : DataLoader(std::make_shared<TensorDataset>(std::move(tensors)), options) {}

DataLoader::DataLoader(Stream stream) : stream_(std::move(stream)) {
  if (!stream_) throw MisconfigurationError("A DataLoader needs a stream, but got none.");
}

Batches DataLoader::open(const Shard& shard, Reading reading, const Position& from) const {
  read_queue().wait();
  Batches batches;
  const bool training = reading == Reading::kTraining;
  batches.pass_ = {.training = training,
                   .epoch = shard.epoch,
                   .shard = shard.rank,
                   .shards = shard.world_size,
                   .resumed = from.samples > 0};
  if (stream_) {
    batches.source_ = stream_(shard);
    for (int64_t skipped = 0; skipped < from.batches && batches.next(); ++skipped) {
    }
    return batches;
  }
  batches.pass_.dataset = dataset_.get();
  batches.pass_.dataset_size = dataset_->size();
  batches.pass_.shuffled = options_.shuffle;
  if (options_.drop_last) batches.pass_.may_drop = (options_.batch_size - 1) * shard.world_size;
  batches.dataset_ = dataset_;
  batches.batch_size_ = options_.batch_size;
  batches.prefetch_ = options_.prefetch;
  batches.indices_ = sample_indices(dataset_->size(), shard,
                                    {.shuffle = options_.shuffle,
                                     .seed = *options_.seed,
                                     .remainder = training ? Remainder::kPad : Remainder::kKeep,
                                     .skip = from.samples});
  if (training && options_.drop_last) {
    batches.indices_.resize(batches.indices_.size() / batches.batch_size_ * batches.batch_size_);
  }
  return batches;
}

std::optional<int64_t> DataLoader::batch_size() const {
  return dataset_ ? std::optional(options_.batch_size) : std::nullopt;
}

}  // namespace lockstep
