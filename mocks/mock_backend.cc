#include "lockstep/mocks/mock_backend.h"

#include "lockstep/mocks/internal/rank/call.h"

namespace lockstep::test {
namespace {

class FinishedWork final : public c10d::Work {
 public:
  explicit FinishedWork(std::vector<at::Tensor> outputs) : outputs_(std::move(outputs)) {
    finish();
  }
  std::vector<at::Tensor> result() override { return outputs_; }
  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override {
    auto future = c10::make_intrusive<c10::ivalue::Future>(c10::ListType::ofTensors());
    future->markCompleted(outputs_);
    return future;
  }

 private:
  std::vector<at::Tensor> outputs_;
};

class EchoBackend final : public internal::CallBackend {
 public:
  EchoBackend(int rank, int size, std::string name)
      : CallBackend(rank, size), name_(std::move(name)) {}
  const std::string getBackendName() const override { return name_; }

 private:
  WorkPtr start(std::span<internal::Call> calls) override {
    Tensors outputs;
    for (const internal::Call& call : calls) {
      outputs.insert(outputs.end(), call.outputs.begin(), call.outputs.end());
      if (call.inputs.empty()) continue;
      const at::Tensor& own = call.inputs[call.inputs.size() > 1 ? rank_ : 0];
      for (const at::Tensor& output : call.outputs) {
        if (own.sizes() == output.sizes()) output.detach().copy_(own.detach());
      }
    }
    return c10::make_intrusive<FinishedWork>(std::move(outputs));
  }

  std::string name_;
};

std::vector<at::Tensor> rows_like(const at::Tensor& flat, const at::Tensor& share) {
  std::vector<int64_t> shape = share.sizes().vec();
  shape.insert(shape.begin(), share.numel() > 0 ? flat.numel() / share.numel() : 0);
  return flat.view(shape).unbind();
}

}  // namespace

MockBackend::MockBackend(c10::intrusive_ptr<c10d::Backend> target)
    : c10d::Backend(target->getRank(), target->getSize()), target_(std::move(target)) {
  const auto through = [to = target_.get()](auto method) { return ::testing::Invoke(to, method); };
  ON_CALL(*this, barrier).WillByDefault(through(&Backend::barrier));
  ON_CALL(*this, broadcast).WillByDefault(through(&Backend::broadcast));
  ON_CALL(*this, allreduce).WillByDefault(through(&Backend::allreduce));
  ON_CALL(*this, reduce).WillByDefault(through(&Backend::reduce));
  ON_CALL(*this, allgather).WillByDefault(through(&Backend::allgather));
  ON_CALL(*this, gather).WillByDefault(through(&Backend::gather));
  ON_CALL(*this, scatter).WillByDefault(through(&Backend::scatter));
  ON_CALL(*this, reduce_scatter).WillByDefault(through(&Backend::reduce_scatter));
  ON_CALL(*this, alltoall).WillByDefault(through(&Backend::alltoall));
  ON_CALL(*this, alltoall_base).WillByDefault(through(&Backend::alltoall_base));
  ON_CALL(*this, send).WillByDefault(through(&Backend::send));
  ON_CALL(*this, recv).WillByDefault(through(&Backend::recv));
  ON_CALL(*this, recvAnysource).WillByDefault(through(&Backend::recvAnysource));
}

MockBackend::MockBackend(int rank, int world_size, const std::string& name)
    : MockBackend(c10::make_intrusive<EchoBackend>(rank, world_size, name)) {}

MockBackend::~MockBackend() = default;

MockBackend::WorkPtr MockBackend::_allgather_base(at::Tensor& output, at::Tensor& input,
                                                  const c10d::AllgatherOptions& options) {
  TensorLists outputs{rows_like(output, input)};
  Tensors inputs{input};
  return allgather(outputs, inputs, options);
}

MockBackend::WorkPtr MockBackend::_reduce_scatter_base(at::Tensor& output, at::Tensor& input,
                                                       const c10d::ReduceScatterOptions& options) {
  Tensors outputs{output};
  TensorLists inputs{rows_like(input, output)};
  return reduce_scatter(outputs, inputs, options);
}

::testing::Matcher<const c10d::BarrierOptions&> OnDevices(const std::vector<int64_t>& ids) {
  return ::testing::Field("device_ids", &c10d::BarrierOptions::device_ids, ids);
}

}  // namespace lockstep::test
