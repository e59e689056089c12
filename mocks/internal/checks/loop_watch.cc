#include "lockstep/mocks/internal/checks/loop_watch.h"

#include <algorithm>
#include <array>
#include <string_view>
#include <unordered_map>
#include <utility>

#include <ATen/record_function.h>
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/functions/accumulate_grad.h>
#include <torch/csrc/autograd/graph_task.h>

#include "lockstep/mocks/internal/checks/generator_states.h"
#include "lockstep/mocks/internal/checks/tensor_digest.h"

namespace lockstep::test::internal {
namespace {

constexpr int kMostBackwardPasses = 32;
constexpr int64_t kMostOperators = 100'000;

enum class Role { kOther, kMask, kSampler, kCut, kTransfer };

/// Of the operators that others are made of, which the dispatcher reports too.
Role role_of(std::string_view name) {
  constexpr std::array<std::pair<std::string_view, Role>, 14> kRoles{{
      {"aten::bernoulli_", Role::kSampler},
      {"aten::exponential_", Role::kSampler},
      {"aten::multinomial", Role::kSampler},
      {"aten::normal", Role::kSampler},
      {"aten::normal_", Role::kSampler},
      {"aten::random_", Role::kSampler},
      {"aten::uniform_", Role::kSampler},
      {"aten::index", Role::kCut},
      {"aten::index_select", Role::kCut},
      {"aten::select", Role::kCut},
      {"aten::slice", Role::kCut},
      {"aten::split_with_sizes", Role::kCut},
      {"c10d::recv_", Role::kTransfer},
      {"c10d::send", Role::kTransfer},
  }};
  if (name.find("dropout") != std::string_view::npos || name.ends_with("_attention"))
    return Role::kMask;
  const auto* found = std::ranges::find(kRoles, name, [](const auto& each) { return each.first; });
  return found == kRoles.end() ? Role::kOther : found->second;
}

const at::Tensor* leaf_of(const torch::autograd::Node* node) {
  const auto* accumulator = dynamic_cast<const torch::autograd::AccumulateGrad*>(node);
  return accumulator == nullptr ? nullptr : &accumulator->variable;
}

bool is_in_backward() { return torch::autograd::get_current_graph_task_id() != -1; }

}  // namespace

class LoopWatch::State {
 public:
  struct Leaf {
    c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl> tensor;
    ParameterStart start;
    /// Of its gradient, when a reduction began that could have held a copy of that.
    std::optional<uint64_t> gradient_before;
    /// Which tensor its gradient was, and in which version, at the last look.
    std::pair<const void*, int64_t> gradient_seen;
  };

  /// Notes the gradient as it is now, if it may have been averaged through a copy.
  static void look_at_gradient(Leaf& leaf) {
    const at::Tensor tensor(leaf.tensor.lock());
    if (!leaf.gradient_before || !tensor.defined() || !is_readable(tensor.grad())) return;
    const decltype(leaf.gradient_seen) now(tensor.grad().unsafeGetTensorImpl(),
                                           tensor.grad()._version());
    if (std::exchange(leaf.gradient_seen, now) == now) return;
    const at::Tensor host = on_host(tensor.grad());
    if (!is_zero(host)) leaf.start.gradient = digest_of(bytes_of(host));
  }

  static std::shared_ptr<State> install(const GpuProcess& gpus) {
    auto state = std::make_shared<State>(gpus);
    of_thread() = state;
    state->handle_ = at::addThreadLocalCallback(
        at::RecordFunctionCallback(&before, &after)
            .scopes({at::RecordScope::FUNCTION, at::RecordScope::BACKWARD_FUNCTION}));
    return state;
  }

  explicit State(const GpuProcess& gpus) : gpus_(gpus) {}

  void on_reduction(const at::Tensor& input) {
    // A hook reduces the gradient that is on its way to a parameter.
    const at::Tensor* hooked = leaf_of(torch::autograd::get_current_node().get());
    bool is_one_gradient = false;
    int64_t elements = 0;
    std::vector<std::pair<Leaf*, at::Tensor>> gradients;
    for (auto& [address, leaf] : leaves) {
      if (hooked != nullptr && address == hooked->unsafeGetTensorImpl()) leaf.start.averaged = true;
      const at::Tensor tensor(leaf.tensor.lock());
      if (!tensor.defined() || !is_readable(tensor.grad())) continue;
      if (tensor.grad().is_alias_of(input)) is_one_gradient = leaf.start.averaged = true;
      elements += tensor.numel();
      gradients.emplace_back(&leaf, tensor.grad());
    }
    if (is_one_gradient) return;
    may_have_copied_ = true;
    // A single number is a loss or a norm, unless the model is no larger.
    const bool holds_all = input.numel() == elements && !is_in_backward();
    for (const auto& [leaf, gradient] : gradients) {
      if (holds_all && elements > 1) leaf->start.averaged = true;
      if (leaf->gradient_before || input.numel() < gradient.numel()) continue;
      if (holds_all || input.numel() > 1)
        leaf->gradient_before = digest_of(bytes_of(on_host(gradient)));
    }
  }

  uint64_t end_step() {
    has_stepped_ = true;
    uncut_draw_ = 0;
    return std::exchange(own_draw_, 0);
  }

  bool stopped = false;
  bool saw_transfer = false;
  std::unordered_map<const c10::TensorImpl*, Leaf> leaves;

 private:
  struct Draw : at::ObserverContext {
    Draw(const GpuProcess& gpus, Role given) : generators(gpus), role(given) {}
    GeneratorStates generators;
    Role role;
  };

