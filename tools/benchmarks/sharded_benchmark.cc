// A sharded step of a Llama with 20M parameters, on two real processes over Gloo.

#include <iostream>

#include "lockstep/examples/llama.h"
#include "lockstep/tools/benchmarks/jobs.h"

namespace {

constexpr int64_t kSteps = 10;
constexpr int64_t kVocabulary = 2048;

struct Language : lockstep::Module {
  torch::Tensor training_step(const lockstep::Batch& batch, int64_t /*index*/) override {
    const torch::Tensor& ids = batch["ids"];
    return llama::causal_lm_loss(net(ids, torch::ones_like(ids)), ids);
  }
  lockstep::Optimizers configure_optimizers() override { return torch::optim::AdamW(parameters()); }

  llama::ForCausalLM net =
      register_module("net", llama::ForCausalLM(llama::Config{.vocab_size = kVocabulary,
                                                              .hidden_size = 512,
                                                              .intermediate_size = 1280,
                                                              .num_layers = 6,
                                                              .num_heads = 8,
                                                              .num_kv_heads = 8,
                                                              .tie_word_embeddings = false}));
};

}  // namespace

int main() {
  using namespace lockstep::benchmarks;
  torch::set_num_threads(1);
  Language model;
  const lockstep::Batch texts{
      {"ids", torch::randint(kVocabulary, {4 * (kSteps + kWarmUpSteps), 64}, torch::kLong)}};
  const lockstep::DataLoader loader(texts, {.batch_size = 2});
  if (const auto seconds = timed_fit({.devices = 2, .strategy = "mesh"}, model, loader, kSteps)) {
    std::cout << R"({"us_per_step": )" << *seconds * 1e6 << "}\n";
  }
}
