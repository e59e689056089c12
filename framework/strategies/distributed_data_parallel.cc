#include "lockstep/framework/strategies/distributed_data_parallel.h"

#include <unordered_set>

#include <ATen/ATen.h>
#include <c10/util/ScopeExit.h>
#include <torch/csrc/autograd/utils/lambda_post_hook.h>

#include "lockstep/framework/errors.h"
#include "lockstep/framework/strategies/internal/block_reuse.h"
#include "lockstep/framework/strategies/internal/plain_reducer.h"
#include "lockstep/framework/strategies/internal/replicas.h"

namespace lockstep {
namespace {

constexpr std::string_view kGradients = "gradients";

// Gradients tend to arrive in the reverse order of the parameters.
std::vector<std::vector<size_t>> assign_buckets(const std::vector<at::Tensor>& parameters,
                                                size_t bytes) {
  auto buckets = std::get<0>(c10d::compute_bucket_assignment_by_size(
      parameters, {std::min<size_t>(c10d::kDefaultFirstBucketBytes, bytes), bytes}));
  std::ranges::reverse(buckets);
  return buckets;
}

std::unordered_set<const torch::autograd::Node*> graph_of(const at::Tensor& loss) {
  std::unordered_set<const torch::autograd::Node*> seen;
  std::vector<const torch::autograd::Node*> open{loss.defined() ? loss.grad_fn().get() : nullptr};
  while (!open.empty()) {
    const torch::autograd::Node* node = open.back();
    open.pop_back();
    if (node == nullptr || !seen.insert(node).second) continue;
    for (const auto& edge : node->next_edges()) open.push_back(edge.function.get());
  }
  return seen;
}

}  // namespace

class DistributedDataParallel::Reducer : public internal::PlainReducer {
 public:
  Reducer(const std::vector<at::Tensor>& parameters, std::vector<std::string> names,
          const Communicator& ranks, int64_t bytes, bool find_unused)
      : PlainReducer(parameters, assign_buckets(parameters, bytes), ranks.process_group(), bytes,
                     find_unused),
        names_(std::move(names)) {
    if (parameters.front().is_cpu()) reuse_.emplace();
    // Gloo's sums depend on an element's position, so rebuilt buckets would make resuming inexact.
    has_rebuilt_bucket_ = true;
    remove_autograd_hooks();
    for (size_t i = 0; i < names_.size(); ++i) {
      auto hook = std::make_unique<torch::autograd::utils::LambdaPostHook>(
          [this, i](const auto& outputs, const auto& /*inputs*/) {
            on_gradient(i);
            return outputs;
          });
      hooks_.emplace_back(grad_accumulators_[i]->add_post_hook(std::move(hook)),
                          grad_accumulators_[i]);
    }
  }

  void run_backward(const at::Tensor& loss, bool retain_graph) {
    in_backward_ = true;
    const auto leave = c10::make_scope_exit([this] { in_backward_ = false; });
    loss.backward({}, retain_graph);
  }

  bool finished() const { return !expect_autograd_hooks_; }

  std::vector<std::string> unused_by(const at::Tensor& loss) const {
    const auto graph = graph_of(loss);
    std::vector<std::string> unused;
    for (size_t i = 0; i < names_.size(); ++i) {
      if (!graph.contains(grad_accumulators_[i].get()) || !params_[i].grad().defined()) {
        unused.push_back(names_[i]);
      }
    }
    return unused;
  }

  size_t size() const { return names_.size(); }

  // The reducer finishes through a callback of the autograd engine, so it needs a backward pass to
  // run in, however small.
  void reduce_what_is_there() {
    const at::AutoGradMode grad(true);
    const at::Tensor token = at::zeros({}).requires_grad_();
    token.register_hook([this](const at::Tensor& /*gradient*/) {
      const std::lock_guard lock(mutex_);
      for (size_t i = size(); i-- > 0;) mark_variable_ready(i);
    });
    token.backward();
  }

 private:
  // A gradient that comes after its parameter has been reduced would stay on this rank. c10d
  // notices that only while other parameters are still waiting, and does not know the name.
  void on_gradient(size_t index) {
    try {
      if (!in_backward_ || !finished()) return autograd_hook(index);
    } catch (const c10::Error& error) {
      if (error.msg().find("ready only once") == std::string::npos) throw;
    }
    throw MisconfigurationError(
        names_[index] +
        " gets a gradient after DDP has reduced it, from a backward pass inside the backward pass, "
        "as in recomputation. Use each parameter in one such segment and leave "
        "find_unused_parameters off, or use strategy=zero, which allows both.");
  }

  bool in_backward_ = false;
  std::vector<std::string> names_;
  std::optional<internal::ScopedBlockReuse> reuse_;
};

DistributedDataParallel::DistributedDataParallel(torch::nn::Module& module, Communicator ranks,
                                                 const DdpOptions& options, CallSite site)
    : module_(module),
      ranks_(std::move(ranks)),
      options_(options),
      has_buffers_(!module.buffers().empty()) {
  const int64_t bytes = internal::bucket_bytes(options.bucket_cap_mb);
  if (!ranks_.process_group()) return;
  internal::check_same_model(module, ranks_, site);
  internal::copy_from_rank_zero(module.parameters(), ranks_, bytes, "initial parameters", site);
  broadcast_buffers(site);

  std::vector<at::Tensor> trained;
  std::vector<std::string> names;
  std::unordered_set<const void*> seen;  // Tied weights have several names.
  for (const auto& parameter : module.named_parameters()) {
    if (parameter->requires_grad() && seen.insert(parameter->unsafeGetTensorImpl()).second) {
      trained.push_back(parameter.value());
      names.push_back(parameter.key());
    }
  }
  if (trained.empty()) return;
  reducer_ = std::make_unique<Reducer>(trained, std::move(names), ranks_, bytes,
                                       options.find_unused_parameters);
}

DistributedDataParallel::~DistributedDataParallel() = default;

void DistributedDataParallel::broadcast_buffers(CallSite site) {
  if (!has_buffers_) return;
  internal::copy_from_rank_zero(module_.buffers(), ranks_,
                                internal::bucket_bytes(options_.bucket_cap_mb), "buffers", site);
}

void DistributedDataParallel::backward(const at::Tensor& loss, bool retain_graph, CallSite site) {
  const bool connected = loss.defined() && loss.requires_grad();
  if (!reducer_) {
    if (connected) loss.backward({}, retain_graph);
    return;
  }
  const ScopedLabel label(kGradients, site);
  reducer_->prepare_for_backward(connected ? std::vector{loss} : std::vector<at::Tensor>{});
  if (connected) reducer_->run_backward(loss, retain_graph);
  if (reducer_->finished()) return;

  const auto unused = reducer_->unused_by(loss);
  const bool all = unused.size() == reducer_->size();
  if (!all || !options_.find_unused_parameters) {
    internal::throw_unused_parameters(unused, all, site);
  }
  reducer_->reduce_what_is_there();
}

void DistributedDataParallel::reduce_gradients(CallSite site) {
  if (!reducer_) return;
  const ScopedLabel label(kGradients, site);
  reducer_->prepare_for_backward({});
  reducer_->reduce_what_is_there();
}

}  // namespace lockstep