  static std::weak_ptr<State>& of_thread() {
    thread_local std::weak_ptr<State> state;
    return state;
  }

  static std::unique_ptr<at::ObserverContext> before(const at::RecordFunction& call) {
    const std::shared_ptr<State> state = of_thread().lock();
    if (!state) return nullptr;
    if (state->stopped) {
      state->uninstall();
      return nullptr;
    }
    const at::DisableRecordFunctionGuard unwatched;
    if (call.scope() == at::RecordScope::FUNCTION) return state->on_operator(call.name());
    state->on_node();
    return nullptr;
  }

  static void after(const at::RecordFunction& /*call*/, at::ObserverContext* context) {
    if (context == nullptr) return;
    const std::shared_ptr<State> state = of_thread().lock();
    if (!state) return;
    const at::DisableRecordFunctionGuard unwatched;
    const auto& draw = static_cast<const Draw&>(*context);
    uint64_t& kept = draw.role == Role::kMask ? state->own_draw_ : state->uncut_draw_;
    if (kept == 0) kept = draw.generators.drawn_from();
  }

  // The engine and futures put their own copy of the thread's callbacks in force, and drop it
  // later.
  void uninstall() const {
    const auto is_own = [this](const auto& entry) { return entry.handle_ == handle_; };
    if (!is_in_backward() &&
        std::ranges::any_of(at::get_record_function_tls_().sorted_tls_callbacks_, is_own)) {
      at::removeCallback(handle_);
    }
  }

  // Ranks may draw one global batch on purpose, and each cut its part from it. And before the first
  // step they draw the model and the data.
  std::unique_ptr<at::ObserverContext> on_operator(std::string_view name) {
    if (++operators_ > kMostOperators) stopped = true;
    const Role role = role_of(name);
    // The optimizer works in place, and the gradients may be cleared before the step is noted.
    if (name.ends_with('_') && may_have_copied_ && !is_in_backward()) {
      for (auto& [address, leaf] : leaves) look_at_gradient(leaf);
    }
    if (role == Role::kTransfer) saw_transfer = true;
    if (role == Role::kCut) uncut_draw_ = 0;
    const bool draws =
        role == Role::kMask || (role == Role::kSampler && has_stepped_ && uncut_draw_ == 0);
    if (!draws || own_draw_ != 0 || is_in_backward()) return nullptr;
    return std::make_unique<Draw>(gpus_, role);
  }

  void on_node() {
    const int pass = torch::autograd::get_current_graph_task_id();
    if (std::exchange(last_pass_, pass) != pass && ++passes_ > kMostBackwardPasses) stopped = true;
    if (own_draw_ == 0) own_draw_ = uncut_draw_;
    const auto node = torch::autograd::get_current_node();
    if (!node) return;
    // By their edges, since torch::autograd::grad does not run the leaves' own nodes.
    for (const torch::autograd::Edge& edge : node->next_edges()) {
      const at::Tensor* leaf = leaf_of(edge.function.get());
      if (leaf == nullptr || leaves.contains(leaf->unsafeGetTensorImpl()) || !has_values(*leaf))
        continue;
      const at::Tensor host = on_host(*leaf);
      leaves.emplace(leaf->unsafeGetTensorImpl(),
                     Leaf{decltype(Leaf::tensor)(leaf->getIntrusivePtr()),
                          {.digest = digest_of(bytes_of(host)), .uniform = is_uniform(host)}});
    }
  }

  const GpuProcess& gpus_;
  at::CallbackHandle handle_ = 0;
  int64_t operators_ = 0;
  int passes_ = 0;
  int last_pass_ = -1;
  bool has_stepped_ = false;
  bool may_have_copied_ = false;
  uint64_t uncut_draw_ = 0;
  uint64_t own_draw_ = 0;
};

void LoopWatch::start(const GpuProcess& gpus) {
  if (!state_) state_ = State::install(gpus);
}

void LoopWatch::stop() {
  if (state_) state_->stopped = true;
}

bool LoopWatch::is_watching() const { return state_ && !state_->stopped; }

void LoopWatch::on_reduction(const std::vector<at::Tensor>& inputs) {
  if (!is_watching()) return;
  const at::DisableRecordFunctionGuard unwatched;
  for (const at::Tensor& input : inputs) {
    if (is_readable(input)) state_->on_reduction(input);
  }
}

uint64_t LoopWatch::end_step() { return state_ ? state_->end_step() : 0; }

std::optional<ParameterStart> LoopWatch::start_of(const at::Tensor& parameter) const {
  if (!state_) return std::nullopt;
  const auto found = state_->leaves.find(parameter.unsafeGetTensorImpl());
  if (found == state_->leaves.end()) return std::nullopt;
  State::Leaf leaf = found->second;
  leaf.gradient_seen = {};  // A collective changes no version.
  State::look_at_gradient(leaf);
  leaf.start.averaged |= leaf.start.gradient != 0 && leaf.start.gradient != leaf.gradient_before;
  return leaf.start;
}

bool LoopWatch::saw_change_in(const std::vector<at::Tensor>& parameters) const {
  return std::ranges::any_of(parameters, [this](const at::Tensor& parameter) {
    const auto start = has_values(parameter) ? start_of(parameter) : std::nullopt;
    return start && start->digest != digest_of(bytes_of(on_host(parameter)));
  });
}

bool LoopWatch::saw_backward() const { return state_ && !state_->leaves.empty(); }

bool LoopWatch::saw_send_or_receive() const { return state_ && state_->saw_transfer; }

}  // namespace lockstep::test::internal
