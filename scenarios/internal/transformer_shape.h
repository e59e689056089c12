// The sizes of a scenario's transformer, from its own keys or from a Hugging Face config.json.
#pragma once

#include <filesystem>
#include <optional>
#include <vector>

#include "lockstep/scenarios/internal/document.h"

namespace lockstep::test::internal {

struct TransformerShape {
  int64_t layers = 2;
  int64_t width = 32;
  int64_t heads = 4;
  int64_t kv_heads = 0;
  int64_t head_width = 0;
  int64_t ffn_width = 0;
  int64_t vocabulary = 64;
  bool gated = true;
  bool tied_embeddings = false;
  bool plain_attention = false;
  bool splits_tokens = false;  ///< Among the tensor ranks, outside attention and the feed-forward.
  bool attention_bias = false;
  bool ffn_bias = false;
  double attention_dropout = 0;
  double norm_eps = 1e-6;
  double initial_deviation = 0.02;
  std::optional<int64_t> padding_token;
  double rope_theta = 10000;
  Json rope_scaling;  ///< Null, or Hugging Face's settings for "linear" or "llama3".

  int64_t parameters() const;
};

/// Of `model.transformer`. Throws ScenarioError.
TransformerShape read_transformer(const Document& document);

/// In radians for each position, one for each pair of a head's features.
std::vector<double> rotary_frequencies(const TransformerShape& shape);

}  // namespace lockstep::test::internal
