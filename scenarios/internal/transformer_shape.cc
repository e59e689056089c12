#include "lockstep/scenarios/internal/transformer_shape.h"

#include <cmath>
#include <numbers>

#include <fmt/format.h>

#include "lockstep/scenarios/internal/fields.h"
#include "lockstep/scenarios/scenario_error.h"

namespace lockstep::test::internal {
namespace {

constexpr const char* kTransformerKey = "model.transformer";

std::string rope_type_of(const Json& scaling) {
  return scaling.value("rope_type", scaling.value("type", "default"));
}

/// Keys that it does not know are left alone, since they do not change what a Llama computes.
class LlamaConfig {
 public:
  explicit LlamaConfig(const std::filesystem::path& path) : file_(path.string()) {
    try {
      root_ = Json::parse(read_text(path), nullptr, true, /*ignore_comments=*/true);
    } catch (const Json::exception& error) {
      const std::string_view what = error.what();
      refuse(fmt::format("is not JSON in UTF-8:{:.200}", what.substr(what.find(']') + 1)));
    }
    if (!root_.is_object()) refuse("is not a JSON object.");
  }

  TransformerShape shape() const {
    for (const auto& [key, usual] : {std::pair("model_type", "llama"), {"hidden_act", "silu"}}) {
      if (!has(root_, key) || root_[key] == usual) continue;
      refuse(fmt::format("{} is {:.80}, but only \"{}\" is known. Give the sizes as keys of {}.",
                         key, root_[key].dump(), usual, kTransformerKey));
    }
    TransformerShape shape{.layers = count("num_hidden_layers", kMaxTransformerLayers),
                           .width = count("hidden_size"),
                           .heads = count("num_attention_heads"),
                           .ffn_width = count("intermediate_size"),
                           .vocabulary = count("vocab_size")};
    if (has(root_, "num_key_value_heads")) shape.kv_heads = count("num_key_value_heads");
    if (has(root_, "head_dim")) shape.head_width = count("head_dim", 1 << 12);
    flag("tie_word_embeddings", shape.tied_embeddings);
    flag("attention_bias", shape.attention_bias);
    flag("mlp_bias", shape.ffn_bias);
    number(root_, "attention_dropout", shape.attention_dropout);
    number(root_, "rms_norm_eps", shape.norm_eps);
    number(root_, "initializer_range", shape.initial_deviation);
    number(root_, "rope_theta", shape.rope_theta);
    const Json& padding = section(root_, "pad_token_id");
    if (padding.is_number_integer() && padding >= -shape.vocabulary && padding < shape.vocabulary)
      shape.padding_token = padding.get<int64_t>();
    for (const char* key : {"rope_scaling", "rope_parameters"}) {
      if (has(root_, key)) read_rope(key, shape);
    }
    return shape;
  }

 private:
  static bool has(const Json& object, const char* key) {
    return object.contains(key) && !object[key].is_null();
  }

  [[noreturn]] void refuse(const std::string& problem) const {
    throw ScenarioError(file_, 0, problem);
  }

  [[noreturn]] void refuse_value(const Json& object, const char* key,
                                 std::string_view wanted) const {
    refuse(fmt::format("{} is {:.80}, but must be {}.", key,
                       has(object, key) ? object[key].dump() : "missing", wanted));
  }

  int64_t count(const char* key, int64_t most = kMaxTransformerWidth) const {
    const Json& value = section(root_, key);
    if (value.is_number() && value >= 1 && value <= most && value == value.get<int64_t>())
      return value.get<int64_t>();
    refuse_value(root_, key, fmt::format("a whole number from 1 to {}", most));
  }

  void flag(const char* key, bool& field) const {
    if (!has(root_, key)) return;
    if (!root_[key].is_boolean()) refuse_value(root_, key, "true or false");
    field = root_[key].get<bool>();
  }

  void number(const Json& object, const char* key, double& field) const {
    if (!has(object, key)) return;
    if (!object[key].is_number() || object[key] < 0) refuse_value(object, key, "at least 0");
    field = object[key].get<double>();
  }

