// Layers whose weights the ranks of a mesh's `tensor` dimension divide. Anywhere else they are
// torch::nn's Linear and Embedding. They come in pairs, columns first:
//
//   lockstep::SplitLinear up(torch::nn::LinearOptions(512, 2048));
//   lockstep::SplitLinear down(2048, 512, lockstep::SplitOptions{.rows = true});
//   down(torch::relu(up(x)));   // Between the two, a rank has only its own features.
#pragma once

#include <torch/nn/modules/embedding.h>
#include <torch/nn/modules/linear.h>
#include <torch/nn/options/loss.h>

#include "lockstep/framework/layers/internal/split_layer.h"

namespace lockstep {

struct SplitOptions {
  /// By default a rank has some columns: it takes the whole input, and gives some of the output's
  /// features. With rows it takes such features, and all ranks get the whole output.
  bool rows = false;
  /// If the features belong to so many heads, each rank gets an equal number of whole ones.
  int64_t heads = 0;
  /// Sequence parallelism: where all ranks would have the whole, as the input of columns or the
  /// output of rows, each has only its `own_tokens`.
  bool tokens = false;
};

class SplitLinearImpl : public torch::nn::LinearImpl, public internal::SplitLayer {
 public:
  explicit SplitLinearImpl(const torch::nn::LinearOptions& given, SplitOptions split = {});
  SplitLinearImpl(int64_t in, int64_t out, SplitOptions split = {})
      : SplitLinearImpl(torch::nn::LinearOptions(in, out), split) {}

  // NOLINTNEXTLINE(bugprone-derived-method-shadowing-base-method): modules have no virtual one.
  at::Tensor forward(const at::Tensor& input);

  /// Uses another layer's weight in place of its own, as a head does an embedding's. The weight
  /// keeps its one name.
  void tie_to(const at::Tensor& other);

 private:
  std::vector<internal::Cut> cuts() const override;

  SplitOptions split_;
};
TORCH_MODULE(SplitLinear);

/// Each rank has some of the vocabulary, which need not divide evenly. All get the whole output.
class SplitEmbeddingImpl : public torch::nn::EmbeddingImpl, public internal::SplitLayer {
 public:
  using EmbeddingImpl::EmbeddingImpl;

  // NOLINTNEXTLINE(bugprone-derived-method-shadowing-base-method): modules have no virtual one.
  at::Tensor forward(const at::Tensor& indices);

 private:
  std::vector<internal::Cut> cuts() const override;
};
TORCH_MODULE(SplitEmbedding);

/// The mean cross entropy of `logits` that come from a SplitLinear's columns, without gathering
/// them. They have one more dimension than `targets`, at the end. If all targets are ignored it is
/// 0. It keeps nothing as large as the logits in float32, so it saves memory on one GPU too.
at::Tensor split_cross_entropy(const at::Tensor& logits, const at::Tensor& targets,
                               int64_t ignore_index = -100);

/// All features of the output of a SplitLinear's columns, on every rank.
at::Tensor join_columns(const at::Tensor& features);

/// This rank's equal share of the first dimension of a tensor that all have. Throws
/// MisconfigurationError if the ranks do not divide it.
at::Tensor own_tokens(const at::Tensor& whole);

/// For a whole tensor that is used on a rank's own features or tokens, such as the weight of a norm
/// on each head. It returns the same values, and adds up the ranks' gradients.
at::Tensor used_by_all_columns(const at::Tensor& whole);

}  // namespace lockstep
