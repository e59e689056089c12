#include "lockstep/mocks/internal/rank/queued_work.h"

#include "lockstep/mocks/gpu/internal/futures.h"
#include "lockstep/mocks/gpu/internal/memory.h"

namespace lockstep::test::internal {
namespace {

void hold_host(gpu_internal::Process& process, const PostedCalls& calls,
               const gpu_internal::Mark& end, std::chrono::milliseconds timeout) {
  for (const auto& call : calls) call->wait({.timeout = timeout, .notices_death = true});
  process.order().synchronize(end);
  process.host_watch().update();
}

}  // namespace

// NCCL goes on holding the tensors of a call that was never waited for, until it is done.
QueuedWork::~QueuedWork() {
  for (const at::Tensor& tensor : launch_.held)
    gpu_internal::record_stream(tensor.storage().data_ptr(), *launch_.stream);
}

void QueuedWork::synchronize() {
  if (launch_.calls.empty() || !launch_.device.is_cuda() || launch_.waits == Waits::kHardware)
    return;
  gpu_internal::Process& process = *launch_.process;
  process.order().wait(process.context(launch_.device.index()).current_stream(), launch_.end);
  launch_.held.clear();
}

bool QueuedWork::wait(std::chrono::milliseconds timeout) {
  if (launch_.calls.empty()) return true;
  was_asked_ = true;
  gpu_internal::Process& process = *launch_.process;
  const bool holds_host = launch_.waits == Waits::kHost || launch_.waits == Waits::kHardware;
  if (holds_host || timeout != kNoTimeout) hold_host(process, launch_.calls, launch_.end, timeout);
  synchronize();
  if (launch_.waits == Waits::kStreamAndHost)
    process.synchronize(process.context(launch_.device.index()).current_stream());
  return true;
}

bool QueuedWork::isCompleted() {
  if (launch_.calls.empty()) return true;
  // The first answer is no, so that a program cannot be right by the luck of its schedule.
  if (!std::exchange(was_asked_, true) && !launch_.process->order().is_finished(launch_.end))
    return false;
  return exception() || launch_.process->query(launch_.end) || exception();
}

std::exception_ptr QueuedWork::exception() const {
  for (const auto& call : launch_.calls) {
    if (std::exception_ptr error = call->error()) return error;
  }
  return nullptr;
}

c10::intrusive_ptr<c10::ivalue::Future> QueuedWork::getFuture() {
  if (launch_.waits == Waits::kHardware || launch_.calls.empty()) {
    wait(kNoTimeout);
    auto future = c10::make_intrusive<c10::ivalue::Future>(c10::ListType::ofTensors());
    future->markCompleted(launch_.outputs);
    return future;
  }
  if (launch_.device.is_cuda())
    return gpu_internal::future_of_stream(launch_.outputs, launch_.device, launch_.end);
  for (const auto& call : launch_.calls) call->may_end_unseen = true;
  return gpu_internal::future_of_host(
      launch_.outputs, [process = launch_.process, calls = launch_.calls, end = launch_.end] {
        hold_host(*process, calls, end, kNoTimeout);
      });
}

}  // namespace lockstep::test::internal
