// Trains a small Llama to predict the next byte of English text, sharded over two processes, and
// shows its loss on text that it has not seen. By default the text is this project's manual.
//
//   tools/bazel run //examples:language_model -- [FILE...]

#include <iostream>

#include "lockstep/examples/llama.h"

namespace {

constexpr int64_t kLength = 64;
constexpr int64_t kSteps = 300;
constexpr int64_t kWarmUpSteps = 20;

class LanguageModel : public lockstep::Module {
 public:
  torch::Tensor training_step(const lockstep::Batch& batch, int64_t /*index*/) override {
    return loss_of(batch["text"]);
  }
  void validation_step(const lockstep::Batch& batch, int64_t /*index*/) override {
    log("held_out_loss", loss_of(batch["text"]), {.prog_bar = true});
  }
  lockstep::Optimizers configure_optimizers() override {
    const auto adam = llama::make_adamw(*this, 0.006);
    const auto cosine = std::make_shared<lockstep::CosineAnnealingLR>(
        adam, lockstep::CosineAnnealingLROptions{.t_max = kSteps - kWarmUpSteps});
    return {adam,
            std::make_shared<lockstep::WarmUp>(cosine, lockstep::WarmUpOptions{kWarmUpSteps}),
            {.interval = lockstep::Interval::kStep}};
  }

 private:
  torch::Tensor loss_of(const torch::Tensor& text) {
    return llama::causal_lm_loss(net_(text, torch::ones_like(text)), text);
  }

  llama::ForCausalLM net_ = register_module(
      "net", llama::ForCausalLM(llama::Config{
                 .vocab_size = 256, .hidden_size = 64, .intermediate_size = 192, .num_layers = 4}));
};

/// A row for each passage.
torch::Tensor read_passages(std::vector<std::filesystem::path> files) {
  if (files.empty()) files.assign(std::filesystem::directory_iterator("docs"), {});
  std::ranges::sort(files);
  std::string text;
  for (const auto& file : files) text += lockstep::DiskFileSystem().read(file);
  const int64_t passages = std::ssize(text) / kLength;
  if (passages < 100) throw std::runtime_error("The text needs at least 6,400 bytes.");
  return torch::from_blob(text.data(), {passages, kLength}, torch::kByte).to(torch::kLong);
}

}  // namespace

int main(int count, char** arguments) try {
  lockstep::seed_everything(0);
  const torch::Tensor passages = read_passages({arguments + 1, arguments + count});
  const int64_t held_out = passages.size(0) / 20;
  const lockstep::DataLoader training(lockstep::Batch{{"text", passages.slice(0, held_out)}},
                                      {.batch_size = 8, .shuffle = true});
  const lockstep::DataLoader validation(lockstep::Batch{{"text", passages.slice(0, 0, held_out)}},
                                        {.batch_size = 32});

  const auto model = lockstep::without_storage([] { return std::make_shared<LanguageModel>(); });
  lockstep::Trainer trainer({.devices = 2,
                             .strategy = "mesh",
                             .max_steps = kSteps,
                             .gradient_clip_val = 1,
                             .logger = false,
                             .enable_checkpointing = false});
  const double before = trainer.validate(*model, validation).at("held_out_loss");
  trainer.fit(*model, training, validation);
  const double after = trainer.validate(*model, validation).at("held_out_loss");
  if (trainer.is_global_zero()) std::cout << "Held-out loss: " << before << " -> " << after << '\n';
  return after < before ? 0 : 1;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
