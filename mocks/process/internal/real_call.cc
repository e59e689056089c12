#include "lockstep/mocks/process/internal/real_call.h"

#include <ranges>

#include <ATen/ATen.h>

#include "lockstep/mocks/gpu/internal/host_watch.h"

namespace lockstep::test::internal {
namespace {

using Tensors = CallBackend::Tensors;
using TensorLists = CallBackend::TensorLists;

TensorLists list_unless_empty(const Tensors& tensors) {
  return tensors.empty() ? TensorLists() : TensorLists{tensors};
}

}  // namespace

RealCall::RealCall(c10d::Backend& backend, Call call) {
  const at::NoGradGuard no_grad;
  if (backend.getBackendName() == "gloo") make_contiguous(call);
  work_ = start(backend, call);
}

void RealCall::wait() {
  const gpu_internal::Unwatched unwatched;  // Gloo ends some calls with a copy on this thread.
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

CallBackend::WorkPtr RealCall::start(c10d::Backend& backend, Call& call) {
  Tensors& inputs = call.inputs;
  Tensors& outputs = call.outputs;
  // The calls agree in their numbers of elements, and Gloo asks for equal shapes as well.
  if (!call.whole().empty()) {
    for (Tensors* side : {&inputs, &outputs}) {
      for (at::Tensor& tensor : *side) {
        if (tensor.is_contiguous()) tensor = tensor.view(-1);
      }
    }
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
