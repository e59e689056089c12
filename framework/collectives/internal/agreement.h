// Comparing and pooling what the ranks have, at a cost to each that does not grow with the world.
#pragma once

#include <optional>
#include <string>

#include "lockstep/framework/collectives/communicator.h"
#include "lockstep/framework/state/state.h"

namespace lockstep::internal {

struct Difference {
  std::string first;  ///< Rank 0's text.
  int rank = 0;       ///< The lowest that has another.
  std::string other;
};

/// The same on every rank. Nothing if all gave the same text.
std::optional<Difference> first_difference(const std::string& text, const Communicator& ranks,
                                           std::string_view purpose, CallSite site = {});

/// Every key that any rank has, with the value of the lowest rank that has it.
State union_across(const State& own, const Communicator& ranks, std::string_view purpose,
                   CallSite site = {});

/// For a checkpoint: `owner`'s tensor on rank 0's CPU, by fetch_or_defer. Every rank must call it,
/// and knows the shape and dtype. Only the owner's `tensor` is read.
at::Tensor send_to_rank_zero(const at::Tensor& tensor, at::IntArrayRef sizes, int owner,
                             const Communicator& ranks, std::string_view purpose, CallSite site);

}  // namespace lockstep::internal
