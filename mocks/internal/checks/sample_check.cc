#include "lockstep/mocks/internal/checks/sample_check.h"

#include <algorithm>
#include <cmath>
#include <set>
#include <unordered_map>
#include <unordered_set>
#include <utility>

#include <fmt/format.h>

#include "lockstep/framework/internal/digest.h"
#include "lockstep/mocks/report/internal/text.h"

namespace lockstep::test::internal {
namespace {

std::vector<int> ranks_of(const auto& epoch) {
  std::vector<int> ranks;
  ranks.reserve(epoch.size());
  for (const auto& [shard, entry] : epoch) ranks.push_back(entry.first);
  return ranks;
}

/// In how many ways a shuffle of the dataset could have given the epoch its samples.
double possible_orders(const auto& epoch) {
  constexpr size_t kPlenty = 32;
  std::unordered_set<int64_t> samples;
  for (const auto& [shard, entry] : epoch) {
    for (const int64_t index : entry.second.indices) {
      if (samples.size() < kPlenty) samples.insert(index);
    }
  }
  const int64_t size =
      std::max(epoch.begin()->second.second.dataset_size.value_or(0), std::ssize(samples));
  double orders = 1;
  for (int64_t i = 0; i < std::ssize(samples); ++i) orders *= static_cast<double>(size - i);
  return orders;
}

}  // namespace

void SampleCheck::add(int rank, const PassObservation& pass, const ReplicaCheck& replicas) {
  if (!pass.training) return;
  Epoch& epoch = open_[pass.epoch];
  epoch[pass.shard] = {rank, pass};
  if (std::ssize(epoch) < pass.shards) return;
  fold_model_parallel_ranks(epoch, replicas);
  const auto same_size = [&](const auto& entry) {
    return entry.second.second.dataset_size == pass.dataset_size;
  };
  // Indices into datasets of different sizes have nothing to do with each other.
  if (std::ranges::all_of(epoch, same_size)) {
    if (pass.dataset_size) check_coverage(epoch);
    pass.contents != 0 ? check_stream(epoch) : check_order(epoch);
  }
  open_.erase(pass.epoch);
}

// Ranks that hold different parts of one model are meant to work on the same samples.
void SampleCheck::fold_model_parallel_ranks(Epoch& epoch, const ReplicaCheck& replicas) {
  std::map<uint64_t, int> first_readers;
  std::erase_if(epoch, [&](const auto& entry) {
    const auto& [rank, pass] = entry.second;
    if (!replicas.is_hand_written(rank)) return false;
    lockstep::internal::Digest samples;
    for (const int64_t index : pass.indices) samples.add(index);
    const int first = first_readers.emplace(samples.add(pass.contents).value(), rank).first->second;
    return replicas.part_of(first) != replicas.part_of(rank);
  });
}

void SampleCheck::check_stream(const Epoch& epoch) {
  std::map<uint64_t, std::vector<int>> by_contents;
  for (const auto& [shard, entry] : epoch)
    by_contents[entry.second.contents].push_back(entry.first);
  const PassObservation& pass = epoch.begin()->second.second;
  for (const auto& [contents, ranks] : by_contents) {
    if (contents == 0 || ranks.size() < 2) continue;
    report("duplicate_samples", ranks,
           fmt::format("In epoch {}, from step {}, {} trained on the very same batches. Make the "
                       "stream yield only its shard's part.",
                       pass.epoch, pass.first_step, format_ranks(ranks)));
  }
}

void SampleCheck::check_coverage(const Epoch& epoch) {
  const PassObservation& any = epoch.begin()->second.second;
  const int64_t size = *any.dataset_size;
  std::unordered_map<int64_t, int> first_reader;
  std::set<int> repeaters;
  int64_t repeats = 0;
  bool whole = !any.resumed;
  for (const auto& [shard, entry] : epoch) {
    const auto& [rank, pass] = entry;
    whole &= pass.may_drop.has_value();
    for (const int64_t index : pass.indices) {
      const auto [first, added] = first_reader.emplace(index, rank);
      if (added) continue;
      ++repeats;
      repeaters.insert({first->second, rank});
    }
  }
  // The sampler repeats a few, so that all ranks take equal steps.
  const int64_t shards = std::ssize(epoch);
  const int64_t padding = any.resumed ? shards - 1 : (shards - size % shards) % shards;
  const std::string when = fmt::format("In epoch {}, from step {},", any.epoch, any.first_step);
  constexpr const char* kAdvice = "Give every rank the same shuffling seed, and its own shard.";
  if (repeats > padding) {
    const std::vector<int> ranks(repeaters.begin(), repeaters.end());
    report("duplicate_samples", ranks,
           fmt::format("{} {} trained {} times on a sample that had been used already. {}", when,
                       format_ranks(ranks), repeats, kAdvice));
  }
  const int64_t unseen = size - std::ssize(first_reader);
  if (whole && unseen > *any.may_drop) {
    report(
        "dropped_samples", ranks_of(epoch),
        fmt::format("{} no rank trained on {} of the {} samples. {}", when, unseen, size, kAdvice));
  }
}

void SampleCheck::check_order(const Epoch& epoch) {
  const PassObservation& any = epoch.begin()->second.second;
  if (!any.shuffled) return;
  lockstep::internal::Digest order;
  for (const auto& [shard, entry] : epoch) {
    for (const int64_t index : entry.second.indices) order.add(index);
  }
  if (!order_ || order_->digest != order.value() || order_->last_epoch + 1 != any.epoch) {
    order_ = {order.value(), any.epoch, any.epoch};
    ++orders_seen_;
    return;
  }
  order_->last_epoch = any.epoch;

  // The most that fair shuffles may repeat themselves so by chance. A long run has many tries, so
  // each later one must be less likely.
  const double tolerated = 1e-5 / static_cast<double>(orders_seen_);
  const auto repeats = static_cast<double>(order_->last_epoch - order_->first_epoch);
  if (std::pow(possible_orders(epoch), -repeats) > tolerated) return;
  report("same_order", ranks_of(epoch),
         fmt::format("Epochs {} {} {}, from step {}, used the same order although shuffling is on. "
                     "Give the sampler each epoch's number. LibTorch's loader keeps a copy of its "
                     "sampler, which set_epoch on the original does not reach: make a new loader "
                     "for each epoch.",
                     order_->first_epoch, repeats > 1 ? "to" : "and", any.epoch, any.first_step));
}

void SampleCheck::report(const char* code, std::vector<int> ranks, std::string message) {
  findings_.try_emplace(code, Finding{code, std::move(ranks), std::move(message)});
}

std::vector<Finding> SampleCheck::findings() const {
  std::vector<Finding> all;
  all.reserve(findings_.size());
  for (const auto& [code, finding] : findings_) all.push_back(finding);
  return all;
}

}  // namespace lockstep::test::internal
