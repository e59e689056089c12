#include "lockstep/framework/strategies/internal/mesh/gradient_flow.h"

#include <torch/csrc/autograd/function_hook.h>
#include <torch/csrc/autograd/variable.h>

#include "lockstep/framework/strategies/internal/replicas.h"

namespace lockstep::internal {
namespace {

struct GradientHook : torch::autograd::PostAccumulateGradHook {
  explicit GradientHook(std::function<void()> function) : call(std::move(function)) {}
  void operator()(const at::Tensor& /*parameter*/) override { call(); }
  std::function<void()> call;
};

bool is_on_several_stages(const FlatGroup& group) { return group.members()[0]->stages.size() > 1; }

}  // namespace

GradientFlow::GradientFlow(WeightStore& store, Mesh& mesh, FlowOptions options)
    : store_(store), mesh_(mesh), options_(options) {
  for (auto& [unit, groups] : store.transient_groups()) {
    for (FlatGroup& group : groups) {
      if (group.trains()) groups_.push_back(&group);
    }
  }
  for (FlatGroup& bucket : store.buckets()) groups_.push_back(&bucket);
  for (FlatGroup* group : groups_) {
    for (PlacedTensor* member : group->members()) {
      if (!member->trains) continue;
      torch::autograd::impl::set_post_acc_grad_hooks(
          member->tensor,
          std::make_unique<GradientHook>([=, this] { on_gradient(*member, *group); }));
    }
  }
}

GradientFlow::~GradientFlow() {
  for (const PlacedTensor& each : store_.tensors()) {
    if (each.trains) torch::autograd::impl::set_post_acc_grad_hooks(each.tensor, nullptr);
  }
}

void GradientFlow::begin_pass(bool last, CallSite site) {
  site_ = site;
  last_ = last;
  in_pass_ = true;
  next_bucket_ = 0;
  averaged_.clear();
  const bool hold_sums = std::exchange(stages_hold_sums_, false);
  for (const FlatGroup* group : groups_) {
    for (PlacedTensor* member : group->members()) {
      member->got_gradient = false;
      // If it has not been dropped since, the next sum must count it once.
      if (hold_sums && member->stages.back() != mesh_.stage()) member->held.mutable_grad().reset();
      member->used &= member->held.grad().defined() || member->tensor.grad().defined() ||
                      group->has_set_aside();
    }
  }
}

void GradientFlow::on_gradient(PlacedTensor& member, FlatGroup& group) {
  // A recomputed unit may hand on a gradient that is not there.
  if (!member.tensor.grad().defined()) return;
  member.got_gradient = member.used = true;
  if (group.kind() == FlatGroup::Kind::kTransient) return on_transient_gradient(group);
  // Ranks that agree on each unit's collectives as they go can have no others in between.
  if (!in_pass_ || (options_.uneven && !store_.transient_groups().empty())) return;
  // In a fixed order, so that all ranks make the same collectives however their gradients arrive.
  std::deque<FlatGroup>& buckets = store_.buckets();
  while (next_bucket_ < buckets.size() &&
         std::ranges::all_of(buckets[next_bucket_].members(), &PlacedTensor::got_gradient)) {
    pass_on(buckets[next_bucket_++]);
  }
}

void GradientFlow::pass_on(FlatGroup& bucket) {
  if (bucket.kind() == FlatGroup::Kind::kUnsliced) {
    if (combines_early()) average(bucket);
  } else if (last_ || options_.scatters_always) {
    scatter(bucket);
  } else if (bucket.is_narrow()) {
    bucket.set_gradients_aside();  // A sum of many would lose most of its digits.
  }
}

bool GradientFlow::combines_early() const {
  return last_ && in_pass_ && !options_.uneven && mesh_.replicas.world_size() > 1;
}

void GradientFlow::average(FlatGroup& group) {
  group.start_combining(mesh_.replicas, mesh_.replicas.world_size(), site_);
  averaged_.insert(&group);
}

void GradientFlow::scatter(FlatGroup& group) {
  finish_scatter();
  group.start_scatter(site_);
  scattering_ = &group;
  if (mesh_.shards.world_size() == 1) finish_scatter();
}

void GradientFlow::finish_scatter() {
  if (scattering_ == nullptr) return;
  FlatGroup& group = *std::exchange(scattering_, nullptr);
  group.finish_scatter();
  if (combines_early()) average(group);
}

void GradientFlow::check_all_used() const {
  if (options_.allows_unused || !(last_ || options_.scatters_always)) return;
  std::vector<std::string> unused;
  bool any_used = false;
  for (const PlacedTensor& each : store_.tensors()) {
    any_used |= each.got_gradient;
    if (each.trains && each.tensor.requires_grad() && !each.got_gradient && each.stages.size() == 1)
      unused.push_back(each.name);
  }
  if (!unused.empty()) throw_unused_parameters(unused, !any_used, site_);
}

void GradientFlow::end_pass() {
  std::deque<FlatGroup>& buckets = store_.buckets();
  while (next_bucket_ < buckets.size()) pass_on(buckets[next_bucket_++]);
  if (store_.slices() && (last_ || options_.scatters_always)) pass_on_late_gradients();
  finish_scatter();
  in_pass_ = false;
  if (last_) combine();
}

// A weight that two recomputed segments use gets a second gradient after its bucket has gone.
void GradientFlow::pass_on_late_gradients() {
  std::deque<FlatGroup>& buckets = store_.buckets();
  std::vector<double> late;
  late.reserve(buckets.size());
  for (const FlatGroup& bucket : buckets) late.push_back(bucket.has_gradients() ? 1 : 0);
  if (options_.uneven && !late.empty()) {
    late = mesh_.shards.reduce_numbers(late, Communicator::Op::MAX, "late gradients", site_);
  }
  for (size_t i = 0; i < late.size(); ++i) {
    if (late[i] > 0) scatter(buckets[i]);
  }
}

// A mean can be taken again, so what an earlier call has averaged need not be kept apart.
void GradientFlow::combine() {
  if (mesh_.replicas.world_size() > 1) {
    for (FlatGroup* group : groups_) {
      if (!averaged_.contains(group)) average(*group);
    }
    for (FlatGroup* group : groups_) {
      if (group->finish_combining()) average(*group);
      group->finish_combining();
    }
  }
  for (FlatGroup* group : groups_) {
    if (!is_on_several_stages(*group)) continue;
    group->start_combining(mesh_.on_stages(group->members()[0]->stages), 1, site_);
    group->finish_combining();
    stages_hold_sums_ = true;
  }
  drop_unused();
}

// A parameter that no rank has used gets no gradient, and so no weight decay.
void GradientFlow::drop_unused() {
  PlacedTensors& tensors = store_.tensors();
  const auto agree = [&](const Communicator& ranks, const auto& concerns) {
    std::vector<double> used;
    for (const PlacedTensor& each : tensors) {
      if (concerns(each)) used.push_back(each.used ? 1 : 0);
    }
    if (used.empty() || ranks.world_size() == 1) return;
    used = ranks.reduce_numbers(used, Communicator::Op::MAX, "used parameters", site_);
    auto next = used.begin();
    for (PlacedTensor& each : tensors) {
      if (concerns(each)) each.used = *next++ > 0;
    }
  };
  if (options_.uneven) agree(mesh_.data, [](const PlacedTensor& each) { return each.trains; });
  agree(mesh_.stage_hosts,
        [](const PlacedTensor& each) { return each.is_parameter && each.stages.size() > 1; });
  for (PlacedTensor& each : tensors) {
    each.used &= each.trains;
    if (each.trains && !each.used) each.held.mutable_grad().reset();
  }
}

}  // namespace lockstep::internal
