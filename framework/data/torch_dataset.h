// Lets a DataLoader read a torch::data dataset.
//
//   DataLoader loader(from_torch(torch::data::datasets::MNIST(folder)), {.batch_size = 64});
#pragma once

#include <memory>
#include <utility>
#include <vector>

#include <torch/data/example.h>
#include <torch/data/transforms/stack.h>

#include "lockstep/framework/data/dataset.h"
#include "lockstep/framework/errors.h"

namespace lockstep {
namespace internal {

inline Batch to_batch(const torch::data::Example<>& stacked) {
  return {{"data", stacked.data}, {"target", stacked.target}};
}

inline Batch to_batch(const torch::data::TensorExample& stacked) {
  return {{"data", stacked.data}};
}

template <typename Example>
Batch to_batch(std::vector<Example> examples) {
  return to_batch(torch::data::transforms::Stack<Example>().apply_batch(std::move(examples)));
}

template <typename Source>
class TorchDataset final : public Dataset {
 public:
  explicit TorchDataset(Source source) : source_(std::move(source)) {
    if (!source_.size()) {
      throw MisconfigurationError("This torch::data dataset has no size. Make it a Stream.");
    }
  }

  int64_t size() const override { return static_cast<int64_t>(*source_.size()); }
  Batch get(std::span<const int64_t> indices) override {
    return to_batch(source_.get_batch(std::vector<size_t>(indices.begin(), indices.end())));
  }

 private:
  Source source_;
};

}  // namespace internal

/// Batches hold "data" and, if the examples have one, "target". The dataset may be mapped with
/// transforms, Stack among them.
template <typename Source>
std::shared_ptr<Dataset> from_torch(Source dataset) {
  return std::make_shared<internal::TorchDataset<Source>>(std::move(dataset));
}

}  // namespace lockstep
