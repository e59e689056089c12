#include "lockstep/framework/data/data_loader.h"

#include <algorithm>

#include <fmt/format.h>

#include "lockstep/framework/data/internal/global_seed.h"
#include "lockstep/framework/data/seed.h"
#include "lockstep/framework/errors.h"

namespace lockstep {

std::optional<Batch> Batches::next() {
  if (done()) return std::nullopt;
  if (!dataset_) return std::exchange(ahead_, std::nullopt);
  begin_ = end_;
  end_ = std::min(begin_ + batch_size_, indices_.size());
  Batch batch = fetching_.valid() ? fetching_.get() : dataset_->get(last_indices());
  if (prefetch_ && !done()) {
    const auto next =
        std::span(indices_).subspan(end_, std::min(batch_size_, indices_.size() - end_));
    fetching_ = std::async(std::launch::async,
                           [dataset = dataset_, rows = std::vector(next.begin(), next.end())] {
                             return dataset->get(rows);
                           });
  }
  return batch;
}

bool Batches::done() {
  if (dataset_) return end_ == indices_.size();
  if (!ahead_ && source_) ahead_ = source_();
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
