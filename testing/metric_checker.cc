#include "lockstep/testing/metric_checker.h"

#include <algorithm>
#include <numeric>
#include <optional>
#include <random>

#include <ATen/ATen.h>
#include <fmt/format.h>
#include <fmt/ranges.h>

#include "lockstep/framework/internal/require.h"
#include "lockstep/testing/ranks.h"

namespace lockstep::test {
namespace {

using lockstep::internal::require;
using Samples = std::vector<int64_t>;

Samples samples_of(const Split& split) {
  Samples all;
  for (const auto& batches : split) {
    for (const Samples& batch : batches) all.insert(all.end(), batch.begin(), batch.end());
  }
  return all;
}

// Cuts at random places. Pieces may be empty.
std::vector<Samples> cut(const Samples& samples, size_t pieces, std::mt19937_64& random) {
  std::vector<size_t> ends{samples.size()};
  while (ends.size() < pieces) ends.push_back(random() % (samples.size() + 1));
  std::ranges::sort(ends);
  std::vector<Samples> result;
  result.reserve(pieces);
  size_t begin = 0;
  for (const size_t end : ends) {
    result.emplace_back(samples.begin() + std::exchange(begin, end), samples.begin() + end);
  }
  return result;
}

// The first two attempts leave the last rank idle and then the first. The others leave it to
// chance.
Split draw_split(const Samples& samples, int world_size, int attempt, std::mt19937_64& random) {
  constexpr size_t kMostBatches = 3;
  const bool one_idle = world_size > 1 && attempt < 2;
  Split split;
  for (const Samples& share : cut(samples, world_size - (one_idle ? 1 : 0), random)) {
    split.push_back(cut(share, 1 + random() % kMostBatches, random));
    std::erase(split.back(), Samples());
  }
  if (one_idle) split.emplace(attempt == 0 ? split.end() : split.begin());
  return split;
}

// Each is one step simpler than `split`, with the boldest steps first.
void for_each_simpler(const Split& split, const std::function<bool(const Split&)>& take) {
  for (size_t rank = 0; rank < split.size(); ++rank) {
    Split fewer = split;
    fewer.erase(fewer.begin() + rank);
    if (take(fewer)) return;
  }
  for (size_t rank = 0; rank < split.size(); ++rank) {
    for (size_t batch = 1; batch < split[rank].size(); ++batch) {
      Split joined = split;
      std::ranges::copy(split[rank][batch], std::back_inserter(joined[rank][batch - 1]));
      joined[rank].erase(joined[rank].begin() + batch);
      if (take(joined)) return;
    }
  }
  const Samples all = samples_of(split);
  for (size_t length = all.size() / 2; length > 0; length /= 2) {
    for (size_t first = 0; first < all.size(); first += length) {
      const int64_t last = all[std::min(first + length, all.size()) - 1];
      Split shorter = split;
      for (auto& batches : shorter) {
        for (Samples& batch : batches) {
          std::erase_if(batch, [&](int64_t each) { return each >= all[first] && each <= last; });
        }
        std::erase(batches, Samples());
      }
      if (take(shorter)) return;
    }
  }
}

std::string show(const at::Tensor& tensor) {
  constexpr int64_t kMostShown = 8;
  if (!tensor.defined()) return "an undefined tensor";
  const at::Tensor numbers = tensor.to(at::kDouble).flatten().slice(0, 0, kMostShown).contiguous();
  std::string text = fmt::format(
      "{:.9g}", fmt::join(std::span(numbers.data_ptr<double>(), numbers.numel()), ", "));
  if (tensor.dim() == 0) return text;
  return fmt::format("[{}{}] of shape {}", text, tensor.numel() > kMostShown ? ", ..." : "",
                     tensor.sizes().vec());
}

std::string show(const Split& split) {
  std::string text;
  for (size_t rank = 0; rank < split.size(); ++rank) {
    text += fmt::format("  rank {}  {}\n", rank,
                        split[rank].empty()
                            ? "no data"
                            : fmt::format("samples {}", fmt::join(split[rank], " then ")));
  }
  return text;
}

struct Trial {
  const Metric& metric;
  const std::vector<at::Tensor>& data;
  const ReferenceMetric& reference;
  const MetricCheckOptions& options;

  std::vector<at::Tensor> rows(const Samples& samples, at::Device device) const {
    std::vector<at::Tensor> columns;
    columns.reserve(data.size());
    for (const at::Tensor& column : data) {
      columns.push_back(column.index_select(0, at::tensor(samples, at::kLong)).to(device));
    }
    return columns;
  }

