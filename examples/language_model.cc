// Trains a small transformer to continue counting sequences, with ZeRO stage 3 on two processes.
//
//   tools/bazel run //examples:language_model

#include <iostream>

#include "lockstep/framework/lockstep.h"

namespace {

namespace nn = torch::nn;

constexpr int64_t kVocabulary = 16;
constexpr int64_t kLength = 8;
constexpr int64_t kWidth = 32;

struct Embed : nn::Module {
  torch::Tensor forward(const torch::Tensor& ids) { return tokens(ids) + positions; }

  nn::Embedding tokens = register_module("tokens", nn::Embedding(kVocabulary, kWidth));
  torch::Tensor positions = register_parameter("positions", torch::randn({kLength, kWidth}));
};

struct CausalBlock : nn::Module {
  torch::Tensor forward(const torch::Tensor& x) {
    const torch::Tensor mask = torch::full({kLength, kLength}, -INFINITY, x.options()).triu(1);
    return layer(x.transpose(0, 1), mask).transpose(0, 1);
  }

  nn::TransformerEncoderLayer layer = register_module(
      "layer", nn::TransformerEncoderLayer(
                   nn::TransformerEncoderLayerOptions(kWidth, 4).dim_feedforward(64).dropout(0)));
};

class LanguageModel : public lockstep::Module {
 public:
  torch::Tensor training_step(const lockstep::Batch& batch, int64_t /*index*/) override {
    torch::Tensor value = loss(batch);
    log("loss", value, {.prog_bar = true});
    return value;
  }
  void test_step(const lockstep::Batch& batch, int64_t /*index*/) override {
    log("test_loss", loss(batch));
  }
  lockstep::Optimizers configure_optimizers() override {
    return torch::optim::AdamW(parameters(), 0.005);
  }

 private:
  // The first token says nothing about the stride, so its prediction is left out.
  torch::Tensor loss(const lockstep::Batch& batch) {
    const torch::Tensor& text = batch["text"];
    const torch::Tensor scores = net_->forward(text.slice(1, 0, kLength));
    return torch::cross_entropy_loss(scores.slice(1, 1).flatten(0, 1), text.slice(1, 2).flatten());
  }

  // Stage 3 gathers one of these layers at a time.
  std::shared_ptr<lockstep::Sequential> net_ =
      register_module("net", std::make_shared<lockstep::Sequential>(
                                 std::make_shared<Embed>(), std::make_shared<CausalBlock>(),
                                 std::make_shared<CausalBlock>(), nn::Linear(kWidth, kVocabulary)));
};

// Each text counts from somewhere, in strides of 1 or 2.
lockstep::Batch texts(int64_t count) {
  const torch::Tensor start = torch::randint(kVocabulary, {count, 1}, torch::kLong);
  const torch::Tensor stride = torch::randint(1, 3, {count, 1}, torch::kLong);
  return {{"text", (start + stride * torch::arange(kLength + 1)) % kVocabulary}};
}

}  // namespace

int main() try {
  lockstep::seed_everything(0);
  LanguageModel model;
  lockstep::Trainer trainer({.devices = 2,
                             .strategy = lockstep::StrategyOptions{.name = "zero", .stage = 3},
                             .max_epochs = 3,
                             .gradient_clip_val = 1,
                             .logger = false,
                             .enable_checkpointing = false});
  trainer.fit(model, lockstep::DataLoader(texts(1536), {.batch_size = 16, .shuffle = true}));
  const double loss =
      trainer.test(model, lockstep::DataLoader(texts(101), {.batch_size = 25})).at("test_loss");
  if (trainer.is_global_zero()) std::cout << "Perplexity: " << std::exp(loss) << '\n';
  return loss < 0.4 ? 0 : 1;  // Without attention to earlier tokens it could not get below 0.69.
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
