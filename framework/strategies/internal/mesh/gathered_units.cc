#include "lockstep/framework/strategies/internal/mesh/gathered_units.h"

#include <ATen/SequenceNumber.h>
#include <c10/util/ScopeExit.h>
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/graph_task.h>

namespace lockstep::internal {

GatheredUnits::GatheredUnits(WeightStore& store, Communicator shards) : shards_(std::move(shards)) {
  Unit* previous = nullptr;
  for (auto& [index, groups] : store.transient_groups()) {
    Unit& unit = units_[index];
    if (previous != nullptr) previous->next = &unit;
    previous = &unit;
    for (FlatGroup& group : groups) {
      unit.groups.push_back(static_cast<int>(groups_.size()));
      groups_.push_back(&group);
      unit_of_group_.push_back(&unit);
    }
  }
}

GatheredUnits::~GatheredUnits() {
  for (const auto& [parameter, hook] : hooks_) parameter.remove_hook(hook);
}

void GatheredUnits::train(GradientFlow& flow) {
  flow_ = &flow;
  flow.on_transient_gradient = [this](FlatGroup& group) {
    with_gradients_.insert(static_cast<int>(std::ranges::find(groups_, &group) - groups_.begin()));
  };
  for (size_t i = 0; i < groups_.size(); ++i) {
    for (const PlacedTensor* member : groups_[i]->members()) {
      if (!member->trains) continue;
      // By the whole, so that all tensor ranks turn at the same point.
      const int64_t elements = c10::multiply_integers(member->part.whole);
      unit_of_group_[i]->trained_elements += elements;
      // This kind of hook also runs within a recomputed unit, as each gradient is found.
      hooks_.emplace_back(member->tensor,
                          member->tensor.register_hook([this, elements](const at::Tensor&) {
                            on_partial_gradient(elements);
                          }));
    }
  }
}

void GatheredUnits::set_uneven(bool uneven) {
  drop_what_is_ahead();
  uneven_ = uneven;
}

void GatheredUnits::drop_what_is_ahead() {
  if (ahead_ == nullptr) return;
  for (const int group : std::exchange(ahead_, nullptr)->groups) groups_[group]->free();
}

void GatheredUnits::gather_ahead(Unit* unit) {
  if (uneven_ || unit == nullptr || unit == ahead_ || unit->users > 0) return;
  drop_what_is_ahead();
  for (const int group : unit->groups) groups_[group]->start_gather(site_);
  ahead_ = unit;
}

void GatheredUnits::acquire(Unit& unit) {
  if (unit.users == 0) {
    if (ahead_ != &unit) {
      drop_what_is_ahead();
      for (const int group : unit.groups) obtain(group, Need::kGather);
    }
    ahead_ = nullptr;
    for (const int group : unit.groups) {
      groups_[group]->finish_gather();
      groups_[group]->show();
    }
  }
  ++unit.users;
}

void GatheredUnits::release(Unit& unit, bool keeps) {
  if (--unit.users > 0) return;
  for (const int group : unit.groups) groups_[group]->hide();
  if (keeps && !uneven_ && ahead_ == nullptr) {
    ahead_ = &unit;
  } else {
    for (const int group : unit.groups) groups_[group]->free();
  }
}

void GatheredUnits::run(int index, UnitCall& call, c10::function_ref<void()> compute) {
  if (!units_.contains(index)) return compute();
  Unit& unit = units_.at(index);
  // Within a backward pass it is being recomputed. Otherwise one has ended that the user started.
  const bool again = torch::autograd::get_current_graph_task_id() >= 0;
  if (!again && std::exchange(in_backward_, false)) leave_backward(0);
  const auto visit = std::make_shared<Visit>(
      Visit{&unit, running_.empty() ? nullptr : running_.back(), again ? nullptr : latest_});
  acquire(unit);
  running_.push_back(visit);
  // The backward pass begins with the last unit.
  const bool keeps = !again && unit.next == nullptr && at::GradMode::is_enabled();
  const auto leave = c10::make_scope_exit([&] {
    running_.pop_back();
    release(unit, keeps);
  });
  if (!again) {
    if (latest_ != nullptr) latest_->next = &unit;
    latest_ = &unit;
    gather_ahead(unit.next);
  }
  const uint64_t first_node = at::sequence_number::peek();
  compute();
  hook_results(call, visit, first_node);
}

// Autograd runs the latest nodes first. So a hook on the unit's last node runs before any other of
// its nodes does, and after all those of later units.
void GatheredUnits::hook_results(UnitCall& call, const VisitPtr& visit, uint64_t first_node) {
  const uint64_t last_node = at::sequence_number::peek() - 1;
  call.for_each_result([&](at::Tensor& result) {
    if (!result.defined()) return;
    const auto is_viewed = [&](int group) {
      return result.has_storage() && result.is_alias_of(groups_[group]->members()[0]->tensor);
    };
    // A view loses its hook if the next layer changes it in place.
    const bool is_last = result.grad_fn() && result.grad_fn()->sequence_nr() == last_node &&
                         last_node >= first_node && !result.is_view();
    if (std::ranges::any_of(visit->unit->groups, is_viewed) || (result.requires_grad() && !is_last))
      result = result.clone();
    if (!result.requires_grad()) return;
    result.register_hook([self = std::weak_ptr(self_), visit](const at::Tensor& /*gradient*/) {
      if (const auto alive = self.lock()) (*alive)->begin_backward(visit);
    });
  });
}

void GatheredUnits::end_forward() {
  if (latest_ != nullptr) std::exchange(latest_, nullptr)->next = nullptr;
}

void GatheredUnits::begin_backward(const VisitPtr& visit) {
  in_backward_ = true;
  std::vector<VisitPtr> wanted;
  for (VisitPtr each = visit; each; each = each->outer) wanted.insert(wanted.begin(), each);
  if (wanted == running_) return;
  leave_backward(std::ranges::mismatch(running_, wanted).in1 - running_.begin());
  while (running_.size() < wanted.size()) {
    acquire(*wanted[running_.size()]->unit);
    running_.push_back(wanted[running_.size()]);
  }
  // The later unit's gradients leave during the first half of this one, and the earlier unit comes
  // during the second. They share one link anyway, and so only one of them takes memory at a time.
  to_gather_ = visit->before;
  const bool link_is_busy = flow_ != nullptr && flow_->is_scattering();
  elements_to_wait_for_ = link_is_busy ? visit->unit->trained_elements / 2 : 0;
  on_partial_gradient(0);
}

void GatheredUnits::on_partial_gradient(int64_t elements) {
  elements_to_wait_for_ -= elements;
  if (to_gather_ == nullptr || elements_to_wait_for_ > 0) return;
  if (flow_ != nullptr) flow_->finish_scatter();
  gather_ahead(std::exchange(to_gather_, nullptr));
}

void GatheredUnits::leave_backward(size_t depth) {
  to_gather_ = nullptr;
  for (; running_.size() > depth; running_.pop_back()) release(*running_.back()->unit);
  for (const int group : std::set(with_gradients_)) {
    if (unit_of_group_[group]->users > 0) continue;
    if (groups_[group]->has_gradients()) obtain(group, Need::kScatter);
    with_gradients_.erase(group);
  }
}

void GatheredUnits::finish() {
  end_forward();
  leave_backward(0);
  in_backward_ = false;
  while (uneven_ && negotiate(0) != 0) {
  }
}

void GatheredUnits::obtain(int group, Need need) {
  const int request = 2 * (group + 1) + static_cast<int>(need);
  if (!uneven_) return serve(request, /*own=*/true);
  while (negotiate(request) != request) {
  }
}

int GatheredUnits::negotiate(int request) {
  const auto agreed = static_cast<int>(shards_.reduce_numbers(
      {static_cast<double>(request)}, Communicator::Op::MAX, "which layer is next", site_)[0]);
  if (agreed != 0) serve(agreed, agreed == request);
  return agreed;
}

void GatheredUnits::serve(int request, bool own) {
  FlatGroup& group = *groups_[request / 2 - 1];
  if (static_cast<Need>(request % 2) == Need::kScatter) return flow_->scatter(group);
  const bool in_use = group.is_gathered();
  group.start_gather(site_);
  if (own) return;
  in_use ? group.finish_gather() : group.free();
}

}  // namespace lockstep::internal
