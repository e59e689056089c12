#include "lockstep/mocks/sim/internal/simulated_backend.h"

#include <algorithm>

#include "lockstep/framework/errors.h"

namespace lockstep::test::internal {
namespace {

class SimulatedWork final : public c10d::Work {
 public:
  SimulatedWork(std::shared_ptr<Request> request, std::vector<at::Tensor> outputs)
      : c10d::Work(request->rank), request_(std::move(request)), outputs_(std::move(outputs)) {}

  bool wait(std::chrono::milliseconds timeout) override {
    if (!request_->done) {
      Process& process = Process::current();
      if (timeout != kNoTimeout) request_->deadline = process.world().scheduler.now() + timeout;
      process.wait_for(*request_);
    }
    if (request_->error) std::rethrow_exception(request_->error);
    return true;
  }

  // A loop that polls must let the other ranks run, and must reach its timeout if they never come.
  bool isCompleted() override {
    if (request_->done) return true;
    Process& process = Process::current();
    Scheduler& scheduler = process.world().scheduler;
    if (scheduler.now() >= request_->deadline) {
      process.wait_for(*request_);
    } else {
      scheduler.sleep_for(poll_interval_);
      poll_interval_ = std::min<Time>(2 * poll_interval_, std::chrono::seconds(1));
    }
    return request_->done;
  }

  bool isSuccess() const override { return !request_->error; }
  std::exception_ptr exception() const override { return request_->error; }
  int sourceRank() const override { return request_->source; }
  std::vector<at::Tensor> result() override { return outputs_; }

  // Waiting on an unfinished future would block the thread with the baton still in its hand.
  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override {
    wait(kNoTimeout);
    auto future = c10::make_intrusive<c10::ivalue::Future>(c10::ListType::ofTensors());
    future->markCompleted(outputs_);
    return future;
  }

 private:
  std::shared_ptr<Request> request_;
  std::vector<at::Tensor> outputs_;
  Time poll_interval_ = std::chrono::microseconds(1);
};

}  // namespace

SimulatedBackend::SimulatedBackend(std::shared_ptr<Group> group, int rank,
                                   std::chrono::milliseconds timeout)
    : CallBackend(rank, group->size()),
      group_(std::move(group)),
      owner_(&Process::current()),
      timeout_(timeout) {}

const std::string SimulatedBackend::getBackendName() const {
  return group_->rules() == Rules::kNccl ? "nccl" : "gloo";
}

c10::intrusive_ptr<SimulatedBackend> SimulatedBackend::subgroup(const std::vector<int>& ranks,
                                                                int rank, Rules rules) {
  return c10::make_intrusive<SimulatedBackend>(
      group_->subgroup(ranks, rules, subgroups_made_[ranks]++), rank, timeout_);
}

at::Device SimulatedBackend::device_of(const Call& call, const Process& process) const {
  if (call.operation != Operation::kBarrier) return call.share().device();
  if (group_->rules() == Rules::kGloo) return at::kCPU;
  const int gpus = process.gpus().device_count();
  const int64_t index = !call.barrier_devices.empty() ? call.barrier_devices.front()
                        : getBoundDeviceId()          ? getBoundDeviceId()->index()
                        : last_gpu_                   ? last_gpu_->index()
                                                      : process.record.rank() % gpus;
  TORCH_CHECK(index >= 0 && index < gpus, "CUDA error: invalid device ordinal. A barrier asks for ",
              "cuda:", index, ", but this process sees ", gpus, " GPUs.");
  return {at::kCUDA, static_cast<c10::DeviceIndex>(index)};
}

CallBackend::WorkPtr SimulatedBackend::start(Call call) {
  Process& process = Process::current();
  if (&process != owner_) {
    throw Error(
        "This process group belongs to another rank. Simulated ranks share globals and "
        "captured variables, so keep each rank's group in a local variable.");
  }
  Scheduler& scheduler = process.world().scheduler;
  auto request = std::make_shared<Request>();
  request->rank = rank_;
  auto work = c10::make_intrusive<SimulatedWork>(request, call.outputs);
  if (!scheduler.check_alive()) {
    request->done = true;
    return work;
  }
  enforce(group_->rules(), call);

  const at::Device device = device_of(call, process);
  if (device.is_cuda()) {
    last_gpu_ = device;
    request->physical_gpu = process.gpus().physical(device.index());
    process.record.last_collective_gpu = request->physical_gpu;
  }
  if (device.is_cuda() && call.operation == Operation::kBarrier) {
    process.record.barrier_devices.insert(device.index());
    process.activity = "barrier";
    process.gpus().touch(device.index());
    process.activity = {};
  }

  const Label& label = current_label();
  if (process.probe && call.reduces()) {
    process.probe->on_reduction(call.inputs, label.purpose.empty() || label.purpose == "gradients");
  }
  request->summary = {.operation = call.operation,
                      .group = group_->id(),
                      .purpose = std::string(label.purpose),
                      .site = label.site,
                      .step = process.record.step,
                      .device = device,
                      .reduce_operator = call.reduces() ? to_string(call.reduce_operator) : "",
                      .root = call.root};
  if (const at::Tensor share = call.share(); share.defined()) {
    request->summary.dtype = share.scalar_type();
    request->summary.shape.assign(share.sizes().begin(), share.sizes().end());
  }
  request->deadline =
      scheduler.now() + (call.timeout == c10d::kUnsetTimeout ? timeout_ : call.timeout);
  request->call = std::move(call);
  process.track(request);
  group_->post(request);
  return work;
}

}  // namespace lockstep::test::internal