  void read_rope(const char* key, TransformerShape& shape) const {
    const Json& rope = root_[key];
    const auto is_text = [&](const char* name) {
      return !rope.contains(name) || rope[name].is_string();
    };
    if (!rope.is_object() || !is_text("rope_type") || !is_text("type"))
      refuse_value(root_, key, "an object with a rope_type");
    number(rope, "rope_theta", shape.rope_theta);
    const std::string type = rope_type_of(rope);
    if (type == "default") return;
    if (type != "linear" && type != "llama3") {
      refuse(fmt::format("rope_type is {:.80?}, but only default, linear and llama3 are known.",
                         type));
    }
    for (const char* name :
         {"factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"}) {
      if (!section(rope, name).is_number() || rope[name] <= 0) refuse_value(rope, name, "above 0");
      if (type == "linear") break;
    }
    shape.rope_scaling = rope;
  }

  std::string file_;
  Json root_;
};

TransformerShape shape_of_keys(const Json& keys) {
  TransformerShape shape;
  take(keys, "layers", shape.layers);
  take(keys, "width", shape.width);
  take(keys, "heads", shape.heads);
  take(keys, "kv_heads", shape.kv_heads);
  shape.ffn_width = keys.value("ffn_width", 4 * shape.width);
  take(keys, "vocabulary", shape.vocabulary);
  take(keys, "gated", shape.gated);
  take(keys, "tied_embeddings", shape.tied_embeddings);
  take(keys, "dropout", shape.attention_dropout);
  shape.plain_attention = keys.value("attention", "") == "plain";
  return shape;
}

}  // namespace

int64_t TransformerShape::parameters() const {
  const int64_t projected = (heads + 2 * kv_heads) * head_width;
  const int64_t wide_layers = gated ? 2 : 1;
  const int64_t block =
      width * (projected + heads * head_width + (wide_layers + 1) * ffn_width + 2) +
      (attention_bias ? projected + width : 0) + (ffn_bias ? wide_layers * ffn_width + width : 0);
  return layers * block + width + (tied_embeddings ? 1 : 2) * vocabulary * width;
}

TransformerShape read_transformer(const Document& document) {
  const Json& given = document.root["model"]["transformer"];
  TransformerShape shape;
  if (given.is_string()) {
    std::filesystem::path path = document.beside(given.get<std::string>());
    if (std::filesystem::is_directory(path)) path /= "config.json";
    shape = LlamaConfig(path).shape();
  } else {
    shape = shape_of_keys(given);
  }
  const auto require_multiple = [&](const char* name, int64_t value, const char* of,
                                    int64_t divisor) {
    if (value % divisor == 0) return;
    document.refuse(kTransformerKey,
                    fmt::format("the transformer's {} is {}, which is no multiple of "
                                "its {} {}.",
                                name, value, divisor, of));
  };
  if (shape.kv_heads == 0) shape.kv_heads = shape.heads;
  require_multiple("number of heads", shape.heads, "kv_heads", shape.kv_heads);
  if (shape.head_width == 0) {
    require_multiple("width", shape.width, "heads", shape.heads);
    shape.head_width = shape.width / shape.heads;
  }
  if (shape.head_width % 2 != 0 || shape.heads * shape.head_width > kMaxTransformerWidth) {
    document.refuse(
        kTransformerKey,
        fmt::format("each of the transformer's {} heads has {} features. Rotary positions "
                    "need an even number, and all heads may have {}.",
                    shape.heads, shape.head_width, kMaxTransformerWidth));
  }
  return shape;
}

std::vector<double> rotary_frequencies(const TransformerShape& shape) {
  std::vector<double> frequencies;
  const Json& scaling = shape.rope_scaling;
  for (int64_t i = 0; i < shape.head_width; i += 2) {
    const double plain =
        std::pow(shape.rope_theta, -static_cast<double>(i) / static_cast<double>(shape.head_width));
    double kept =
        scaling.is_null() ? 1 : 0;  // How much of the plain frequency, against the slowed.
    if (!scaling.is_null() && rope_type_of(scaling) == "llama3") {
      const double turns = scaling["original_max_position_embeddings"].get<double>() * plain /
                           (2 * std::numbers::pi);
      const auto low = scaling["low_freq_factor"].get<double>();
      const auto high = scaling["high_freq_factor"].get<double>();
      kept = turns >= high ? 1 : turns <= low ? 0 : (turns - low) / (high - low);
    }
    const double slowed = scaling.is_null() ? plain : plain / scaling["factor"].get<double>();
    frequencies.push_back(std::lerp(slowed, plain, kept));
  }
  return frequencies;
}

}  // namespace lockstep::test::internal
