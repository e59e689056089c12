#include "lockstep/mocks/process/internal/real_call.h"

#include <ranges>

#include <ATen/ATen.h>

#include "lockstep/mocks/gpu/virtual_gpus.h"

namespace lockstep::test::internal {
namespace {

using Op = c10d::ReduceOp::RedOpType;
using Tensors = CallBackend::Tensors;
using TensorLists = CallBackend::TensorLists;

bool is_in_place(const Call& call) {
  return call.operation == Operation::kBroadcast || call.operation == Operation::kAllReduce ||
         call.operation == Operation::kReduce;
}

TensorLists list_unless_empty(const Tensors& tensors) {
  return tensors.empty() ? TensorLists() : TensorLists{tensors};
}

}  // namespace

RealCall::RealCall(c10d::Backend& backend, Call call, bool as_nccl) {
  const at::NoGradGuard no_grad;
  make_contiguous(call);
  if (as_nccl) imitate_nccl(call, backend);
  work_ = start(backend, call);
}

void RealCall::wait() {
  work_->wait();
  const at::NoGradGuard no_grad;
  for (const auto& step : afterwards_ | std::views::reverse) step();
}

void RealCall::make_contiguous(Call& call) {
  for (at::Tensor& input : call.inputs) input = input.contiguous();
  for (at::Tensor& output : call.outputs) {
    if (output.is_contiguous()) continue;
    const at::Tensor strided = std::exchange(output, output.contiguous());
    afterwards_.emplace_back([strided, output] { strided.copy_(output); });
  }
}

void RealCall::imitate_nccl(Call& call, const c10d::Backend& backend) {
  call.tag = 0;
  if (!call.reduces()) return;
  at::Tensor& output = call.outputs.front();
  if (call.operation == Operation::kReduce && call.root != backend.getRank()) {
    output = output.clone();  // Gloo would use it as scratch space.
  }
  if (call.reduce_operator == Op::PREMUL_SUM) {
    const auto& given =
        static_cast<const c10d::NCCLPreMulSumSupplement&>(*call.reduce_operator.supplement_);
    const double factor = given.tensor_factor.defined()
                              ? cpu_alias(given.tensor_factor).item<double>()
                              : given.double_factor;
    for (at::Tensor& input : call.inputs) input = input * factor;
    if (is_in_place(call)) output.copy_(call.inputs.front());
    call.reduce_operator = Op::SUM;
  } else if (call.reduce_operator == Op::AVG && at::isIntegralType(output.scalar_type(), false)) {
    afterwards_.emplace_back([output, size = backend.getSize()] { output.div_(size, "trunc"); });
    call.reduce_operator = Op::SUM;
  }
}

CallBackend::WorkPtr RealCall::start(c10d::Backend& backend, Call& call) {
  Tensors& inputs = call.inputs;
  Tensors& outputs = call.outputs;
  if (call.flat) {
    inputs.front() = inputs.front().view(-1);
    outputs.front() = outputs.front().view(-1);
  }
  TensorLists input_lists = list_unless_empty(inputs);
  TensorLists output_lists = list_unless_empty(outputs);
  const c10d::ReduceOp& op = call.reduce_operator;
  switch (call.operation) {
    case Operation::kBroadcast:
      return backend.broadcast(outputs, {.rootRank = call.root});
    case Operation::kAllReduce:
      return backend.allreduce(outputs, {.reduceOp = op});
    case Operation::kReduce:
      return backend.reduce(outputs, {.reduceOp = op, .rootRank = call.root});
    case Operation::kAllGather:
      return call.flat ? backend._allgather_base(outputs.front(), inputs.front())
                       : backend.allgather(output_lists, inputs);
    case Operation::kGather:
      return backend.gather(output_lists, inputs, {.rootRank = call.root});
    case Operation::kScatter:
      return backend.scatter(outputs, input_lists, {.rootRank = call.root});
    case Operation::kReduceScatter:
      return call.flat
                 ? backend._reduce_scatter_base(outputs.front(), inputs.front(), {.reduceOp = op})
                 : backend.reduce_scatter(outputs, input_lists, {.reduceOp = op});
    case Operation::kAllToAll:
      return start_all_to_all(backend, call);
    case Operation::kSend:
      return backend.send(inputs, call.root, call.tag);
    case Operation::kRecv:
      return backend.recv(outputs, call.root, call.tag);
    case Operation::kBarrier:
      break;
  }
  return backend.barrier({.device_ids = call.barrier_devices});
}

CallBackend::WorkPtr RealCall::start_all_to_all(c10d::Backend& backend, const Call& call) {
  const auto joined = [](const Tensors& pieces) {
    Tensors flat;
    std::vector<int64_t> lengths;
    for (const at::Tensor& piece : pieces)
      lengths.push_back(flat.emplace_back(piece.view(-1)).numel());
    return std::pair(at::cat(flat), lengths);
  };
  auto [sent, sent_lengths] = joined(call.inputs);
  auto [received, received_lengths] = joined(call.outputs);
  afterwards_.emplace_back([outputs = call.outputs, pieces = received.split(received_lengths)] {
    for (size_t i = 0; i < outputs.size(); ++i) outputs[i].view(-1).copy_(pieces[i]);
  });
  return backend.alltoall_base(received, sent, received_lengths, sent_lengths);
}

}  // namespace lockstep::test::internal
