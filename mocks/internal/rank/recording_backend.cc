#include "lockstep/mocks/internal/rank/recording_backend.h"

#include <algorithm>

#include <torch/csrc/autograd/graph_task.h>
#include <torch/csrc/distributed/c10d/Utils.hpp>

#include "lockstep/mocks/gpu/internal/memory.h"
#include "lockstep/mocks/gpu/internal/registration.h"
#include "lockstep/mocks/internal/rank/caller.h"
#include "lockstep/mocks/internal/rank/layout.h"

namespace lockstep::test::internal {
namespace {

bool is_virtual(at::Device device) {
  return device.is_cuda() && gpu_internal::register_virtual_gpus();
}

bool holds_final_values(const at::Tensor& tensor) {
  return !is_virtual(tensor.device()) || gpu_internal::unwritten(tensor).ticks().empty();
}

double factor_of(const c10d::ReduceOp& op) {
  const auto& given = static_cast<const c10d::NCCLPreMulSumSupplement&>(*op.supplement_);
  return given.tensor_factor.defined() ? cpu_alias(given.tensor_factor).item<double>()
                                       : given.double_factor;
}

/// One tensor of a call, and what the call does to it.
struct Use {
  at::Tensor tensor;
  bool writes;
  size_t call;
};

void add_uses(const Call& call, size_t index, int rank, Rules rules,
              c10::SmallVectorImpl<Use>& uses) {
  if (call.is_in_place()) {
    // Gloo's reduce uses every rank's tensor as scratch space.
    const bool only_gives =
        call.operation == Operation::kBroadcast
            ? call.root == rank
            : call.operation == Operation::kReduce && call.root != rank && rules == Rules::kNccl;
    return uses.push_back({call.outputs.front(), !only_gives, index});
  }
  for (const at::Tensor& input : call.inputs) uses.push_back({input, false, index});
  for (const at::Tensor& output : call.outputs) uses.push_back({output, true, index});
}

void move_to_host(Call& call) {
  for (auto* side : {&call.inputs, &call.outputs}) {
    for (at::Tensor& tensor : *side)
      tensor = gpu_internal::tensor_over(gpu_internal::host_storage(tensor.storage()), tensor);
  }
}

}  // namespace

RecordingBackend::RecordingBackend(int id, Rules rules, int rank, int size,
                                   std::chrono::milliseconds timeout)
    : CallBackend(rank, size),
      id_(id),
      rules_(rules),
      blocking_wait_(rules == Rules::kNccl &&
                     c10d::getCvarBool({"TORCH_NCCL_BLOCKING_WAIT", "NCCL_BLOCKING_WAIT"}, false)),
      timeout_(timeout) {}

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

Request RecordingBackend::describe(const Call& call, Rank& process) {
  enforce(rules_, call);
  Request request;
  const Label& label = current_label();
  std::string caller = label.purpose.empty() && label.site.line == 0 ? describe_caller() : "";

  const at::Device device = device_of(call, process);
  if (device.is_cuda()) {
    last_gpu_ = device;
    request.physical_gpu = process.gpus().physical(device.index());
    process.record.last_collective_gpu = request.physical_gpu;
    process.record.last_collective_device = static_cast<uint8_t>(device.index());
  }
  if (device.is_cuda() && call.operation == Operation::kBarrier) {
    process.record.barrier_devices.insert(device.index());
    const std::string activity = caller.empty() ? "barrier" : "barrier at " + caller;
    process.activity = activity;
    process.gpus().touch(device.index());
    process.activity = {};
  }

  if (process.probe && call.reduces() && std::ranges::all_of(call.inputs, holds_final_values)) {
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
                     .root = call.root,
                     .in_backward = torch::autograd::get_current_graph_task_id() >= 0};
  if (const at::Tensor share = call.share(); share.defined()) {
    request.summary.dtype = share.scalar_type();
    request.summary.shape.assign(share.sizes().begin(), share.sizes().end());
  }
  request.rank = rank_;
  request.tag = call.tag;
  if (call.operation == Operation::kAllToAll) {
    for (const at::Tensor& piece : call.inputs) request.elements_sent.push_back(piece.numel());
    for (const at::Tensor& piece : call.outputs) request.elements_expected.push_back(piece.numel());
  } else if (call.is_uneven()) {
    for (const at::Tensor& part : call.whole()) request.elements_expected.push_back(part.numel());
  }
  return request;
}

void RecordingBackend::startCoalescing() {
  if (rules_ == Rules::kGloo) return CallBackend::startCoalescing();
  TORCH_CHECK(!batch_, "startCoalescing was called twice without endCoalescing.");
  batch_.emplace();
}

CallBackend::WorkPtr RecordingBackend::endCoalescing() {
  if (rules_ == Rules::kGloo) return CallBackend::endCoalescing();
  TORCH_CHECK(batch_, "endCoalescing was called without startCoalescing.");
  std::vector<Described> calls = *std::exchange(batch_, std::nullopt);
  if (calls.empty()) return nullptr;
  Rank& process = caller();
  if (!process.check_alive()) return c10::make_intrusive<QueuedWork>(rank_, QueuedWork::Launch());
  for (Described& each : calls) each.call.is_coalesced = true;
  return launch(calls, process);
}

CallBackend::WorkPtr RecordingBackend::start(std::span<Call> calls) {
  Rank& process = caller();
  const auto without_effect = [&] {
    return c10::make_intrusive<QueuedWork>(rank_, QueuedWork::Launch{.outputs = calls[0].outputs});
  };
  if (!process.check_alive()) return without_effect();
  const gpu_internal::Unwatched unwatched;
  c10::SmallVector<Described, 1> described;
  for (Call& call : calls) {
    Request request = describe(call, process);
    described.push_back({batch_ ? call : std::move(call), std::move(request)});
  }
  if (!batch_) return launch({described.begin(), described.end()}, process);
  for (Described& each : described) {
    const at::Device device = each.request.summary.device;
    TORCH_CHECK_VALUE(batch_->empty() || batch_->front().request.summary.device == device,
                      "Coalesced calls must be on one GPU, but got ",
                      batch_->front().request.summary.device, " and ", device, ".");
    batch_->push_back(std::move(each));
  }
  return calls[0].is_async ? without_effect() : nullptr;
}

gpu_internal::Stream& RecordingBackend::choose_stream(std::span<Described> calls,
                                                      gpu_internal::Process& gpus) {
  gpu_internal::Order& order = gpus.order();
  const auto& [first, request] = calls.front();
  if (rules_ == Rules::kGloo) {
    gpu_internal::Stream& thread = order.idle_host_stream();
    if (first.operation == Operation::kBarrier) order.wait(thread, under_way_);
    return thread;
  }
  const c10::DeviceIndex gpu = request.summary.device.index();
  const bool between_two = is_transfer(first.operation) && !first.is_coalesced;
  const auto [communicator, is_new] =
      communicators_.try_emplace({gpu, between_two ? first.root : -1});
  if (is_new) communicator->second = &order.new_backend_stream(gpu);
  // A group that is bound to a device has made its communicator already.
  calls.front().request.connects = is_new && !getBoundDeviceId();
  calls.front().request.between_two = between_two;
  if (calls.back().call.is_async) return *communicator->second;
  // NCCL runs a communicator's calls in turn, whichever stream each is on.
  gpu_internal::Stream& current = gpus.context(gpu).current_stream();
  order.wait(current, order.mark(*communicator->second));
  return current;
}

QueuedWork::Waits RecordingBackend::how_to_wait(const CallSummary& call) const {
  using Waits = QueuedWork::Waits;
  if (call.device.is_cuda() && !is_virtual(call.device)) return Waits::kHardware;
  if (rules_ == Rules::kGloo || blocking_wait_) return Waits::kHost;
  return call.operation == Operation::kBarrier ? Waits::kStreamAndHost : Waits::kStream;
}

// Watching host memory slows every CPU operator, and the Trainer has a vote under way during each
// step, in a tensor that the program cannot reach.
bool RecordingBackend::is_worth_watching(const CallSummary& call) {
  if (call.in_backward || call.site.line == 0) return true;
  if (last_file_.first != call.site.file)
    last_file_ = {call.site.file, is_lockstep_source(call.site.file)};
  return !last_file_.second;
}

CallBackend::WorkPtr RecordingBackend::launch(std::span<Described> calls, Rank& process) {
  gpu_internal::Process& gpus = process.gpu_state();
  gpu_internal::Order& order = gpus.order();
  const Call& first = calls.front().call;
  const CallSummary& summary = calls.front().request.summary;
  const bool on_virtual_gpu = is_virtual(summary.device);
  const bool watched = summary.device.is_cpu() && is_worth_watching(summary);
  const bool on_current_stream = rules_ == Rules::kNccl && !calls.back().call.is_async;
  // Gloo's barrier leaves out transfers, and its flat reduce-scatter ends only inside wait().
  const bool barrier_waits =
      rules_ == Rules::kGloo && !is_transfer(first.operation) && !(first.flat && first.reduces());
  const bool honours_timeout = rules_ == Rules::kGloo && first.timeout != c10d::kUnsetTimeout;
  const auto timeout = honours_timeout ? first.timeout : timeout_;

  QueuedWork::Launch launch{.process = gpus.shared_from_this(),
                            .waits = how_to_wait(summary),
                            .device = summary.device,
                            .stream = &choose_stream(calls, gpus)};
  const bool connects = calls.front().request.connects;
  if (on_virtual_gpu)
    order.wait(*launch.stream, order.mark(gpus.context(launch.device.index()).current_stream()));

  const std::vector<int64_t> after = order.last_unsettled(order.mark(*launch.stream));
  const auto collectives = std::ranges::count_if(calls, [](const Described& each) {
    return each.call.is_coalesced && !is_transfer(each.call.operation);
  });
  const int64_t first_id = process.calls_started;
  c10::SmallVector<Use, 2> uses;
  for (size_t i = 0; i < calls.size(); ++i) {
    auto& [call, request] = calls[i];
    request.id = process.calls_started++;
    request.launch = first_id;
    request.after = after;
    request.coalesced = static_cast<int>(collectives);
    launch.outputs.insert(launch.outputs.end(), call.outputs.begin(), call.outputs.end());
    if (launch.waits == QueuedWork::Waits::kHardware) continue;
    if (auto warning = view_as_backend_does(rules_, request.summary, call))
      process.record.warnings.push_back(std::move(*warning));
    if (call.reduce_operator == c10d::ReduceOp::PREMUL_SUM)
      call.factor = factor_of(call.reduce_operator);
    const size_t known = uses.size();
    if (on_virtual_gpu || watched) add_uses(call, i, rank_, rules_, uses);
    if (!on_virtual_gpu) continue;
    for (const Use& use : std::span(uses).subspan(known)) {
      if (is_transfer(call.operation)) {
        gpu_internal::record_stream(use.tensor.storage().data_ptr(), *launch.stream);
      } else if (!on_current_stream) {
        launch.held.push_back(use.tensor);
      }
    }
    move_to_host(call);
  }

  launch.calls = post(calls, timeout);
  const c10::SmallVector<gpu_internal::DeferredPtr, 1> deferred(launch.calls.begin(),
                                                                launch.calls.end());
  for (size_t i = 0; i < deferred.size(); ++i) deferred[i]->id = first_id + static_cast<int64_t>(i);
  launch.end = order.defer(*launch.stream, {deferred.begin(), deferred.end()});
  if (barrier_waits) under_way_.add(launch.end);
  for (const Use& use : uses) {
    gpu_internal::Access access{.region = gpu_internal::Region(use.tensor),
                                .writes = use.writes,
                                .stream = launch.stream,
                                .call = deferred[use.call]};
    on_virtual_gpu ? gpu_internal::note_access(use.tensor.storage(), std::move(access))
                   : gpus.host_watch().note(use.tensor, std::move(access));
  }

  if (connects) launch.calls.front()->wait({.only_to_connect = true});
  auto work = c10::make_intrusive<QueuedWork>(rank_, std::move(launch));
  if (!on_current_stream) return work;
  work->wait(kNoTimeout);
  return nullptr;
}

}  // namespace lockstep::test::internal
