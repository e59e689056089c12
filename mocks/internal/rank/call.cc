#include "lockstep/mocks/internal/rank/call.h"

namespace lockstep::test::internal {
namespace {

using Tensors = CallBackend::Tensors;
using WorkPtr = CallBackend::WorkPtr;

Tensors one(const Tensors& tensors) {
  TORCH_CHECK_VALUE(tensors.size() == 1, "Expected one tensor from each rank, but got ",
                    tensors.size(), ".");
  return tensors;
}

}  // namespace

bool Call::reduces() const {
  return operation == Operation::kAllReduce || operation == Operation::kReduce ||
         operation == Operation::kReduceScatter;
}

at::Tensor Call::share() const {
  const bool in_outputs = operation == Operation::kScatter ||
                          operation == Operation::kReduceScatter || operation == Operation::kRecv;
  const Tensors& side = in_outputs ? outputs : inputs;
  return side.empty() ? at::Tensor() : side.front();
}

int CallBackend::checked_rank(int64_t rank) const {
  TORCH_CHECK_VALUE(rank >= 0 && rank < size_, "There is no rank ", rank, " in a group of ", size_,
                    ".");
  return static_cast<int>(rank);
}

Tensors CallBackend::one_per_rank(const TensorLists& lists, const Tensors& like) const {
  TORCH_CHECK_VALUE(lists.size() == 1 && std::ssize(lists[0]) == size_,
                    "Expected a list with a tensor for each of ", size_, " ranks.");
  const at::Tensor share = one(like).front();
  for (const at::Tensor& each : lists[0]) {
    TORCH_CHECK_VALUE(each.sizes() == share.sizes() && each.dtype() == share.dtype(),
                      "Expected every tensor in the list to be ", share.dtype(), share.sizes(),
                      ", but one is ", each.dtype(), each.sizes(), ".");
  }
  return lists[0];
}

void CallBackend::check_flat(const at::Tensor& whole, const at::Tensor& share) const {
  TORCH_CHECK_VALUE(whole.dtype() == share.dtype() && whole.numel() == share.numel() * size_,
                    "Expected ", size_, " times ", share.numel(), " elements of ", share.dtype(),
                    ", but got ", whole.numel(), " of ", whole.dtype(), ".");
}

Tensors CallBackend::pieces(const at::Tensor& tensor, const std::vector<int64_t>& rows) const {
  if (rows.empty()) {
    TORCH_CHECK_VALUE(tensor.size(0) % size_ == 0, "Cannot divide ", tensor.size(0),
                      " rows equally among ", size_, " ranks.");
    return tensor.tensor_split(size_);
  }
  TORCH_CHECK_VALUE(std::ssize(rows) == size_, "Expected a split size for each of ", size_,
                    " ranks, but got ", rows.size(), ".");
  return tensor.split_with_sizes(rows);
}

WorkPtr CallBackend::broadcast(Tensors& tensors, const c10d::BroadcastOptions& options) {
  return start({.operation = Operation::kBroadcast,
                .inputs = one(tensors),
                .outputs = tensors,
                .root = checked_rank(options.rootRank),
                .timeout = options.timeout});
}

WorkPtr CallBackend::allreduce(Tensors& tensors, const c10d::AllreduceOptions& options) {
  return start({.operation = Operation::kAllReduce,
                .inputs = one(tensors),
                .outputs = tensors,
                .reduce_operator = options.reduceOp,
                .timeout = options.timeout});
}

WorkPtr CallBackend::reduce(Tensors& tensors, const c10d::ReduceOptions& options) {
  return start({.operation = Operation::kReduce,
                .inputs = one(tensors),
                .outputs = tensors,
                .reduce_operator = options.reduceOp,
                .root = checked_rank(options.rootRank),
                .timeout = options.timeout});
}

WorkPtr CallBackend::allgather(TensorLists& outputs, Tensors& inputs,
                               const c10d::AllgatherOptions& options) {
  return start({.operation = Operation::kAllGather,
                .inputs = inputs,
                .outputs = one_per_rank(outputs, inputs),
                .timeout = options.timeout});
}

WorkPtr CallBackend::_allgather_base(at::Tensor& output, at::Tensor& input,
                                     const c10d::AllgatherOptions& options) {
  check_flat(output, input);
  return start({.operation = Operation::kAllGather,
                .inputs = {input},
                .outputs = {output},
                .flat = true,
                .timeout = options.timeout});
}

WorkPtr CallBackend::gather(TensorLists& outputs, Tensors& inputs,
                            const c10d::GatherOptions& options) {
  const int root = checked_rank(options.rootRank);
  TORCH_CHECK_VALUE(rank_ == root || outputs.empty() || outputs[0].empty(),
                    "Only the root of a gather may pass outputs.");
  return start({.operation = Operation::kGather,
                .inputs = one(inputs),
                .outputs = rank_ == root ? one_per_rank(outputs, inputs) : Tensors(),
                .root = root,
                .timeout = options.timeout});
}

WorkPtr CallBackend::scatter(Tensors& outputs, TensorLists& inputs,
                             const c10d::ScatterOptions& options) {
  const int root = checked_rank(options.rootRank);
  TORCH_CHECK_VALUE(rank_ == root || inputs.empty() || inputs[0].empty(),
                    "Only the root of a scatter may pass inputs.");
  return start({.operation = Operation::kScatter,
                .inputs = rank_ == root ? one_per_rank(inputs, outputs) : Tensors(),
                .outputs = one(outputs),
                .root = root,
                .timeout = options.timeout});
}

WorkPtr CallBackend::reduce_scatter(Tensors& outputs, TensorLists& inputs,
                                    const c10d::ReduceScatterOptions& options) {
  return start({.operation = Operation::kReduceScatter,
                .inputs = one_per_rank(inputs, outputs),
                .outputs = outputs,
                .reduce_operator = options.reduceOp,
                .timeout = options.timeout});
}

WorkPtr CallBackend::_reduce_scatter_base(at::Tensor& output, at::Tensor& input,
                                          const c10d::ReduceScatterOptions& options) {
  check_flat(input, output);
  return start({.operation = Operation::kReduceScatter,
                .inputs = {input},
                .outputs = {output},
                .flat = true,
                .reduce_operator = options.reduceOp,
                .timeout = options.timeout});
}

WorkPtr CallBackend::alltoall(Tensors& outputs, Tensors& inputs,
                              const c10d::AllToAllOptions& options) {
  TORCH_CHECK_VALUE(std::ssize(inputs) == size_ && std::ssize(outputs) == size_,
                    "Expected an input and an output for each of ", size_, " ranks, but got ",
                    inputs.size(), " and ", outputs.size(), ".");
  return start({.operation = Operation::kAllToAll,
                .inputs = inputs,
                .outputs = outputs,
                .timeout = options.timeout});
}

WorkPtr CallBackend::alltoall_base(at::Tensor& output, at::Tensor& input,
                                   std::vector<int64_t>& output_splits,
                                   std::vector<int64_t>& input_splits,
                                   const c10d::AllToAllOptions& options) {
  return start({.operation = Operation::kAllToAll,
                .inputs = pieces(input, input_splits),
                .outputs = pieces(output, output_splits),
                .cut_from_one = true,
                .timeout = options.timeout});
}

WorkPtr CallBackend::barrier(const c10d::BarrierOptions& options) {
  return start({.operation = Operation::kBarrier,
                .barrier_devices = options.device_ids,
                .timeout = options.timeout});
}

WorkPtr CallBackend::send(Tensors& tensors, int destination, int tag) {
  return start({.operation = Operation::kSend,
                .inputs = one(tensors),
                .root = checked_rank(destination),
                .tag = tag});
}

WorkPtr CallBackend::recv(Tensors& tensors, int source, int tag) {
  return start({.operation = Operation::kRecv,
                .outputs = one(tensors),
                .root = checked_rank(source),
                .tag = tag});
}

WorkPtr CallBackend::recvAnysource(Tensors& tensors, int tag) {
  return start({.operation = Operation::kRecv, .outputs = one(tensors), .tag = tag});
}

}  // namespace lockstep::test::internal
