// A module's parameters and buffers by name, and moving them to and from files.
//
//   lockstep::load_weights(*model, "Llama-3.2-1B");  // A Hugging Face folder.
//   lockstep::save_weights(*model, "tuned", {.dtype = torch::kBFloat16});
#pragma once

#include <filesystem>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include <torch/nn/module.h>

#include "lockstep/framework/state/state.h"

namespace lockstep {

/// The tensors are the module's own, not copies.
State state_dict(const torch::nn::Module& module);

/// Copies values into the module's tensors, wherever those are. Throws CheckpointError before
/// anything is changed if a name is missing or extra, or a shape differs.
void load_state_dict(torch::nn::Module& module, const State& weights);

struct LoadOptions {
  /// If false, what fits is loaded and the rest is reported.
  bool strict = true;
  /// Takes only the file's tensors whose names begin with this, as in "model.", and drops it.
  std::string prefix;
  /// From the file's name, without the prefix, to the module's. An empty name skips the tensor.
  std::function<std::string(const std::string&)> rename;
  /// Names that the file or the module may lack, in which * stands for any text. The default is the
  /// rotary frequencies, which a model computes and Hugging Face does not save.
  std::vector<std::string> optional = {"*inv_freq"};
};

/// What was not loaded, under the module's names.
struct LoadReport {
  struct Mismatch {
    std::string name;
    std::string reason;  ///< "has shape [4, 8], but the module's has [2, 8]".
  };

  std::vector<std::string> missing;     ///< From the file.
  std::vector<std::string> unexpected;  ///< By the module.
  std::vector<Mismatch> mismatched;

  bool empty() const { return missing.empty() && unexpected.empty() && mismatched.empty(); }
  /// In one line, with the first few of each kind.
  std::string summary() const;
};

/// Loads a safetensors file, a Hugging Face folder, a file from Python's torch.save or LibTorch's
/// torch::save, a TorchScript file, or a checkpoint of Lightning or Lockstep. Values are converted
/// to the module's dtypes and devices. A tied tensor needs only one of its names.
///
/// Throws CheckpointError before anything is changed if the file is damaged, or if it is strict and
/// the report would not be empty. It starts no collective, and runs nothing that a file names.
LoadReport load_weights(torch::nn::Module& module, const std::filesystem::path& path,
                        const LoadOptions& options = {});

/// Like load_weights, but a lockstep::Module also gets its on_load_checkpoint hook.
void load_from_checkpoint(torch::nn::Module& module, const std::filesystem::path& path);

struct ExportOptions {
  std::optional<at::ScalarType> dtype;  ///< For floating-point tensors. By default their own.
  /// Takes only the tensors whose names begin with this, and drops it.
  std::string prefix;
  /// A folder with more gets several files and an index.
  int64_t max_shard_bytes = 5'000'000'000;
};

/// Writes one file if `path` ends in ".safetensors". Otherwise it writes the weights of a Hugging
/// Face folder, and leaves its other files, such as config.json. Call it on one rank.
void save_weights(const torch::nn::Module& module, const std::filesystem::path& path,
                  const ExportOptions& options = {});

/// The same for the weights in anything that load_weights reads. It holds a few megabytes at a
/// time.
void export_weights(const std::filesystem::path& checkpoint, const std::filesystem::path& path,
                    const ExportOptions& options = {});

}  // namespace lockstep