  /// What is wrong under this split, if anything.
  std::optional<std::string> disagreement(const Split& split) const {
    const at::Tensor expected = reference(rows(samples_of(split), at::kCPU));
    std::vector<at::Tensor> values(split.size());
    const Report report = run_ranks({.mode = RunMode::kSim,
                                     .world_size = static_cast<int>(split.size()),
                                     .backend = options.backend,
                                     .seed = options.seed},
                                    [&](const Communicator& ranks) {
                                      const std::shared_ptr<Metric> own = metric.clone();
                                      own->reset();
                                      own->to(ranks.device());
                                      own->set_communicator(ranks);
                                      for (const Samples& batch : split[ranks.rank()]) {
                                        own->update(MetricInputs(rows(batch, ranks.device())));
                                      }
                                      values[ranks.rank()] = own->compute().cpu();
                                    });
    if (report.outcome != Outcome::kCompleted) return report.message;
    for (size_t rank = 0; rank < values.size(); ++rank) {
      if (values[rank].sizes() != expected.sizes() ||
          !at::allclose(values[rank].to(at::kDouble), expected.to(at::kDouble), options.rtol,
                        options.atol, /*equal_nan=*/true)) {
        return fmt::format("Rank {} computes {}, but the reference gives {}.", rank,
                           show(values[rank]), show(expected));
      }
    }
    return std::nullopt;
  }

  MetricCheck shrink(Split split, std::string problem) const {
    const auto right_unsplit = [&](const Split& of) { return !disagreement({{samples_of(of)}}); };
    const bool split_is_the_cause = right_unsplit(split);
    // A fault of splitting must not shrink into another, such as a convention for a single sample.
    const auto problem_of = [&](const Split& simpler) -> std::optional<std::string> {
      try {
        if (samples_of(simpler).empty()) return std::nullopt;
        std::optional<std::string> found = disagreement(simpler);
        return found && right_unsplit(simpler) == split_is_the_cause ? found : std::nullopt;
      } catch (const std::exception&) {
        return std::nullopt;  // The reference has no value for so few samples.
      }
    };
    for (bool shrunk = true; std::exchange(shrunk, false);) {
      for_each_simpler(Split(split), [&](const Split& simpler) {
        if (const std::optional<std::string> found = problem_of(simpler)) {
          split = simpler;
          problem = *found;
          shrunk = true;
        }
        return shrunk;
      });
    }
    return {.passed = false,
            .message = fmt::format("The metric {} (seed {}):\n{}{}",
                                   split_is_the_cause ? "depends on how its data is split"
                                                      : "is wrong even for one batch on one rank",
                                   options.seed, show(split), problem),
            .smallest = split};
  }
};

}  // namespace

MetricCheck check_metric(const Metric& metric, const std::vector<at::Tensor>& data,
                         const ReferenceMetric& reference, const MetricCheckOptions& options) {
  require(options.max_world_size >= 1, "max_world_size", options.max_world_size, "at least 1");
  require(options.splits_per_world_size >= 1, "splits_per_world_size",
          options.splits_per_world_size, "at least 1");
  require(options.backend == "gloo" || options.backend == "nccl", "backend", options.backend,
          "gloo or nccl");
  std::vector<int64_t> lengths;
  lengths.reserve(data.size());
  for (const at::Tensor& column : data) {
    lengths.push_back(column.defined() && column.dim() > 0 ? column.size(0) : 0);
  }
  require(!data.empty() && lengths[0] > 0 &&
              std::ranges::count(lengths, lengths[0]) == std::ssize(data),
          "The number of rows in each column of the data", lengths, "one number above 0");

  Samples samples(lengths[0]);
  std::iota(samples.begin(), samples.end(), 0);
  const Trial trial{metric, data, reference, options};
  std::mt19937_64 random(options.seed);
  for (int world_size = 1; world_size <= options.max_world_size; ++world_size) {
    for (int attempt = 0; attempt < options.splits_per_world_size; ++attempt) {
      const Split split = draw_split(samples, world_size, attempt, random);
      if (const auto problem = trial.disagreement(split)) return trial.shrink(split, *problem);
    }
  }
  return {.message = fmt::format("The metric agrees with the reference on {} splits.",
                                 options.max_world_size * options.splits_per_world_size)};
}

}  // namespace lockstep::test
