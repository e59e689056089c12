#include "lockstep/framework/strategies/internal/mesh/flat_group.h"

#include <ATen/ATen.h>
#include <c10/core/DeviceGuard.h>

#include "lockstep/framework/strategies/internal/placeholder.h"

namespace lockstep::internal {
namespace {

constexpr int64_t kAlignment = 8;  // Elements. Tensor cores want 16 bytes.

int64_t round_up(int64_t count, int64_t multiple) {
  return (count + multiple - 1) / multiple * multiple;
}

void resize_storage(const at::Tensor& tensor, size_t bytes) {
  const c10::DeviceGuard on(tensor.device());
  const c10::Storage& storage = tensor.storage();
  storage.set_data_ptr_noswap(storage.allocator()->allocate(bytes));
  storage.set_nbytes(bytes);
}

}  // namespace

FlatGroup::FlatGroup(std::vector<PlacedTensor*> members, Kind kind, at::ScalarType working,
                     const Mesh& mesh, const FlatGroup* twin)
    : members_(std::move(members)), kind_(kind), shards_(mesh.shards) {
  if (kind == Kind::kUnsliced) return;
  int64_t length = 0;
  for (const PlacedTensor* member : members_) {
    offsets_.push_back(length);
    length = round_up(length + c10::multiply_integers(member->part.block.sizes), kAlignment);
  }
  run_ = std::max<int64_t>(round_up(length, shards_.world_size()) / shards_.world_size(), 1);
  const int64_t start = shards_.rank() * run_;
  const auto options = at::dtype(members_[0]->dtype).device(shards_.device());
  const bool resident = kind == Kind::kResident;
  if (twin != nullptr) {
    whole_ = twin->whole_;
    own_ = twin->own_;
  } else {
    whole_ = at::empty({run_ * shards_.world_size()}, options.dtype(working));
    const bool apart = !resident || whole_.dtype() != options.dtype();
    own_ = (apart ? at::empty({run_}, options) : whole_.narrow(0, start, run_)).zero_();
  }

  for (size_t i = 0; i < members_.size(); ++i) {
    PlacedTensor& member = *members_[i];
    Part& part = member.part;
    const int64_t size = c10::multiply_integers(part.block.sizes);
    part.begin = std::clamp<int64_t>(start - offsets_[i], 0, size);
    part.end = std::clamp<int64_t>(start + run_ - offsets_[i], 0, size);
    part.first = mesh.stage() == member.stages.back() && mesh.replicas.rank() == 0 &&
                 (member.split || mesh.tensor.rank() == 0);
    member.held = own_.narrow(0, start_in_own(i), part.size()).variable_data();
    views_.push_back(whole_.narrow(0, offsets_[i], size).view(part.block.sizes).variable_data());
    if (resident) {
      const at::Tensor values = member.tensor.variable_data();
      views_[i].copy_(values);
      if (is_narrow()) member.held.copy_(values.reshape({-1}).slice(0, part.begin, part.end));
      member.tensor.set_data(views_[i]);
    } else {
      placeholders_.push_back(placeholder(part.block.sizes, working, shards_.device()));
    }
  }
  if (!resident) free();
}

int64_t FlatGroup::start_in_own(size_t member) const {
  return std::clamp<int64_t>(offsets_[member] - shards_.rank() * run_, 0, run_);
}

bool FlatGroup::trains() const { return std::ranges::any_of(members_, &PlacedTensor::trains); }

void FlatGroup::start_gather(CallSite site) {
  if (kind_ == Kind::kUnsliced) return;
  gathering_.wait();
  if (!is_gathered()) resize_storage(whole_, whole_.nbytes());
  const at::Tensor own = whole_.narrow(0, shards_.rank() * run_, run_);
  if (!own.is_alias_of(own_)) own.copy_(own_);
  if (shards_.world_size() > 1)
    gathering_ = shards_.start_all_gather(whole_, own, "sharded parameters", site);
}

void FlatGroup::show() const {
  for (size_t i = 0; i < members_.size(); ++i) members_[i]->tensor.set_data(views_[i]);
}

void FlatGroup::hide() const {
  for (size_t i = 0; i < members_.size(); ++i) members_[i]->tensor.set_data(placeholders_[i]);
}

void FlatGroup::free() {
  gathering_.wait();
  resize_storage(whole_, 0);
}

bool FlatGroup::has_gradients() const {
  return std::ranges::any_of(
      members_, [](const PlacedTensor* member) { return member->tensor.grad().defined(); });
}

at::Tensor FlatGroup::take_gradients() {
  const bool adds = aside_.defined();
  at::Tensor flat = adds ? std::exchange(aside_, {}) : at::empty(whole_.sizes(), own_.options());
  for (size_t i = 0; i < members_.size(); ++i) {
    const at::Tensor gradient = std::exchange(members_[i]->tensor.mutable_grad(), {});
    const int64_t end = i + 1 < members_.size() ? offsets_[i + 1] : flat.numel();
    int64_t next = offsets_[i];
    if (gradient.defined()) {
      members_[i]->used = true;
      const at::Tensor place = flat.narrow(0, next, gradient.numel()).view(gradient.sizes());
      adds ? place.add_(gradient.detach()) : place.copy_(gradient.detach());
      next += gradient.numel();
    }
    if (!adds && next < end) flat.slice(0, next, end).zero_();
  }
  return flat;
}

void FlatGroup::set_gradients_aside() { aside_ = take_gradients(); }

void FlatGroup::start_scatter(CallSite site) {
  finish_scatter();
  scattered_ = take_gradients();
  if (shards_.world_size() == 1) return;
  const at::Tensor all = std::exchange(scattered_, at::empty_like(own_));
  scattering_ = shards_.start_reduce_scatter(scattered_, all, "gradients", site);
}

void FlatGroup::finish_scatter() {
  if (!scattered_.defined()) return;
  scattering_.wait();
  finish_combining();
  if (shards_.world_size() > 1) scattered_.div_(shards_.world_size());
  add_to_held(std::exchange(scattered_, {}), /*by_runs=*/true);
}

bool FlatGroup::add_to_held(const at::Tensor& flat, bool by_runs) {
  bool had_any = false;
  int64_t offset = 0;
  for (size_t i = 0; i < members_.size(); ++i) {
    if (!members_[i]->trains) continue;
    const at::Tensor& held = members_[i]->held;
    const at::Tensor own =
        flat.narrow(0, by_runs ? start_in_own(i) : offset, held.numel()).view(held.sizes());
    offset += held.numel();
    had_any |= held.grad().defined();
    held.mutable_grad() = held.grad().defined() ? held.grad().add_(own) : own.variable_data();
  }
  return had_any;
}

void FlatGroup::start_combining(const Communicator& ranks, int divisor, CallSite site) {
  finish_combining();
  std::vector<at::Tensor> gradients;
  for (PlacedTensor* member : members_) {
    if (!member->trains) continue;
    const at::Tensor& held = member->held;
    const at::Tensor gradient = std::exchange(held.mutable_grad(), {});
    member->used |= gradient.defined() && !member->is_sliced();
    gradients.push_back(gradient.defined() ? gradient.detach().reshape({-1})
                                           : at::zeros({held.numel()}, held.detach().options()));
  }
  combined_ = at::cat(gradients);
  if (divisor > 1) combined_.div_(divisor);
  if (combined_.numel() > 0)
    combining_ = ranks.start_all_reduce(combined_, Communicator::Op::SUM, "gradients", site);
}

bool FlatGroup::finish_combining() {
  if (!combined_.defined()) return false;
  combining_.wait();
  return add_to_held(std::exchange(combined_, {}), /*by_runs=*/false);
}

}  // namespace lockstep::internal
