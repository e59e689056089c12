#include "lockstep/mocks/internal/dry/dry_backend.h"

#include "lockstep/framework/collectives/label.h"
#include "lockstep/framework/errors.h"
#include "lockstep/mocks/gpu/internal/futures.h"
#include "lockstep/mocks/gpu/internal/memory.h"

namespace lockstep::test::internal {
namespace {

// NCCL takes about 9.2 MiB for each channel and incoming connection.
constexpr int64_t kChannelBytes = (4 << 20) + 4'915'200 + (512 << 10);
constexpr int64_t kChannelsOfGroup = 24;
constexpr int64_t kChannelsOfPair = 4;

template <typename Function>
void for_each_tensor_of(const Call& call, const Function& function) {
  for (const auto* side : {&call.inputs, &call.outputs}) std::ranges::for_each(*side, function);
}

}  // namespace

class DryBackend::Work final : public c10d::Work {
 public:
  Work(c10::intrusive_ptr<DryBackend> backend, std::span<const Call> calls)
      : c10d::Work(backend->getRank()),
        backend_(std::move(backend)),
        calls_(calls.begin(), calls.end()) {
    for (const Call& call : calls_) {
      const at::Tensor values =
          call.inputs.size() == 1 ? DryMemory::values_of(call.inputs[0]) : at::Tensor();
      rounds_.push_back(backend_->exchange_.post(backend_->group_, rank_, call, values));
      outputs_.insert(outputs_.end(), call.outputs.begin(), call.outputs.end());
    }
  }

  bool wait(std::chrono::milliseconds /*timeout*/) override {
    take_values();
    if (gpu != nullptr) gpu->process().order().wait(gpu->current_stream(), end);
    calls_.clear();  // NCCL holds the inputs until now.
    return true;
  }
  void synchronize() override { wait(kNoTimeout); }
  bool isCompleted() override { return wait(kNoTimeout); }
  std::vector<at::Tensor> result() override { return outputs_; }
  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override {
    take_values();
    if (gpu != nullptr) return gpu_internal::future_of_stream(outputs_, gpu->device(), end);
    return gpu_internal::future_of_host(outputs_, [] {});
  }

  gpu_internal::Context* gpu = nullptr;
  gpu_internal::Mark end;

 private:
  void take_values() {
    const at::NoGradGuard no_grad;
    auto call = calls_.begin();
    for (const Exchange::RoundPtr& round : std::exchange(rounds_, {})) {
      const std::vector<at::Tensor>& outputs = call->outputs;
      std::vector<at::Tensor> values =
          backend_->exchange_.finish(*round, backend_->group_, *call++);
      values.resize(outputs.size());
      for (size_t i = 0; i < outputs.size(); ++i) {
        if (values[i].defined()) values[i] = values[i].reshape(outputs[i].sizes());
        if (outputs[i].is_cuda()) {
          DryMemory::set_values(outputs[i], values[i]);
        } else {
          values[i].defined() ? outputs[i].copy_(values[i]) : outputs[i].zero_();
        }
      }
    }
  }

  c10::intrusive_ptr<DryBackend> backend_;
  std::vector<Call> calls_;
  std::vector<Exchange::RoundPtr> rounds_;
  std::vector<at::Tensor> outputs_;
};

gpu_internal::Stream& DryBackend::stream_for(const Call& call, gpu_internal::Context& gpu) {
  const bool between_two = is_transfer(call.operation);
  gpu_internal::Stream*& stream = communicators_[between_two ? call.root : -1];
  if (stream == nullptr) {
    stream = &gpu.process().order().new_backend_stream(gpu.device().index());
    if (size_ > 1)
      gpu.take_outside(kChannelBytes * (between_two ? kChannelsOfPair : kChannelsOfGroup));
  }
  return *stream;
}

TapedCollective DryBackend::describe(const Call& call) {
  using Pattern = TapedCollective::Pattern;
  TapedCollective taped{.name = to_string(call.operation),
                        .purpose = std::string(current_label().purpose),
                        .ranks = size_,
                        .nodes = group_.nodes,
                        .meeting = group_.id,
                        .attendees = static_cast<int>(group_.run.size())};
  for (const auto* side : {&call.inputs, &call.outputs}) {
    double bytes = 0;
    for (const at::Tensor& each : *side) bytes += static_cast<double>(each.nbytes());
    taped.bytes = std::max(taped.bytes, bytes);
  }
  if (call.operation == Operation::kAllReduce) taped.pattern = Pattern::kReduce;
  if (is_transfer(call.operation)) {
    const auto node = [&](int rank) { return exchange_.node_of(group_.world_ranks[rank]); };
    taped.pattern = Pattern::kTransfer;
    taped.ranks = taped.attendees = 2;
    taped.nodes = node(rank_) == node(call.root) ? 1 : 2;
    taped.meeting = exchange_.pair_id(group_, rank_, call.root);
  }
  return taped;
}

CallBackend::WorkPtr DryBackend::start(std::span<Call> calls) {
  const auto work = c10::make_intrusive<Work>(
      c10::intrusive_ptr<DryBackend>::unsafe_reclaim_from_nonowning(this), calls);
  DryMemory& memory = gpus_.memory();
  for (const Call& call : calls) {
    if (!call.share().defined() || !call.share().is_cuda()) continue;
    if (name_ != "nccl") throw Error("An estimate knows NCCL's speed, but not Gloo's for GPUs.");
    gpu_internal::Context& gpu = gpu_internal::context_of(call.share().storage());
    TapedCollective taped = describe(call);
    memory.begin_operator(taped.name);
    for_each_tensor_of(call, [&](const at::Tensor& each) {
      memory.materialize(each);
      if (taped.purpose == "gradients") memory.classify(each, Holding::kGradients);
      if (taped.purpose == "sharded parameters") memory.classify(each, Holding::kBuffers);
    });
    gpu_internal::Order& order = gpu.process().order();
    gpu_internal::Stream& stream = stream_for(call, gpu);
    order.wait(stream, order.mark(gpu.current_stream()));
    memory.recorder.add(stream, std::move(taped));
    work->gpu = &gpu;
    work->end = order.mark(stream);
  }
  if (calls.back().is_async || name_ != "nccl") return work;
  work->wait(kNoTimeout);
  return nullptr;
}

}  // namespace lockstep::test::internal
