// The data that a scenario's `data` section describes: batches of "inputs" and "targets".
#pragma once

#include <map>

#include "lockstep/framework/data/data_loader.h"
#include "lockstep/scenarios/internal/document.h"
#include "lockstep/scenarios/registry.h"

namespace lockstep::test::internal {

/// Inputs and targets together, of one split or of one batch of a stream.
inline constexpr int64_t kMaxDataValues = 100'000'000;

inline constexpr int64_t kIgnoredTarget = -100;

int64_t batch_size_of(const Document& document);

/// The tokens in a transformer's sample: `data.sequence`, or else as many as the given rows have.
int64_t sequence_of(const Document& document);

/// Throws ScenarioError if a split is ambiguous, too large, or does not fit the model.
void check_data(const Document& document, const DataShape& shape);

/// Made once for all ranks, which share its tensors.
class ScenarioData {
 public:
  ScenarioData(const Document& document, const DataShape& shape);

  /// `split` is "train", "val" or "test". The loader must not outlive this.
  std::optional<DataLoader> loader(const std::string& split, bool in_double) const;

 private:
  Batch generate(int64_t samples, uint64_t seed) const;
  Stream stream(const std::string& split, bool in_double) const;

  Json spec_;
  DataShape shape_;
  uint64_t seed_;
  at::Tensor teacher_;
  std::map<std::pair<std::string, bool>, Batch> tensors_;  ///< By split, and whether in double.
};

}  // namespace lockstep::test::internal
