// Data whose size is known, and whose samples can be fetched by index.
#pragma once

#include <cstdint>
#include <span>

#include "lockstep/framework/data/batch.h"

namespace lockstep {

class Dataset {
 public:
  virtual ~Dataset() = default;

  virtual int64_t size() const = 0;
  /// The samples at these indices, in this order, as one batch.
  virtual Batch get(std::span<const int64_t> indices) = 0;
};

/// The rows of tensors in memory.
class TensorDataset : public Dataset {
 public:
  /// Throws MisconfigurationError unless the tensors have the same length.
  explicit TensorDataset(Batch tensors);

  int64_t size() const override { return tensors_.size(); }
  Batch get(std::span<const int64_t> indices) override;

 private:
  Batch tensors_;
};

}  // namespace lockstep
