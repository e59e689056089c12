#include "lockstep/mocks/internal/rank/recording_backend.h"

#include "lockstep/mocks/internal/rank/caller.h"

namespace lockstep::test::internal {

at::Device RecordingBackend::device_of(const Call& call, const Rank& process) const {
  if (call.operation != Operation::kBarrier) return call.share().device();
  if (rules_ == Rules::kGloo) return at::kCPU;
  const int gpus = process.gpus().device_count();
  const int64_t index = !call.barrier_devices.empty() ? call.barrier_devices.front()
                        : getBoundDeviceId()          ? getBoundDeviceId()->index()
                        : last_gpu_                   ? last_gpu_->index()
                                                      : process.record.rank() % gpus;
  TORCH_CHECK(index >= 0 && index < gpus, "CUDA error: invalid device ordinal. A barrier asks for ",
              "cuda:", index, ", but this process sees ", gpus, " GPUs.");
  return {at::kCUDA, static_cast<c10::DeviceIndex>(index)};
}

void RecordingBackend::describe(const Call& call, Rank& process, Request& request) {
  enforce(rules_, call);
  const Label& label = current_label();
  std::string caller = label.purpose.empty() && label.site.line == 0 ? describe_caller() : "";

  const at::Device device = device_of(call, process);
  if (device.is_cuda()) {
    last_gpu_ = device;
    request.physical_gpu = process.gpus().physical(device.index());
    process.record.last_collective_gpu = request.physical_gpu;
  }
  if (device.is_cuda() && call.operation == Operation::kBarrier) {
    process.record.barrier_devices.insert(device.index());
    const std::string activity = caller.empty() ? "barrier" : "barrier at " + caller;
    process.activity = activity;
    process.gpus().touch(device.index());
    process.activity = {};
  }

  if (process.probe && call.reduces()) {
    process.probe->on_reduction(call.inputs, label.purpose.empty() || label.purpose == "gradients");
  }
  request.summary = {.operation = call.operation,
                     .group = id_,
                     .purpose = std::string(label.purpose),
                     .site = label.site,
                     .caller = std::move(caller),
                     .step = process.record.step,
                     .device = device,
                     .reduce_operator = call.reduces() ? to_string(call.reduce_operator) : "",
                     .root = call.root};
  if (const at::Tensor share = call.share(); share.defined()) {
    request.summary.dtype = share.scalar_type();
    request.summary.shape.assign(share.sizes().begin(), share.sizes().end());
  }
  request.rank = rank_;
  request.tag = call.tag;
  if (call.operation != Operation::kAllToAll) return;
  for (const at::Tensor& piece : call.inputs) request.elements_sent.push_back(piece.numel());
  for (const at::Tensor& piece : call.outputs) request.elements_expected.push_back(piece.numel());
}

}  // namespace lockstep::test::internal
