#include "lockstep/scenarios/internal/overlap_mistakes.h"

#include <ATen/ATen.h>
#include <c10/core/Event.h>
#include <c10/core/StreamGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include "lockstep/framework/errors.h"
#include "lockstep/framework/host/host.h"

namespace lockstep::test::internal {
namespace {

const Communicator& ranks_of(const EventContext& context) {
  const Communicator& ranks = context.callback.job().communicator();
  if (ranks.world_size() > 1) return ranks;
  throw MisconfigurationError("This event needs other ranks, but the job has only one.");
}

at::Device gpu_of(const EventContext& context) {
  const at::Device device = context.callback.job().device();
  if (device.is_cuda()) return device;
  throw MisconfigurationError("This event needs a GPU's streams, but the job runs on the CPU.");
}

/// One that nothing else uses, so that the Trainer's collectives neither wait for its calls nor
/// meet them.
Communicator own_group(const EventContext& context) {
  const Communicator& all = ranks_of(context);
  Communicator group(current_host().new_group(all.process_group(), {}), all.device());
  group.barrier({}, context.site);
  return group;
}

PendingCollective start_sum(const Communicator& ranks, const at::Tensor& tensor, CallSite site) {
  return ranks.start_all_reduce(tensor, Communicator::Op::SUM, {}, site);
}

at::Tensor four_ones(at::Device device) { return at::ones({4}, device); }

/// It starts after what the current stream holds.
c10::Stream branch_off(at::Device gpu) {
  const c10::impl::VirtualGuardImpl cuda(gpu.type());
  const c10::Stream side = cuda.getStreamFromGlobalPool(gpu);
  c10::Event start(gpu.type());
  start.record(cuda.getStream(gpu));
  start.block(side);
  return side;
}

}  // namespace

void touch_before_wait(const EventContext& context) {
  const Communicator& ranks = ranks_of(context);
  const at::Tensor tensor = four_ones(ranks.transport_device());
  PendingCollective sum = start_sum(ranks, tensor, context.site);
  tensor.div_(ranks.world_size());
  sum.wait();
}

void forget_wait(const EventContext& context) {
  const Communicator ranks = own_group(context);
  std::ignore = start_sum(ranks, four_ones(ranks.transport_device()), context.site);
}

void read_copy_early(const EventContext& context) {
  four_ones(gpu_of(context)).to(at::kCPU, at::kFloat, /*non_blocking=*/true).sum();
}

void race_streams(const EventContext& context) {
  const at::Tensor staged = four_ones(gpu_of(context));
  const c10::Stream side = branch_off(staged.device());
  {
    const c10::StreamGuard guard(side);
    staged.fill_(2);
  }
  staged.sum();
  side.synchronize();
}

void free_while_in_use(const EventContext& context) {
  const at::Device gpu = gpu_of(context);
  at::Tensor input = four_ones(gpu);
  const c10::Stream side = branch_off(gpu);
  {
    const c10::StreamGuard guard(side);
    input.sum();
  }
  input.reset();
  four_ones(gpu);
  side.synchronize();
}

void cross_groups(const EventContext& context) {
  std::array groups{own_group(context), own_group(context)};
  if (groups[0].rank() % 2 == 1) std::swap(groups[0], groups[1]);
  const at::Device device = groups[0].transport_device();
  PendingCollective first = start_sum(groups[0], four_ones(device), context.site);
  PendingCollective second = start_sum(groups[1], four_ones(device), context.site);
  first.wait();
  second.wait();
}

void reduce_strided(const EventContext& context) {
  const Communicator& ranks = ranks_of(context);
  const at::Tensor column = four_ones(ranks.transport_device()).view({2, 2}).select(1, 0);
  start_sum(ranks, column, context.site).wait();
}

void skip_backward_collective(const EventContext& context) {
  const Communicator ranks = own_group(context);
  const auto sum = [&](const at::Tensor& tensor) {
    const at::Tensor total = tensor.detach().clone();
    start_sum(ranks, total, context.site).wait();
    total.cpu();
  };
  const at::Tensor features = four_ones(ranks.transport_device()).requires_grad_();
  features.register_hook(sum);
  sum(features);
  if (ranks.rank() > 0) features.sum().backward();
  sum(features);
}

Action swap_with_neighbour(bool grouped) {
  return [grouped](const EventContext& context) {
    const Communicator& ranks = ranks_of(context);
    const int peer = ranks.rank() ^ 1;
    if (peer == ranks.world_size()) return;
    const ScopedLabel label({}, context.site);
    c10d::ProcessGroup& group = *ranks.process_group();
    const at::Device device = ranks.transport_device();
    std::vector mine{four_ones(device)};
    std::vector theirs{four_ones(device)};
    if (grouped) group.startCoalescing(device.type());
    std::vector works{group.send(mine, peer, 0), group.recv(theirs, peer, 0)};
    if (grouped) works = {group.endCoalescing(device.type())};
    for (const auto& work : works) work->wait();
    theirs[0].cpu();
  };
}

}  // namespace lockstep::test::internal
