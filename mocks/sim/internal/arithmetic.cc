#include "lockstep/mocks/sim/internal/arithmetic.h"

#include <ATen/ATen.h>
#include <c10/core/InferenceMode.h>

#include "lockstep/mocks/gpu/virtual_gpus.h"

namespace lockstep::test::internal {
namespace {

using Calls = std::span<const Call* const>;
using Op = c10d::ReduceOp::RedOpType;

// The last rank to arrive does the work for all, so its own autocast or gradient mode must not
// count.
struct PlainKernels {
  c10::impl::ExcludeDispatchKeyGuard no_autocast{c10::autocast_dispatch_keyset};
  at::AutoDispatchBelowADInplaceOrView no_autograd;
};

void store(const at::Tensor& destination, const at::Tensor& values) {
  cpu_alias(destination)
      .copy_(values.sizes() == destination.sizes() ? values : values.reshape(destination.sizes()));
}

at::Tensor stacked(const std::vector<at::Tensor>& tensors) {
  std::vector<at::Tensor> aliases;
  aliases.reserve(tensors.size());
  for (const at::Tensor& tensor : tensors) aliases.push_back(cpu_alias(tensor));
  return at::stack(aliases);
}

at::Tensor stacked_shares(Calls calls) {
  std::vector<at::Tensor> shares;
  for (const Call* call : calls) shares.push_back(call->inputs.front());
  return stacked(shares);
}

at::Tensor contribution(const Call& call) {
  at::Tensor values = cpu_alias(call.inputs.front());
  if (call.operation == Operation::kReduceScatter) {
    values = (call.flat ? values : stacked(call.inputs)).flatten();
  }
  if (call.reduce_operator.op_ != Op::PREMUL_SUM) return values;
  const auto& factor =
      static_cast<const c10d::NCCLPreMulSumSupplement&>(*call.reduce_operator.supplement_);
  return values * (factor.tensor_factor.defined() ? cpu_alias(factor.tensor_factor).item<double>()
                                                  : factor.double_factor);
}

at::Tensor reduced(Calls calls) {
  const Op op = calls.front()->reduce_operator;
  at::Tensor total = contribution(*calls.front()).clone();
  for (const Call* call : calls.subspan(1)) {
    const at::Tensor next = contribution(*call);
    switch (op) {
      case Op::PRODUCT:
        total.mul_(next);
        break;
      case Op::MIN:
        at::minimum_out(total, total, next);
        break;
      case Op::MAX:
        at::maximum_out(total, total, next);
        break;
      case Op::BAND:
        total.bitwise_and_(next);
        break;
      case Op::BOR:
        total.bitwise_or_(next);
        break;
      case Op::BXOR:
        total.bitwise_xor_(next);
        break;
      default:
        total.add_(next);
    }
  }
  if (op != Op::AVG) return total;
  const auto count = static_cast<int64_t>(calls.size());
  return total.is_floating_point() || total.is_complex() ? total.div_(count)
                                                         : total.div_(count, "trunc");
}

void deliver_rows(const Call& call, const at::Tensor& rows) {
  if (call.flat) return store(call.outputs.front(), rows);
  for (int64_t i = 0; i < std::ssize(call.outputs); ++i) store(call.outputs[i], rows[i]);
}

void scatter_rows(Calls calls, const at::Tensor& rows) {
  for (int64_t i = 0; i < std::ssize(calls); ++i) store(calls[i]->outputs.front(), rows[i]);
}

void deliver_to_all(Calls calls, const at::Tensor& values) {
  for (const Call* call : calls) store(call->outputs.front(), values);
}

void exchange(Calls calls) {
  // Everything is read before anything is written, since a rank may exchange in place.
  std::vector<at::Tensor> sent;
  for (const Call* call : calls) {
    for (const at::Tensor& piece : call->inputs) sent.push_back(cpu_alias(piece).clone());
  }
  for (size_t from = 0; from < calls.size(); ++from) {
    for (size_t to = 0; to < calls.size(); ++to) {
      store(calls[to]->outputs[from], sent[from * calls.size() + to]);
    }
  }
}

}  // namespace

void perform(Calls calls) {
  const PlainKernels plain;
  const int root = calls.front()->root;
  switch (calls.front()->operation) {
    case Operation::kBroadcast:
      return deliver_to_all(calls, cpu_alias(calls[root]->inputs.front()).clone());
    case Operation::kAllReduce:
      return deliver_to_all(calls, reduced(calls));
    case Operation::kReduce:
      return store(calls[root]->outputs.front(), reduced(calls));
    case Operation::kAllGather: {
      const at::Tensor rows = stacked_shares(calls);
      for (const Call* call : calls) deliver_rows(*call, rows);
      return;
    }
    case Operation::kGather:
      return deliver_rows(*calls[root], stacked_shares(calls));
    case Operation::kScatter:
      return scatter_rows(calls, stacked(calls[root]->inputs));
    case Operation::kReduceScatter:
      return scatter_rows(calls,
                          reduced(calls).view({std::ssize(calls), calls.front()->share().numel()}));
    case Operation::kAllToAll:
      return exchange(calls);
    default:
      return;
  }
}

void transfer(const Call& send, const Call& recv) {
  const PlainKernels plain;
  store(recv.outputs.front(), cpu_alias(send.inputs.front()));
}

}  // namespace lockstep::test::internal
