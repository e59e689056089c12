// What every data-parallel strategy does to keep its copies of a module alike.
#pragma once

#include <string>
#include <vector>

#include <torch/nn/module.h>

#include "lockstep/framework/collectives/communicator.h"

namespace lockstep::internal {

/// Throws MisconfigurationError on every rank, naming the first tensor that differs, unless all
/// have the same names, shapes and dtypes, and train the same parameters.
void check_same_model(const torch::nn::Module& module, const Communicator& ranks, CallSite site);

/// Gives every rank the values of rank 0.
void copy_from_rank_zero(const std::vector<at::Tensor>& tensors, const Communicator& ranks,
                         int64_t bucket_bytes, std::string_view purpose, CallSite site);

/// Throws MisconfigurationError unless it is positive.
int64_t bucket_bytes(double bucket_cap_mb);

/// `site` is that of the backward pass. All parameters being unused has a message of its own.
[[noreturn]] void throw_unused_parameters(std::vector<std::string> names, bool all, CallSite site);

}  // namespace lockstep::internal
