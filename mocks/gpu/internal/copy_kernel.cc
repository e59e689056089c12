// `copy_`, the one operator that may cross devices. What it waits for depends on its direction.

#include <ATen/NativeFunctions.h>
#include <torch/library.h>

#include "lockstep/mocks/gpu/internal/cpu_call.h"
#include "lockstep/mocks/gpu/internal/memory.h"
#include "lockstep/mocks/gpu/internal/plain_copy.h"
#include "lockstep/mocks/gpu/internal/registration.h"

namespace lockstep::test::gpu_internal {
namespace {

constexpr std::string_view kCopy = "aten::copy_";

/// It runs on the source's stream, and the destination's stream is tied to it on both sides.
void order_between_gpus(const at::Tensor& to, const at::Tensor& from) {
  const Context& source = context_of(from.storage());
  const Context& destination = context_of(to.storage());
  check_same_process(kCopy, destination, source);
  Order& order = source.process().order();
  Stream& stream = source.current_stream();
  const bool crosses = &source != &destination;
  if (crosses) order.wait(stream, order.mark(destination.current_stream()));
  note_access(from.storage(), {.region = Region(from), .name = kCopy, .stream = &stream});
  note_access(to.storage(),
              {.region = Region(to), .writes = true, .name = kCopy, .stream = &stream});
  if (crosses) order.wait(destination.current_stream(), order.mark(stream));
}

/// A GPU can reach only pinned memory by itself. For any other the host does its part at once,
/// which on the way down means waiting for the values.
void order_with_host(const at::Tensor& gpu, const at::Tensor& host, bool upward,
                     bool non_blocking) {
  const Context& context = context_of(gpu.storage());
  Process& process = context.process();
  Stream& stream = context.current_stream();
  const bool pinned = host.is_non_overlapping_and_dense() && is_pinned(host.storage().data());
  const bool blocks = !non_blocking || (!pinned && !upward);
  const auto stack = pinned && !blocks ? take_stack() : nullptr;
  note_access(gpu.storage(),
              {.region = Region(gpu), .writes = upward, .name = kCopy, .stack = stack});
  if (blocks) process.synchronize(stream);
  process.host_watch().note(host, {.region = Region(host),
                                   .writes = !upward,
                                   .name = kCopy,
                                   .stream = stack ? &stream : nullptr,
                                   .stack = stack});
}

at::Tensor& copy(at::Tensor& self, const at::Tensor& source, bool non_blocking) {
  if (self.is_same(source)) return self;
  if (DryRun* dry = current_dry_run()) {
    dry->copy(self, source, non_blocking);
    return self;
  }
  if (self.is_cuda() && source.is_cuda()) {
    order_between_gpus(self, source);
  } else if (self.numel() > 0 && (self.is_cpu() || source.is_cpu())) {
    const bool upward = self.is_cuda();
    order_with_host(upward ? self : source, upward ? source : self, upward, non_blocking);
  }
  if (self.sizes() == source.sizes() && try_plain_copy(self, source)) return self;
  const CpuCall call(kCopy);
  at::Tensor target = self.is_cuda() ? host_view(self) : self;
  at::native::copy_(target, source.is_cuda() ? host_view(source) : source);
  return self;
}

}  // namespace

void register_copy_kernel(torch::Library& aten) { aten.impl("copy_", TORCH_FN(copy)); }

}  // namespace lockstep::test::gpu_internal
