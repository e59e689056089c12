#include "lockstep/mocks/internal/rank/call.h"

#include <algorithm>

namespace lockstep::test::internal {
namespace {

using Tensors = CallBackend::Tensors;
using WorkPtr = CallBackend::WorkPtr;

Tensors one(const Tensors& tensors) {
  TORCH_CHECK_VALUE(tensors.size() == 1, "Expected one tensor from each rank, but got ",
                    tensors.size(), ".");
  return tensors;
}

void check_pairs(const Tensors& outputs, const Tensors& inputs) {
  TORCH_CHECK_VALUE(outputs.size() == inputs.size(), "Expected an output for each of ",
                    inputs.size(), " inputs, but got ", outputs.size(), ".");
}

}  // namespace

bool Call::reduces() const {
  return operation == Operation::kAllReduce || operation == Operation::kReduce ||
         operation == Operation::kReduceScatter;
}

bool Call::is_in_place() const {
  return operation == Operation::kBroadcast || operation == Operation::kAllReduce ||
         operation == Operation::kReduce;
}

at::Tensor Call::share() const {
  const bool in_outputs = operation == Operation::kScatter ||
                          operation == Operation::kReduceScatter || operation == Operation::kRecv;
  const Tensors& side = in_outputs ? outputs : inputs;
  return side.empty() ? at::Tensor() : side.front();
}

std::span<const at::Tensor> Call::whole() const {
  if (operation == Operation::kAllGather || operation == Operation::kGather) return outputs;
  if (operation == Operation::kReduceScatter || operation == Operation::kScatter) return inputs;
  return {};
}

bool Call::is_uneven() const {
  const auto differs = [&](const at::Tensor& each) { return each.sizes() != whole()[0].sizes(); };
  return std::ranges::any_of(whole(), differs);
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
  const at::Tensor& own = lists[0][rank_];
  TORCH_CHECK_VALUE(own.sizes() == share.sizes() && own.dtype() == share.dtype(),
                    "Expected this rank's tensor in the list to be ", share.dtype(), share.sizes(),
                    ", but it is ", own.dtype(), own.sizes(), ".");
  return lists[0];
}

Call CallBackend::flat_call(Operation operation, const at::Tensor& output,
                            const at::Tensor& input) const {
  Call call{.operation = operation, .inputs = {input}, .outputs = {output}, .flat = true};
  const at::Tensor& whole = call.whole().front();
  const at::Tensor share = call.share();
  TORCH_CHECK_VALUE(whole.dtype() == share.dtype() && whole.numel() == share.numel() * size_,
                    "Expected ", size_, " times ", share.numel(), " elements of ", share.dtype(),
                    ", but got ", whole.numel(), " of ", whole.dtype(), ".");
  return call;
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

template <typename Given>
WorkPtr CallBackend::start_all(std::span<Call> calls, const Given& options) {
  TORCH_CHECK_VALUE(!calls.empty(), "A coalesced collective needs at least one tensor.");
  for (Call& call : calls) {
    call.timeout = options.timeout;
    call.is_async = options.asyncOp;
    if constexpr (requires { options.reduceOp; }) call.reduce_operator = options.reduceOp;
  }
  return start(calls);
}

template <typename Given>
WorkPtr CallBackend::start_one(Call call, const Given& options) {
  return start_all({&call, 1}, options);
}

WorkPtr CallBackend::broadcast(Tensors& tensors, const c10d::BroadcastOptions& options) {
  return start_one({.operation = Operation::kBroadcast,
                    .inputs = one(tensors),
                    .outputs = tensors,
                    .root = checked_rank(options.rootRank)},
                   options);
}

WorkPtr CallBackend::allreduce(Tensors& tensors, const c10d::AllreduceOptions& options) {
  return start_one({.operation = Operation::kAllReduce, .inputs = one(tensors), .outputs = tensors},
                   options);
}

WorkPtr CallBackend::allreduce_coalesced(Tensors& tensors,
                                         const c10d::AllreduceCoalescedOptions& options) {
  std::vector<Call> calls;
  for (const at::Tensor& each : tensors) {
    TORCH_CHECK_VALUE(each.dtype() == tensors[0].dtype() && each.device() == tensors[0].device(),
                      "The tensors of allreduce_coalesced must share a dtype and a device.");
    calls.push_back({.operation = Operation::kAllReduce,
                     .inputs = {each},
                     .outputs = {each},
                     .is_coalesced = true});
  }
  return start_all(calls, options);
}

WorkPtr CallBackend::reduce(Tensors& tensors, const c10d::ReduceOptions& options) {
  return start_one({.operation = Operation::kReduce,
                    .inputs = one(tensors),
                    .outputs = tensors,
                    .root = checked_rank(options.rootRank)},
                   options);
}

WorkPtr CallBackend::allgather(TensorLists& outputs, Tensors& inputs,
                               const c10d::AllgatherOptions& options) {
  return start_one({.operation = Operation::kAllGather,
                    .inputs = inputs,
                    .outputs = one_per_rank(outputs, inputs)},
                   options);
}

WorkPtr CallBackend::allgather_coalesced(TensorLists& outputs, Tensors& inputs,
                                         const c10d::AllgatherOptions& options) {
  TORCH_CHECK_VALUE(std::ssize(outputs) == size_, "Expected a list of outputs for each of ", size_,
                    " ranks, but got ", outputs.size(), ".");
  for (const Tensors& from_one : outputs) check_pairs(from_one, inputs);
  std::vector<Call> calls;
  for (size_t i = 0; i < inputs.size(); ++i) {
    Tensors from_each;
    for (const Tensors& from_one : outputs) from_each.push_back(from_one[i]);
    calls.push_back({.operation = Operation::kAllGather,
                     .inputs = {inputs[i]},
                     .outputs = one_per_rank({from_each}, {inputs[i]}),
                     .is_coalesced = true});
  }
  return start_all(calls, options);
}

WorkPtr CallBackend::_allgather_base(at::Tensor& output, at::Tensor& input,
                                     const c10d::AllgatherOptions& options) {
  return start_one(flat_call(Operation::kAllGather, output, input), options);
}

std::vector<Call> CallBackend::flat_calls(Operation operation, const Tensors& outputs,
                                          const Tensors& inputs) const {
  check_pairs(outputs, inputs);
  std::vector<Call> calls;
  for (size_t i = 0; i < inputs.size(); ++i)
    calls.emplace_back(flat_call(operation, outputs[i], inputs[i])).is_coalesced = true;
  return calls;
}

WorkPtr CallBackend::allgather_into_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                                     const c10d::AllgatherOptions& options) {
  std::vector<Call> calls = flat_calls(Operation::kAllGather, outputs, inputs);
  return start_all(calls, options);
}

WorkPtr CallBackend::gather(TensorLists& outputs, Tensors& inputs,
                            const c10d::GatherOptions& options) {
  const int root = checked_rank(options.rootRank);
  TORCH_CHECK_VALUE(rank_ == root || outputs.empty(),
                    "Only the root of a gather may pass a list of outputs, even an empty one.");
  return start_one({.operation = Operation::kGather,
                    .inputs = one(inputs),
                    .outputs = rank_ == root ? one_per_rank(outputs, inputs) : Tensors(),
                    .root = root},
                   options);
}

WorkPtr CallBackend::scatter(Tensors& outputs, TensorLists& inputs,
                             const c10d::ScatterOptions& options) {
  const int root = checked_rank(options.rootRank);
  TORCH_CHECK_VALUE(rank_ == root || inputs.empty(),
                    "Only the root of a scatter may pass a list of inputs, even an empty one.");
  return start_one({.operation = Operation::kScatter,
                    .inputs = rank_ == root ? one_per_rank(inputs, outputs) : Tensors(),
                    .outputs = one(outputs),
                    .root = root},
                   options);
}

WorkPtr CallBackend::reduce_scatter(Tensors& outputs, TensorLists& inputs,
                                    const c10d::ReduceScatterOptions& options) {
  return start_one({.operation = Operation::kReduceScatter,
                    .inputs = one_per_rank(inputs, outputs),
                    .outputs = outputs},
                   options);
}

WorkPtr CallBackend::_reduce_scatter_base(at::Tensor& output, at::Tensor& input,
                                          const c10d::ReduceScatterOptions& options) {
  return start_one(flat_call(Operation::kReduceScatter, output, input), options);
}

WorkPtr CallBackend::reduce_scatter_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                                     const c10d::ReduceScatterOptions& options) {
  std::vector<Call> calls = flat_calls(Operation::kReduceScatter, outputs, inputs);
  return start_all(calls, options);
}

