#include "lockstep/mocks/process/internal/nccl_over_gloo.h"

#include <ATen/ATen.h>

#include "lockstep/mocks/internal/rank/arithmetic.h"
#include "lockstep/mocks/process/internal/real_call.h"

namespace lockstep::test::internal {
namespace {

bool gloo_reduces_alike(const Call& call) {
  const c10d::ReduceOp::RedOpType op = call.reduce_operator;
  if (op == c10d::ReduceOp::MIN || op == c10d::ReduceOp::MAX)
    return !call.share().is_floating_point();
  return op == c10d::ReduceOp::SUM || op == c10d::ReduceOp::PRODUCT;
}

}  // namespace

void NcclOverGloo::on_gloo(Call call) { RealCall(*gloo_, std::move(call)).wait(); }

void NcclOverGloo::run(Call call) {
  const at::NoGradGuard no_grad;
  call.tag = 0;
  if (is_transfer(call.operation) && call.root == gloo_->getRank()) {
    if (call.operation == Operation::kRecv) return transfer(std::exchange(sent_to_self_, {}), call);
    sent_to_self_ = std::move(call);
  } else if (call.reduces() && (!gloo_reduces_alike(call) || call.is_uneven())) {
    reduce_here(call);
  } else if (call.operation == Operation::kAllGather && !call.flat) {
    run_rank_by_rank(call);
  } else {
    if (call.operation == Operation::kReduce && call.root != gloo_->getRank())
      call.outputs.front() = call.outputs.front().clone();  // Gloo would use it as scratch space.
    on_gloo(std::move(call));
  }
}

// As NCCL does where the parts are unequal.
void NcclOverGloo::run_rank_by_rank(const Call& call) {
  for (int root = 0; root < gloo_->getSize(); ++root) {
    const at::Tensor part = call.outputs[root].view(-1);
    if (root == gloo_->getRank()) part.copy_(call.inputs.front().reshape(-1));
    on_gloo({.operation = Operation::kBroadcast, .outputs = {part}, .root = root});
  }
}

// Every rank fetches all contributions, and applies the simulator's arithmetic to them.
void NcclOverGloo::reduce_here(const Call& call) {
  const at::Tensor own = contribution(call, gloo_->getSize(), Rules::kNccl).reshape(-1);
  const at::Tensor all = at::empty({gloo_->getSize(), own.numel()}, own.options());
  const auto as_real = [](const at::Tensor& tensor) {
    return tensor.is_complex() ? at::view_as_real(tensor) : tensor;
  };
  on_gloo({.operation = Operation::kAllGather,
           .inputs = {as_real(own)},
           .outputs = {as_real(all)},
           .flat = true});
  take_reduced(call, gloo_->getRank(),
               combine(call.reduce_operator, gloo_->getSize(), Rules::kNccl,
                       [&](int64_t rank) { return all[rank]; }));
}

}  // namespace lockstep::test::internal
