// What a process tells the checks that compare ranks. Digests stand for tensors, so these are
// small.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace lockstep::test::internal {

/// What shows which other ranks hold a replica of one parameter.
struct ParameterFacts {
  std::string name;
  uint64_t shape = 0;
  uint64_t origin = 0;    ///< Those of one name, shape and origin are replicas.
  bool averaged = false;  ///< Its gradient went through a reduction.
  uint64_t gradient = 0;  ///< Of that gradient as the optimizer saw it, if it was watched.

  bool operator==(const ParameterFacts&) const = default;
};

/// What one rank holds.
struct ParameterLayout {
  enum class Source { kTrainer, kTold, kInferred, kUnmodified };
  Source source = Source::kTrainer;
  std::vector<ParameterFacts> parameters;
  int smallest_subgroup = 0;  ///< How many ranks that has, or 0 if the rank is in none.
  std::string place;          ///< Of the optimizer's step, where that is known.

  bool operator==(const ParameterLayout&) const = default;
};

/// The parameters after an optimizer step.
struct StepObservation {
  int64_t step = 0;
  int group = 0;  ///< Ranks with the same number are compared.
  int group_size = 1;
  std::optional<ParameterLayout> layout;  ///< Unset if it is as before.
  std::vector<uint64_t> parameters;
  std::vector<uint64_t> gradients;  ///< 0 where there is none.
  bool reduced = false;             ///< Whether any reduction has run since the step before.
  /// Of the generators from which the step drew. 0 if it drew nothing, or was not watched.
  uint64_t draws = 0;
};

/// The first NaN or infinity of its kind on a rank.
struct NonFiniteObservation {
  enum class Kind { kLoss, kGradient, kParameter };  ///< In the order in which one spreads.
  int64_t step = 0;
  Kind kind = Kind::kLoss;
  std::string name;  ///< Of the parameter.
};

/// One rank's pass over one loader.
struct PassObservation {
  bool training = true;
  int64_t epoch = 0;
  int shard = 0;
  int shards = 1;
  int64_t first_step = 0;
  std::optional<int64_t> dataset_size;  ///< Unset for a stream.
  bool shuffled = false;
  bool resumed = false;  ///< It began partway through the epoch.
  /// If it was meant to cover the dataset: how many samples all ranks together may leave out.
  std::optional<int64_t> may_drop;
  std::vector<int64_t> indices;
  uint64_t contents = 0;  ///< Of a stream's batches. 0 if there were none.
  /// Of the first pass of its kind: a digest of each sample, and of the dataset where that is
  /// known.
  std::vector<uint64_t> rows;
  std::optional<uint64_t> dataset;
};

struct Observation {
  std::optional<StepObservation> step;
  std::optional<NonFiniteObservation> non_finite;
  std::optional<PassObservation> pass;
};

}  // namespace lockstep::test::internal
