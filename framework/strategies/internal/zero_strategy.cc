#include "lockstep/framework/strategies/internal/zero_strategy.h"

#include <set>

#include <c10/util/ScopeExit.h>
#include <torch/csrc/autograd/function_hook.h>
#include <torch/csrc/autograd/variable.h>

#include "lockstep/framework/checkpoint/weights.h"
#include "lockstep/framework/internal/shared_memory.h"
#include "lockstep/framework/optim/clipping.h"
#include "lockstep/framework/strategies/internal/replicas.h"

namespace lockstep::internal {
namespace {

struct GradientHook : torch::autograd::PostAccumulateGradHook {
  explicit GradientHook(std::function<void()> function) : call(std::move(function)) {}
  void operator()(const at::Tensor& /*parameter*/) override { call(); }
  std::function<void()> call;
};

void refuse_ties_that_slices_would_part(const Module& module) {
  SharedMemory(module).refuse("ZeRO", [](const at::Tensor& one, const at::Tensor& other) {
    return one.is_contiguous() && other.is_contiguous() && one.numel() == other.numel() &&
           one.storage_offset() == other.storage_offset();  // They are cut into the same slices.
  });
}

}  // namespace

void ZeroStrategy::place(Module& module) {
  stage_ = kind().zero_stage;
  refuse_ties_that_slices_would_part(module);
  adopt(module);
  if (stage_ == 3) {
    check_same_model(module, communicator(), {});
    layers_.emplace(module, communicator(), originals_);
    watch_.emplace(
        "ZeRO stage 3 gathers a layer only while that runs it. Call the layers through forward, "
        "keep the parameter outside the Sequential, or set stage=2.");
    for (const Member* member : members()) watch_->add(member->name, member->placeholder);
  }
  Strategy::place(module);
}

std::vector<ZeroStrategy::Member*> ZeroStrategy::members() {
  std::vector<Member*> all;
  for (auto* units : {layers_ ? &layers_->units() : nullptr, &buckets_}) {
    if (units == nullptr) continue;
    for (ShardedParameters& unit : *units) {
      for (Member& member : unit.members()) all.push_back(&member);
    }
  }
  return all;
}

void ZeroStrategy::make_buckets() {
  std::set<const void*> taken;
  for (const Member* member : members()) taken.insert(member->parameter.unsafeGetTensorImpl());
  const int64_t cap = bucket_bytes(options().bucket_cap_mb);
  const auto parameters = module().named_parameters();
  // Gradients tend to arrive in the reverse order of the parameters.
  for (size_t i = parameters.size(); i-- > 0;) {
    const at::Tensor& parameter = parameters[i].value();
    if (!parameter.requires_grad() || !taken.insert(parameter.unsafeGetTensorImpl()).second)
      continue;
    if (buckets_.empty() || buckets_.back().bytes() >= cap ||
        buckets_.back().members().back().parameter.dtype() != parameter.dtype()) {
      buckets_.emplace_back(communicator(), /*transient=*/false);
    }
    buckets_.back().add(parameters[i].key(), parameter, site_);
  }
}

void ZeroStrategy::wrap(const Optimizers& optimizers, CallSite site) {
  site_ = site;
  refuse_ties_that_slices_would_part(module());
  check_same_model(module(), communicator(), site);
  // configure_optimizers may have frozen or thawed a layer since it was sharded.
  for (const Member* member : members()) {
    member->shard.set_requires_grad(member->parameter.requires_grad());
  }
  make_buckets();
  std::vector<at::Tensor> frozen = module().parameters();
  std::erase_if(
      frozen, [](const at::Tensor& each) { return each.requires_grad() || is_placeholder(each); });
  copy_from_rank_zero(frozen, communicator(), bucket_bytes(options().bucket_cap_mb),
                      "initial parameters", site);
  share_buffers(site);
  ShardedOptimizers::Shards shards;
  for (const Member* member : members())
    shards[member->parameter.unsafeGetTensorImpl()] = member->shard;
  optimizers_ = ShardedOptimizers(optimizers, shards, communicator());
  for (Member* member : members()) {
    if (!member->parameter.requires_grad()) continue;
    torch::autograd::impl::set_post_acc_grad_hooks(
        member->parameter,
        std::make_unique<GradientHook>([this, member] { on_gradient(*member); }));
  }
  if (layers_) {
    layers_->set_site(site);
    layers_->set_uneven(may_be_unused());
  }
  Strategy::wrap(optimizers_->unsharded(), site);
}

void ZeroStrategy::release(bool failed) {
  if (watch_ && !failed) watch_->warn();
  watch_.reset();
  if (optimizers_) optimizers_->release();
  for (const Member* member : members()) {
    member->parameter.mutable_grad().reset();
    torch::autograd::impl::set_post_acc_grad_hooks(member->parameter, nullptr);
  }
  buckets_.clear();
  if (!failed) {
    for (const Member* member : members()) {
      const at::Tensor& parameter = member->parameter;
      const at::Tensor whole =
          join_slices(member->shard, parameter.sizes(), communicator(), "final parameters");
      parameter.set_data(at::empty(whole.sizes(), whole.scalar_type()).copy_(whole));
    }
    originals_.clear();
  }
  originals_.restore();
  layers_.reset();
  Strategy::release(failed);
}

void ZeroStrategy::on_gradient(Member& member) {
  member.got_gradient = true;
  if (stage_ != 2 || !in_backward_) return;
  // In a fixed order, so that all ranks make the same collectives however their gradients arrive.
  while (next_bucket_ < buckets_.size() &&
         std::ranges::all_of(buckets_[next_bucket_].members(), &Member::got_gradient)) {
    buckets_[next_bucket_++].reduce_gradients(may_be_unused(), site_);
  }
}

void ZeroStrategy::check_all_used() {
  std::set<const void*> unused;
  bool any_used = false;
  for (const Member* member : members()) {
    any_used |= member->got_gradient;
    if (member->parameter.requires_grad() && !member->got_gradient) {
      unused.insert(member->parameter.unsafeGetTensorImpl());
    }
  }
  if (unused.empty()) return;
  std::vector<std::string> names;
  for (const auto& parameter : module().named_parameters()) {
    if (unused.contains(parameter->unsafeGetTensorImpl())) names.push_back(parameter.key());
  }
  throw_unused_parameters(names, !any_used, site_);
}

at::Tensor ZeroStrategy::training_step(const Batch& batch, int64_t index) {
  const auto step = [&] { return Strategy::training_step(batch, index); };
  return watch_ ? watch_->training_step(step) : step();
}

void ZeroStrategy::backward(const at::Tensor& loss, const BackwardOptions& options, CallSite site) {
  if (watch_) watch_->check(loss);
  site_ = site;
  for (Member* member : members()) member->got_gradient = false;
  in_backward_ = true;
  const auto leave = c10::make_scope_exit([this] { in_backward_ = false; });
  next_bucket_ = 0;
  if (loss.defined() && loss.requires_grad()) loss.backward({}, options.retain_graph);
  if ((options.reduce || stage_ > 1) && !this->options().find_unused_parameters) check_all_used();
  finish_backward(options.reduce);
}

void ZeroStrategy::shadow_batch(bool reduce, CallSite site) {
  site_ = site;
  next_bucket_ = 0;
  finish_backward(reduce);
}

void ZeroStrategy::finish_backward(bool reduce) {
  if (layers_) layers_->finish();
  if (!reduce && stage_ == 1) return;
  while (next_bucket_ < buckets_.size())
    buckets_[next_bucket_++].reduce_gradients(may_be_unused(), site_);
  if (stage_ == 2) reduce_late_gradients();
}

// A weight that two recomputed segments use gets a second gradient after its bucket has gone.
void ZeroStrategy::reduce_late_gradients() {
  std::vector<double> late;
  late.reserve(buckets_.size());
  for (const ShardedParameters& bucket : buckets_) late.push_back(bucket.has_gradients() ? 1 : 0);
  if (may_be_unused() && !late.empty()) {
    late = communicator().reduce_numbers(late, Communicator::Op::MAX, "late gradients", site_);
  }
  for (size_t i = 0; i < late.size(); ++i) {
    if (late[i] > 0) buckets_[i].reduce_gradients(may_be_unused(), site_);
  }
}

std::vector<at::Tensor> ZeroStrategy::parameters_with_gradients_elsewhere() {
  std::vector<at::Tensor> parameters;
  for (const Member* member : members()) parameters.push_back(member->parameter);
  return parameters;
}

at::Tensor ZeroStrategy::gradient_norm(const torch::optim::Optimizer& optimizer) {
  const at::Tensor squares = squared_gradient_norm(parameters_of(optimizer)).to(root_device());
  communicator().all_reduce(squares, Communicator::Op::SUM, "gradient norm", site_);
  return squares.sqrt();
}

void ZeroStrategy::optimizer_step(torch::optim::Optimizer& optimizer) {
  originals_.forget_values();
  optimizers_->step(optimizer);
  for (ShardedParameters& bucket : buckets_) bucket.gather(site_);
}

void ZeroStrategy::begin_evaluation() {
  share_buffers({});
  if (layers_) layers_->set_uneven(true);
}

Batch ZeroStrategy::evaluation_step(const Step& step, const Batch& batch) {
  const auto run = [&] { return Strategy::evaluation_step(step, batch); };
  return watch_ ? watch_->evaluation_step(run) : run();
}

void ZeroStrategy::end_evaluation() {
  if (!layers_) return;
  layers_->finish();
  layers_->set_uneven(may_be_unused());
}

State ZeroStrategy::weights() {
  State all = state_dict(module());
  for (const Member* member : members()) {
    if (!member->whole.defined()) continue;
    const at::Tensor whole =
        join_on_rank_zero(member->shard, member->parameter.sizes(), communicator(), "weights");
    if (communicator().rank() == 0) all.set(member->name, whole);
  }
  return all;
}

void ZeroStrategy::load_weights(const State& weights) {
  State destinations = state_dict(module());
  State sources(weights.value().toGenericDict().copy());
  for (const Member* member : members()) {
    if (!member->whole.defined()) continue;
    destinations.set(member->name, member->shard.detach());
    sources.set(member->name, slice_of(weights.get<at::Tensor>(member->name), communicator()));
  }
  for (const std::string& name : destinations.keys()) {
    destinations.get<at::Tensor>(name).copy_(sources.get<at::Tensor>(name));
  }
}

}  // namespace lockstep::internal
