// Moves and reduces the values of a collective. Reductions run in rank order.
#pragma once

#include <span>

#include <c10/util/FunctionRef.h>

#include "lockstep/mocks/internal/rank/call.h"

namespace lockstep::test::internal {

// The calls' tensors are on the CPU.

/// `calls` holds each rank's call, and they agree.
void perform(Rules rules, std::span<const Call* const> calls);

/// Copies a send's tensor into a recv's.
void transfer(const Call& send, const Call& recv);

// The steps of a reduction.

/// What a rank puts in, scaled as the backend scales it.
at::Tensor contribution(const Call& call, int64_t ranks, Rules rules);
at::Tensor combine(c10d::ReduceOp::RedOpType op, int64_t ranks, Rules rules,
                   c10::function_ref<at::Tensor(int64_t rank)> contribution_of);
/// Stores what `rank` is to have of the total.
void take_reduced(const Call& call, int rank, const at::Tensor& total);

}  // namespace lockstep::test::internal