WorkPtr CallBackend::alltoall(Tensors& outputs, Tensors& inputs,
                              const c10d::AllToAllOptions& options) {
  TORCH_CHECK_VALUE(std::ssize(inputs) == size_ && std::ssize(outputs) == size_,
                    "Expected an input and an output for each of ", size_, " ranks, but got ",
                    inputs.size(), " and ", outputs.size(), ".");
  return start_one({.operation = Operation::kAllToAll, .inputs = inputs, .outputs = outputs},
                   options);
}

WorkPtr CallBackend::alltoall_base(at::Tensor& output, at::Tensor& input,
                                   std::vector<int64_t>& output_splits,
                                   std::vector<int64_t>& input_splits,
                                   const c10d::AllToAllOptions& options) {
  return start_one({.operation = Operation::kAllToAll,
                    .inputs = pieces(input, input_splits),
                    .outputs = pieces(output, output_splits),
                    .cut_from_one = true},
                   options);
}

WorkPtr CallBackend::barrier(const c10d::BarrierOptions& options) {
  return start_one({.operation = Operation::kBarrier, .barrier_devices = options.device_ids},
                   options);
}

WorkPtr CallBackend::send(Tensors& tensors, int destination, int tag) {
  Call call{.operation = Operation::kSend,
            .inputs = one(tensors),
            .root = checked_rank(destination),
            .tag = tag};
  return start({&call, 1});
}

WorkPtr CallBackend::recv(Tensors& tensors, int source, int tag) {
  Call call{.operation = Operation::kRecv,
            .outputs = one(tensors),
            .root = checked_rank(source),
            .tag = tag};
  return start({&call, 1});
}

WorkPtr CallBackend::recvAnysource(Tensors& tensors, int tag) {
  Call call{.operation = Operation::kRecv, .outputs = one(tensors), .tag = tag};
  return start({&call, 1});
}

}  // namespace lockstep::test::internal
