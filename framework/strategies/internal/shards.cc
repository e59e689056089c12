#include "lockstep/framework/strategies/internal/shards.h"

#include <ATen/ATen.h>
#include <c10/core/DeviceGuard.h>

#include "lockstep/framework/state/internal/deferred.h"
#include "lockstep/framework/strategies/internal/placeholder.h"

namespace lockstep::internal {
namespace {

int64_t run_length_of(int64_t elements, const Communicator& ranks) {
  return (elements + ranks.world_size() - 1) / ranks.world_size();
}

/// Calls `copy` on matching parts of a flat tensor and of its [rank, run] columns of a buffer.
void pair_up(const at::Tensor& flat, const at::Tensor& columns, const auto& copy) {
  const int64_t run = columns.size(1);
  if (run == 0) return;
  const int64_t rows = flat.numel() / run;
  const int64_t rest = flat.numel() % run;
  copy(flat.narrow(0, 0, rows * run).view({rows, run}), columns.narrow(0, 0, rows));
  if (rest > 0) copy(flat.narrow(0, rows * run, rest), columns[rows].narrow(0, 0, rest));
}

at::Tensor all_gather_rows(const at::Tensor& own, const Communicator& ranks,
                           std::string_view purpose, CallSite site) {
  if (ranks.world_size() == 1) return own.unsqueeze(0);
  at::Tensor all = at::empty({ranks.world_size(), own.numel()}, own.options());
  ranks.start_all_gather(all, own, purpose, site).wait();
  return all;
}

at::Tensor reduce_scatter_rows(const at::Tensor& rows, const Communicator& ranks, CallSite site) {
  if (ranks.world_size() == 1) return rows[0];
  at::Tensor own = at::empty({rows.size(1)}, rows.options());
  ranks.start_reduce_scatter(own, rows, "gradients", site).wait();
  return own;
}

/// `length` elements of `slice` from `start` on, with zeros past its end.
at::Tensor padded(const at::Tensor& slice, int64_t start, int64_t length, at::Device device) {
  at::Tensor run = at::zeros({length}, at::dtype(slice.dtype()).device(device));
  const at::Tensor values = slice.detach().slice(0, start, start + length);
  run.narrow(0, 0, values.numel()).copy_(values);
  return run;
}

void resize_storage(const at::Tensor& tensor, size_t bytes) {
  const c10::DeviceGuard on(tensor.device());
  const c10::Storage& storage = tensor.storage();
  storage.set_data_ptr_noswap(storage.allocator()->allocate(bytes));
  storage.set_nbytes(bytes);
}

}  // namespace

at::Tensor slice_of(const at::Tensor& tensor, const Communicator& ranks) {
  const int64_t run = run_length_of(tensor.numel(), ranks);
  return tensor.reshape({-1}).slice(0, ranks.rank() * run, (ranks.rank() + 1) * run);
}

at::Tensor join_slices(const at::Tensor& slice, at::IntArrayRef sizes, const Communicator& ranks,
                       std::string_view purpose) {
  const int64_t elements = c10::multiply_integers(sizes);
  const at::Tensor own = padded(slice, 0, run_length_of(elements, ranks), ranks.device());
  return all_gather_rows(own, ranks, purpose, {}).view({-1}).narrow(0, 0, elements).view(sizes);
}

at::Tensor join_on_rank_zero(const at::Tensor& slice, at::IntArrayRef sizes,
                             const Communicator& ranks, std::string_view purpose) {
  if (ranks.world_size() == 1) return slice.detach().view(sizes);
  return fetch_or_defer(sizes, slice.scalar_type(), [=, sizes = sizes.vec()] {
    // A MiB or two at a time, so that the whole tensor exists only once.
    constexpr int64_t kPieceElements = 1 << 18;
    const int64_t run = run_length_of(c10::multiply_integers(sizes), ranks);
    const int64_t width = run_length_of(kPieceElements, ranks);
    const bool root = ranks.rank() == 0;
    at::Tensor whole;
    if (root) whole = at::empty({ranks.world_size(), run}, slice.scalar_type());
    const ScopedLabel label(purpose, {});
    for (int64_t start = 0; start < run; start += width) {
      const int64_t length = std::min(width, run - start);
      std::vector<at::Tensor> own{padded(slice, start, length, ranks.transport_device())};
      at::Tensor rows;
      std::vector<std::vector<at::Tensor>> outputs;
      if (root) rows = at::empty({ranks.world_size(), length}, own[0].options());
      if (root) outputs.push_back(rows.unbind());
      ranks.process_group()->gather(outputs, own)->wait();
      if (root) whole.narrow(1, start, length).copy_(rows);
    }
    return root ? whole.resize_(sizes) : whole;
  });
}

int64_t ShardedParameters::run_length(const Member& member) const {
  return run_length_of(member.parameter.numel(), ranks_);
}

void ShardedParameters::add(std::string name, const at::Tensor& parameter, CallSite site) {
  const at::Tensor values =
      parameter.variable_data()
          .to(ranks_.device(), parameter.scalar_type(), /*non_blocking=*/false,
              /*copy=*/transient_)
          .contiguous();
  ranks_.broadcast(values, 0, "initial parameters", site);
  Member& member = members_.emplace_back(Member{.name = std::move(name), .parameter = parameter});
  const at::Tensor slice = slice_of(values, ranks_);
  member.shard = (transient_ ? slice.clone() : slice)
                     .variable_data()
                     .set_requires_grad(parameter.requires_grad());
  if (transient_) {
    member.whole = values;
    member.placeholder = placeholder_like(parameter, ranks_.device());
    resize_storage(values, 0);
  }
  parameter.set_data(transient_ ? member.placeholder : values);
  width_ += run_length(member);
  bytes_ += parameter.numel() * parameter.element_size();
}

bool ShardedParameters::has_gradients() const {
  return std::ranges::any_of(
      members_, [](const Member& member) { return member.parameter.grad().defined(); });
}

void ShardedParameters::gather(CallSite site, bool keep) {
  const at::NoGradGuard no_grad;
  const at::Tensor own = at::zeros({width_}, members_.front().shard.options());
  int64_t offset = 0;
  for (const Member& member : members_) {
    own.narrow(0, offset, member.shard.numel()).copy_(member.shard);
    offset += run_length(member);
  }
  const at::Tensor all = all_gather_rows(own, ranks_, "sharded parameters", site);
  if (!keep) return;
  offset = 0;
  for (const Member& member : members_) {
    if (transient_) {
      if (member.whole.storage().nbytes() == 0) resize_storage(member.whole, member.whole.nbytes());
      member.parameter.set_data(member.whole);
    }
    pair_up(member.parameter.variable_data().view({-1}), all.narrow(1, offset, run_length(member)),
            [](const at::Tensor& flat, const at::Tensor& columns) { flat.copy_(columns); });
    offset += run_length(member);
  }
}

void ShardedParameters::release() {
  if (!transient_) return;
  for (const Member& member : members_) {
    member.parameter.set_data(member.placeholder);
    resize_storage(member.whole, 0);
  }
}

void ShardedParameters::reduce_gradients(bool may_be_unused, CallSite site) {
  const at::NoGradGuard no_grad;
  // After the gradients, each row has a count for each member: how many ranks have used it.
  const int64_t counts = may_be_unused ? std::ssize(members_) : 0;
  at::Tensor rows =
      at::zeros({ranks_.world_size(), width_ + counts}, members_.front().shard.options());
  int64_t offset = 0;
  for (int64_t i = 0; i < std::ssize(members_); offset += run_length(members_[i++])) {
    const at::Tensor gradient = std::exchange(members_[i].parameter.mutable_grad(), {});
    if (!gradient.defined()) continue;
    pair_up(gradient.reshape({-1}), rows.narrow(1, offset, run_length(members_[i])),
            [](const at::Tensor& flat, const at::Tensor& columns) { columns.copy_(flat); });
    if (may_be_unused) rows.select(1, width_ + i).fill_(ranks_.world_size());
  }
  const at::Tensor own =
      reduce_scatter_rows(std::exchange(rows, {}).div_(ranks_.world_size()), ranks_, site);
  const at::Tensor users = may_be_unused ? own.narrow(0, width_, counts).cpu() : at::Tensor();
  offset = 0;
  for (int64_t i = 0; i < std::ssize(members_); offset += run_length(members_[i++])) {
    const at::Tensor& shard = members_[i].shard;
    if (!shard.requires_grad() || (may_be_unused && users[i].item<double>() == 0)) continue;
    const at::Tensor average = own.narrow(0, offset, shard.numel());
    shard.mutable_grad() = shard.grad().defined() ? shard.grad().add_(average) : average.clone();
  }
}

}  // namespace lockstep::internal
