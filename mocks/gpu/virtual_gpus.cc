#include "lockstep/mocks/gpu/virtual_gpus.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include <c10/core/AutogradState.h>
#include <fmt/format.h>
#include <torch/csrc/autograd/engine.h>

#include "lockstep/framework/errors.h"
#include "lockstep/mocks/gpu/internal/memory.h"
#include "lockstep/mocks/gpu/internal/process.h"
#include "lockstep/mocks/gpu/internal/registration.h"

namespace lockstep::test {
namespace {

using gpu_internal::Context;

[[maybe_unused]] const bool kRegisteredAtStartUp = gpu_internal::register_virtual_gpus();

/// The driver enumerates GPUs in their physical order, however the cgroup lists them.
std::vector<int> accessible_gpus(const gpu_internal::Node& node,
                                 std::optional<std::vector<int>> listed) {
  if (!listed) {
    std::vector<int> all(node.gpus());
    std::iota(all.begin(), all.end(), 0);
    return all;
  }
  for (const int physical : *listed) {
    if (physical < 0 || physical >= node.gpus()) {
      throw MisconfigurationError(
          fmt::format("A process is given access to GPU {}, but {} has {} GPUs.", physical,
                      node.host_name(), node.gpus()));
    }
  }
  std::ranges::sort(*listed);
  listed->erase(std::unique(listed->begin(), listed->end()), listed->end());
  return *std::move(listed);
}

/// Autograd starts a thread for each device that it sees at its first backward pass, and refuses to
/// run in a child forked after that. Starting it on a thread that sees none leaves it without any.
void start_autograd_without_device_threads() {
  [[maybe_unused]] static const bool started = [] {
    torch::autograd::Engine::get_default_engine().initialize_device_threads_pool();
    return true;
  }();
}

}  // namespace

GpuNode::GpuNode(GpuNodeOptions options) {
  if (options.gpus < 0 || options.gpus > gpu_internal::kMaxGpus) {
    throw MisconfigurationError(fmt::format("{} is given {} GPUs, but a node can have 0 to {}.",
                                            options.host_name, options.gpus,
                                            gpu_internal::kMaxGpus));
  }
  if (options.memory_bytes < 0) {
    throw MisconfigurationError(
        fmt::format("The GPUs of {} are given {} bytes of memory, which is negative.",
                    options.host_name, options.memory_bytes));
  }
  if (options.gpus > 0 && options.backing != GpuBacking::kHardware &&
      !gpu_internal::register_virtual_gpus()) {
    throw MisconfigurationError(
        "This program links LibTorch's CUDA library, so it cannot have virtual GPUs as well. "
        "Link it without torch_cuda.");
  }
  node_ = std::make_shared<gpu_internal::Node>(
      std::move(options.host_name), options.gpus, options.memory_bytes,
      options.backing == GpuBacking::kSharedWithForks, options.allocator);
}

GpuProcess::GpuProcess(std::shared_ptr<GpuNode> node, GpuProcessOptions options) {
  if (!node) throw MisconfigurationError("A GpuProcess needs a node, but was given null.");
  const std::shared_ptr<GpuNode> owner = std::move(node);
  process_ = std::make_shared<gpu_internal::Process>(
      owner->node_, accessible_gpus(*owner->node_, std::move(options.accessible)), options.seed,
      gpu_internal::Process::Callbacks{.visible_devices = std::move(options.visible_devices),
                                       .on_first_touch = std::move(options.on_first_touch)});
}

GpuProcess::~GpuProcess() { process_->drop_callbacks(); }

gpu_internal::Process& gpu_internal::state_of(const GpuProcess& process) {
  return *process.process_;
}

int GpuProcess::device_count() const { return process_->device_count(); }

int GpuProcess::physical(int index) const { return process_->context(index).physical(); }

std::vector<int> GpuProcess::touched() const {
  std::vector<int> gpus;
  for (const auto& context : process_->known_contexts()) {
    if (context->touched()) gpus.push_back(context->physical());
  }
  std::ranges::sort(gpus);
  return gpus;
}

void GpuProcess::touch(int index) { process_->context(index).touch(); }

GpuUsage GpuProcess::usage(int index) const {
  const Context& context = process_->context(index);
  return {.allocated_bytes = context.allocated_bytes(),
          .peak_bytes = context.peak_bytes(),
          .free_bytes = context.free_bytes(),
          .total_bytes = process_->node().memory_bytes(),
          .reserved_bytes = context.reserved_bytes(),
          .peak_reserved_bytes = context.peak_reserved_bytes()};
}

int64_t GpuProcess::peak_bytes() const {
  int64_t peak = 0;
  for (const auto& context : process_->known_contexts()) {
    peak = std::max(peak, context->peak_bytes());
  }
  return peak;
}

int64_t GpuProcess::allocated_bytes() const {
  int64_t total = 0;
  for (const auto& context : process_->known_contexts()) total += context->allocated_bytes();
  return total;
}

int64_t GpuProcess::host_synchronizations() const { return process_->host_synchronizations(); }

ScopedGpuProcess::ScopedGpuProcess(std::shared_ptr<GpuProcess> process)
    : process_(std::move(process)),
      was_multithreaded_(c10::AutogradState::get_tls_state().get_multithreading_enabled()) {
  if (!process_)
    throw MisconfigurationError("A ScopedGpuProcess needs a process, but was given null.");
  if (gpu_internal::register_virtual_gpus()) start_autograd_without_device_threads();
  binding_ = std::make_unique<gpu_internal::ScopedBinding>(*process_->process_);
  c10::AutogradState::get_tls_state().set_multithreading_enabled(false);
}

ScopedGpuProcess::~ScopedGpuProcess() {
  c10::AutogradState::get_tls_state().set_multithreading_enabled(was_multithreaded_);
}

at::Tensor cpu_alias(const at::Tensor& tensor) {
  if (!tensor.defined()) return tensor;
  if (!tensor.is_cuda()) return tensor.detach();
  if (!gpu_internal::register_virtual_gpus()) {
    throw Error("cpu_alias was given a tensor on a real GPU, whose memory the CPU cannot read.");
  }
  if (const gpu_internal::Mark pending = gpu_internal::unwritten(tensor); !pending.ticks().empty())
    gpu_internal::context_of(tensor.storage()).process().order().hold(pending);
  return gpu_internal::tensor_over(gpu_internal::host_storage(tensor.storage()), tensor);
}

}  // namespace lockstep::test
