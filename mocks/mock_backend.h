// A c10d backend for GoogleMock expectations. MockHost hands one to the framework.
//
//   EXPECT_CALL(*backend, barrier(OnDevices({3}))).Times(AtLeast(1));
#pragma once

#include <gmock/gmock.h>
#include <torch/csrc/distributed/c10d/Backend.hpp>

namespace lockstep::test {

/// Calls go through to `target` unless an expectation gives them another action.
class MockBackend : public c10d::Backend {
 public:
  using Tensors = std::vector<at::Tensor>;
  using TensorLists = std::vector<Tensors>;
  using Sizes = std::vector<int64_t>;
  using WorkPtr = c10::intrusive_ptr<c10d::Work>;

  explicit MockBackend(c10::intrusive_ptr<c10d::Backend> target);
  /// Stands alone: each collective ends at once, as if all other ranks had this one's tensors,
  /// except that nothing is summed.
  MockBackend(int rank, int world_size, const std::string& name = "gloo");
  ~MockBackend() override;

  const std::string getBackendName() const override { return target_->getBackendName(); }

  MOCK_METHOD(WorkPtr, barrier, (const c10d::BarrierOptions&), (override));
  MOCK_METHOD(WorkPtr, broadcast, (Tensors&, const c10d::BroadcastOptions&), (override));
  MOCK_METHOD(WorkPtr, allreduce, (Tensors&, const c10d::AllreduceOptions&), (override));
  MOCK_METHOD(WorkPtr, reduce, (Tensors&, const c10d::ReduceOptions&), (override));
  MOCK_METHOD(WorkPtr, allgather, (TensorLists&, Tensors&, const c10d::AllgatherOptions&),
              (override));
  MOCK_METHOD(WorkPtr, gather, (TensorLists&, Tensors&, const c10d::GatherOptions&), (override));
  MOCK_METHOD(WorkPtr, scatter, (Tensors&, TensorLists&, const c10d::ScatterOptions&), (override));
  MOCK_METHOD(WorkPtr, reduce_scatter, (Tensors&, TensorLists&, const c10d::ReduceScatterOptions&),
              (override));
  MOCK_METHOD(WorkPtr, alltoall, (Tensors&, Tensors&, const c10d::AllToAllOptions&), (override));
  MOCK_METHOD(WorkPtr, alltoall_base,
              (at::Tensor&, at::Tensor&, Sizes&, Sizes&, const c10d::AllToAllOptions&), (override));
  MOCK_METHOD(WorkPtr, send, (Tensors&, int, int), (override));
  MOCK_METHOD(WorkPtr, recv, (Tensors&, int, int), (override));
  MOCK_METHOD(WorkPtr, recvAnysource, (Tensors&, int), (override));

  // The flat forms reach the expectations of the list forms.
  WorkPtr _allgather_base(at::Tensor& output, at::Tensor& input,
                          const c10d::AllgatherOptions& options) override;
  WorkPtr _reduce_scatter_base(at::Tensor& output, at::Tensor& input,
                               const c10d::ReduceScatterOptions& options) override;

  // These go straight to the target, and reach no expectation.
  bool supportsCoalescing() const override { return target_->supportsCoalescing(); }
  void startCoalescing() override { target_->startCoalescing(); }
  WorkPtr endCoalescing() override { return target_->endCoalescing(); }
  WorkPtr allreduce_coalesced(Tensors& tensors,
                              const c10d::AllreduceCoalescedOptions& options) override {
    return target_->allreduce_coalesced(tensors, options);
  }
  WorkPtr allgather_coalesced(TensorLists& outputs, Tensors& inputs,
                              const c10d::AllgatherOptions& options) override {
    return target_->allgather_coalesced(outputs, inputs, options);
  }
  WorkPtr allgather_into_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                          const c10d::AllgatherOptions& options) override {
    return target_->allgather_into_tensor_coalesced(outputs, inputs, options);
  }
  WorkPtr reduce_scatter_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                          const c10d::ReduceScatterOptions& options) override {
    return target_->reduce_scatter_tensor_coalesced(outputs, inputs, options);
  }

 private:
  c10::intrusive_ptr<c10d::Backend> target_;
};

/// The options of a barrier that runs on exactly these GPUs, as its process numbers them.
::testing::Matcher<const c10d::BarrierOptions&> OnDevices(const std::vector<int64_t>& ids);

}  // namespace lockstep::test
