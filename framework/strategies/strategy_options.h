// Which strategy to use, and its settings.
//
//   .strategy = "ddp"
//   .strategy = StrategyOptions{.name = "ddp", .timeout = 30s, .find_unused_parameters = true}
#pragma once

#include <chrono>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace lockstep {

/// An option that the chosen strategy cannot honour is refused.
struct StrategyOptions {
  std::string name = "auto";

  /// "nccl" or "gloo". By default NCCL on GPUs and Gloo on the CPU.
  std::string backend;
  /// For meeting, and for each collective. By default 10 minutes for NCCL and 30 for Gloo.
  std::optional<std::chrono::milliseconds> timeout;
  /// Allows a backward pass that leaves some parameters without a gradient.
  bool find_unused_parameters = false;
  /// Ranks whose training data has run out keep stepping with the others, and contribute zeros.
  bool join_uneven_inputs = false;
  /// How many MiB of gradients are reduced at once.
  double bucket_cap_mb = 25;

  /// Of ZeRO: 1 shards optimizer state, 2 gradients too, and 3 parameters too. By default 2,
  /// and 3 under "mesh", where it says what `shard` divides.
  std::optional<int> stage;

  /// Of the pipeline: how many layers each stage gets. By default a stage per rank, evenly.
  std::vector<int64_t> balance;
  /// Of the pipeline: how many pieces each batch is cut into. By default 1.
  std::optional<int64_t> microbatches;

  // The sizes of "mesh", whose product is the number of devices. They are 1 by default, but `shard`
  // takes the ranks that are left. The data is divided among replicate x shard ranks.
  std::optional<int> replicate;
  std::optional<int> shard;
  std::optional<int> tensor;
  std::optional<int> pipeline;

  /// Whether each process gets the whole module when a call of the Trainer returns. By default it
  /// does, unless the module was built without storage.
  std::optional<bool> gather_at_end;
};

}  // namespace lockstep
