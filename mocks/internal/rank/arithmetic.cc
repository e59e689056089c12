#include "lockstep/mocks/internal/rank/arithmetic.h"

#include <ATen/ATen.h>

#include "lockstep/mocks/gpu/internal/host_watch.h"
#include "lockstep/mocks/gpu/internal/plain_copy.h"

namespace lockstep::test::internal {
namespace {

using Calls = std::span<const Call* const>;

// The last rank to arrive does the work for all, so its own autocast or gradient mode must not
// count.
struct PlainKernels {
  c10::impl::ExcludeDispatchKeyGuard no_autocast{c10::autocast_dispatch_keyset};
  at::AutoDispatchBelowADInplaceOrView no_autograd;
  gpu_internal::Unwatched unwatched;
};

void store(const at::Tensor& destination, const at::Tensor& values) {
  if (gpu_internal::try_plain_copy(destination, values)) return;
  destination.copy_(values.sizes() == destination.sizes() ? values
                                                          : values.reshape(destination.sizes()));
}

at::Tensor joined(std::span<const at::Tensor> tensors) {
  std::vector<at::Tensor> flat;
  flat.reserve(tensors.size());
  for (const at::Tensor& tensor : tensors) flat.push_back(tensor.reshape(-1));
  return at::cat(flat);
}

at::Tensor joined_shares(Calls calls) {
  std::vector<at::Tensor> shares;
  for (const Call* call : calls) shares.push_back(call->inputs.front());
  return joined(shares);
}

/// Fills the tensors, in turn, from flat values.
void deliver(std::span<const at::Tensor> tensors, const at::Tensor& values) {
  int64_t start = 0;
  for (const at::Tensor& tensor : tensors) {
    store(tensor, values.narrow(0, start, tensor.numel()));
    start += tensor.numel();
  }
}

std::vector<at::Tensor> outputs_of(Calls calls) {
  std::vector<at::Tensor> outputs;
  for (const Call* call : calls) outputs.push_back(call->outputs.front());
  return outputs;
}

template <typename T, typename Combine>
bool try_in_place(const at::Tensor& total, const at::Tensor& next, const Combine& combine) {
  if (total.scalar_type() != c10::CppTypeToScalarType<T>() || !gpu_internal::is_plain(total) ||
      !gpu_internal::is_plain(next))
    return false;
  const std::span totals(static_cast<T*>(total.mutable_data_ptr()), total.numel());
  std::transform(totals.begin(), totals.end(), static_cast<const T*>(next.const_data_ptr()),
                 totals.begin(), combine);
  return true;
}

/// The two reductions of every training step, its gradients and its vote, without a dispatch.
bool try_plain_reduction(c10d::ReduceOp::RedOpType op, const at::Tensor& total,
                         const at::Tensor& next) {
  return (op == c10d::ReduceOp::SUM && try_in_place<float>(total, next, std::plus())) ||
         (op == c10d::ReduceOp::MAX && try_in_place<int>(total, next, std::ranges::max));
}

bool scales_first(at::ScalarType dtype, Rules rules) {
  return rules == Rules::kNccl && !at::isIntegralType(dtype, /*includeBool=*/true);
}

void reduce(Rules rules, Calls calls) {
  const int64_t ranks = std::ssize(calls);
  const at::Tensor total = combine(calls.front()->reduce_operator, ranks, rules, [&](int64_t rank) {
    return contribution(*calls[rank], ranks, rules);
  });
  if (calls.front()->operation == Operation::kReduceScatter)
    return deliver(outputs_of(calls), total);
  for (int rank = 0; rank < ranks; ++rank) take_reduced(*calls[rank], rank, total);
}

void exchange(Calls calls) {
  // Everything is read before anything is written, since a rank may exchange in place.
  std::vector<at::Tensor> sent;
  for (const Call* call : calls) {
    for (const at::Tensor& piece : call->inputs) sent.push_back(piece.clone());
  }
  for (size_t from = 0; from < calls.size(); ++from) {
    for (size_t to = 0; to < calls.size(); ++to) {
      store(calls[to]->outputs[from], sent[from * calls.size() + to]);
    }
  }
}

}  // namespace

at::Tensor contribution(const Call& call, int64_t ranks, Rules rules) {
  const bool scatters = call.operation == Operation::kReduceScatter;
  at::Tensor values = !scatters   ? call.inputs.front()
                      : call.flat ? call.inputs.front().reshape(-1)
                                  : joined(call.inputs);
  if (call.reduce_operator == c10d::ReduceOp::PREMUL_SUM) return values * call.factor;
  if (call.reduce_operator == c10d::ReduceOp::AVG && scales_first(values.scalar_type(), rules))
    return values * (1.0 / static_cast<double>(ranks));
  return values;
}

at::Tensor combine(c10d::ReduceOp::RedOpType op, int64_t ranks, Rules rules,
                   c10::function_ref<at::Tensor(int64_t rank)> contribution_of) {
  using Op = c10d::ReduceOp;
  at::Tensor total = contribution_of(0).clone();
  const bool drops_nan = rules == Rules::kNccl;
  for (int64_t rank = 1; rank < ranks; ++rank) {
    at::Tensor next = contribution_of(rank);
    if (next.sizes() != total.sizes()) next = next.reshape(total.sizes());
    if (try_plain_reduction(op, total, next)) continue;
    switch (op) {
      case Op::PRODUCT:
        total.mul_(next);
        break;
      case Op::MIN:
        drops_nan ? at::fmin_out(total, total, next) : at::minimum_out(total, total, next);
        break;
      case Op::MAX:
        drops_nan ? at::fmax_out(total, total, next) : at::maximum_out(total, total, next);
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
  if (op != Op::AVG || scales_first(total.scalar_type(), rules)) return total;
  return total.is_floating_point() || total.is_complex() ? total.div_(ranks)
                                                         : total.div_(ranks, "trunc");
}

void take_reduced(const Call& call, int rank, const at::Tensor& total) {
  const at::Tensor& output = call.outputs.front();
  if (call.operation != Operation::kReduceScatter) {
    if (call.operation == Operation::kAllReduce || call.root == rank) store(output, total);
    return;
  }
  int64_t start = 0;
  for (int before = 0; before < rank; ++before)
    start += call.flat ? output.numel() : call.inputs[before].numel();
  store(output, total.narrow(0, start, output.numel()));
}

void perform(Rules rules, Calls calls) {
  const PlainKernels plain;
  const int root = calls.front()->root;
  switch (calls.front()->operation) {
    case Operation::kBroadcast: {
      const at::Tensor values = calls[root]->inputs.front().clone();
      for (const Call* call : calls) store(call->outputs.front(), values);
      return;
    }
    case Operation::kAllReduce:
    case Operation::kReduce:
    case Operation::kReduceScatter:
      return reduce(rules, calls);
    case Operation::kAllGather: {
      const at::Tensor values = joined_shares(calls);
      for (const Call* call : calls) deliver(call->outputs, values);
      return;
    }
    case Operation::kGather:
      return deliver(calls[root]->outputs, joined_shares(calls));
    case Operation::kScatter:
      return deliver(outputs_of(calls), joined(calls[root]->inputs));
    case Operation::kAllToAll:
      return exchange(calls);
    default:
      return;
  }
}

void transfer(const Call& send, const Call& recv) {
  const PlainKernels plain;
  store(recv.outputs.front(), send.inputs.front());
}

}  // namespace lockstep::test::internal
