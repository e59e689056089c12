// Every c10d::Backend method as one kind of value, so that rules, pairing and arithmetic are each
// written once.
#pragma once

#include <chrono>
#include <span>
#include <vector>

#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "lockstep/mocks/report/internal/call_summary.h"

namespace lockstep::test::internal {

struct Call {
  Operation operation;
  /// What the rank gives and what it gets: one tensor, one for each rank, or none. An in-place
  /// operation has the same tensor in both.
  std::vector<at::Tensor> inputs;
  std::vector<at::Tensor> outputs;
  /// The side that would hold a tensor for each rank holds them all in one.
  bool flat = false;
  /// An all-to-all whose pieces were cut from one input and one output, and not given as lists.
  bool cut_from_one = false;
  /// It was given with others, to a `_coalesced` method or before endCoalescing.
  bool is_coalesced = false;
  bool is_async = true;
  c10d::ReduceOp reduce_operator;
  double factor = 1;  ///< Of a PREMUL_SUM, as it was when the call was made.
  int root = -1;      ///< Or the peer of a send or recv, where -1 means any.
  int tag = 0;
  std::vector<int64_t> barrier_devices;
  std::chrono::milliseconds timeout = c10d::kUnsetTimeout;

  bool reduces() const;
  bool is_in_place() const;
  /// The tensor whose dtype and shape all ranks must agree on. Undefined for a barrier.
  at::Tensor share() const;
  /// The side that has a part for each rank, where the other has only the share.
  std::span<const at::Tensor> whole() const;
  /// Whether those parts differ in shape.
  bool is_uneven() const;
};

/// A backend that checks each call's arguments against one another, and passes it to start().
class CallBackend : public c10d::Backend {
 public:
  using Tensors = std::vector<at::Tensor>;
  using TensorLists = std::vector<Tensors>;
  using WorkPtr = c10::intrusive_ptr<c10d::Work>;

  CallBackend(int rank, int size) : c10d::Backend(rank, size) {}

  WorkPtr broadcast(Tensors& tensors, const c10d::BroadcastOptions& options) final;
  WorkPtr allreduce(Tensors& tensors, const c10d::AllreduceOptions& options) final;
  WorkPtr allreduce_coalesced(Tensors& tensors,
                              const c10d::AllreduceCoalescedOptions& options) final;
  WorkPtr reduce(Tensors& tensors, const c10d::ReduceOptions& options) final;
  WorkPtr allgather(TensorLists& outputs, Tensors& inputs,
                    const c10d::AllgatherOptions& options) final;
  WorkPtr _allgather_base(at::Tensor& output, at::Tensor& input,
                          const c10d::AllgatherOptions& options) final;
  WorkPtr allgather_coalesced(TensorLists& outputs, Tensors& inputs,
                              const c10d::AllgatherOptions& options) final;
  WorkPtr allgather_into_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                          const c10d::AllgatherOptions& options) final;
  WorkPtr gather(TensorLists& outputs, Tensors& inputs, const c10d::GatherOptions& options) final;
  WorkPtr scatter(Tensors& outputs, TensorLists& inputs, const c10d::ScatterOptions& options) final;
  WorkPtr reduce_scatter(Tensors& outputs, TensorLists& inputs,
                         const c10d::ReduceScatterOptions& options) final;
  WorkPtr _reduce_scatter_base(at::Tensor& output, at::Tensor& input,
                               const c10d::ReduceScatterOptions& options) final;
  WorkPtr reduce_scatter_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                          const c10d::ReduceScatterOptions& options) final;
  WorkPtr alltoall(Tensors& outputs, Tensors& inputs, const c10d::AllToAllOptions& options) final;
  WorkPtr alltoall_base(at::Tensor& output, at::Tensor& input, std::vector<int64_t>& output_splits,
                        std::vector<int64_t>& input_splits,
                        const c10d::AllToAllOptions& options) final;
  WorkPtr barrier(const c10d::BarrierOptions& options) final;
  WorkPtr send(Tensors& tensors, int destination, int tag) final;
  WorkPtr recv(Tensors& tensors, int source, int tag) final;
  WorkPtr recvAnysource(Tensors& tensors, int tag) final;

 private:
  /// One call, or those of a `_coalesced` method. It may move from them.
  virtual WorkPtr start(std::span<Call> calls) = 0;

  template <typename Given>
  WorkPtr start_all(std::span<Call> calls, const Given& options);
  template <typename Given>
  WorkPtr start_one(Call call, const Given& options);

  int checked_rank(int64_t rank) const;
  Tensors one_per_rank(const TensorLists& lists, const Tensors& like) const;
  Call flat_call(Operation operation, const at::Tensor& output, const at::Tensor& input) const;
  std::vector<Call> flat_calls(Operation operation, const Tensors& outputs,
                               const Tensors& inputs) const;
  Tensors pieces(const at::Tensor& tensor, const std::vector<int64_t>& rows) const;
};

}  // namespace lockstep::test::internal
