#include "lockstep/framework/layers/internal/recomputation.h"

#include <mutex>
#include <set>
#include <unordered_set>

#include <ATen/Context.h>
#include <ATen/SequenceNumber.h>
#include <ATen/autocast_mode.h>
#include <c10/util/ScopeExit.h>
#include <fmt/format.h>
#include <torch/csrc/autograd/autograd.h>
#include <torch/csrc/autograd/custom_function.h>
#include <torch/csrc/autograd/functions/accumulate_grad.h>

#include "lockstep/framework/errors.h"
#include "lockstep/framework/layers/internal/kept_results.h"
#include "lockstep/framework/layers/internal/split_layer.h"

namespace lockstep {
namespace internal {
namespace {

using torch::autograd::AutogradContext;
using Tensors = std::vector<at::Tensor>;

[[noreturn]] void refuse_to_recompute(const std::string& unit, std::string_view reason) {
  throw MisconfigurationError(fmt::format("{} cannot be recomputed: {}", unit, reason));
}

/// What a forward pass depends on besides its arguments and its module.
class Circumstances {
 public:
  explicit Circumstances(const std::vector<at::Device>& devices) {
    for (const at::Device device : devices) {
      const at::Generator generator = at::globalContext().defaultGenerator(device);
      states_.push_back({device.type(), generator, generator.get_state(),
                         at::autocast::is_autocast_enabled(device.type()),
                         at::autocast::get_autocast_dtype(device.type())});
    }
  }

  void apply() {
    placed_tensor_ranks() = tensor_ranks_;  // A real GPU's backward pass has a thread of its own.
    for (auto& [type, generator, state, autocast, dtype] : states_) {
      const std::scoped_lock lock(generator.mutex());
      generator.set_state(state);
      at::autocast::set_autocast_enabled(type, autocast);
      at::autocast::set_autocast_dtype(type, dtype);
    }
    at::autocast::set_autocast_cache_enabled(caches_casts_);
  }

 private:
  struct OfDevice {
    at::DeviceType type;
    at::Generator generator;
    at::Tensor state;
    bool autocast;
    at::ScalarType dtype;
  };
  std::vector<OfDevice> states_;
  std::weak_ptr<TensorRanks> tensor_ranks_ = placed_tensor_ranks();
  bool caches_casts_ = at::autocast::is_autocast_cache_enabled();
};

std::vector<at::Device> devices_of(Tensors tensors, const torch::nn::Module& module) {
  if (tensors.empty()) tensors = module.parameters();
  std::vector<at::Device> devices{at::kCPU};
  for (const at::Tensor& each : tensors) {
    if (each.defined() && each.is_cuda() && std::ranges::count(devices, each.device()) == 0)
      devices.push_back(each.device());
  }
  return devices;
}

/// Puts back, for a scope's end, what running statistics and counters are now.
auto keep_buffers(const torch::nn::Module& module) {
  constexpr int64_t kMostElements = 1 << 16;  // What is larger is a mask or a table.
  std::vector<std::pair<at::Tensor, at::Tensor>> kept;
  for (const at::Tensor& buffer : module.buffers()) {
    if (!buffer.defined() || buffer.numel() > kMostElements || !buffer.is_contiguous()) continue;
    kept.emplace_back(buffer.variable_data(), buffer.variable_data().clone());
  }
  return c10::make_scope_exit([kept = std::move(kept)] {
    for (const auto& [buffer, values] : kept) buffer.copy_(values);
  });
}

struct Rerun : torch::CustomClassHolder {
  Rerun(std::unique_ptr<UnitCall> copy, std::vector<at::Device> used)
      : call(std::move(copy)), devices(std::move(used)), circumstances(devices) {}

  /// Returns the leaves that stand for the arguments. The call gets copies of those that need a
  /// gradient, since a unit may work in place.
  Tensors run(const Tensors& arguments) const {
    Tensors leaves;
    call->for_each_argument([&](at::Tensor& argument) {
      argument = arguments[leaves.size()];
      const bool differentiable = argument.defined() && argument.requires_grad();
      leaves.push_back(differentiable ? argument.detach().requires_grad_() : at::Tensor());
      if (differentiable) argument = leaves.back().clone();
    });
    const auto forget =
        c10::make_scope_exit([&] { call->for_each_argument([](auto& each) { each.reset(); }); });
    call->run();
    return leaves;
  }

  std::unique_ptr<UnitCall> call;
  std::vector<at::Device> devices;
  Circumstances circumstances;
  KeptResults kept;
  Tensors arguments;  ///< Until the node has saved them, as are the next.
  Tensors results;
  Tensors parameters;
};

/// Takes the results that need a gradient out of the call.
Tensors take_differentiable_results(UnitCall& call) {
  Tensors results;
  call.for_each_result([&](at::Tensor& each) {
    if (each.defined() && each.requires_grad()) results.push_back(each);
    each.reset();
  });
  return results;
}

struct Recomputed : torch::autograd::Function<Recomputed> {
  static Tensors forward(AutogradContext* context, const c10::intrusive_ptr<Rerun>& rerun,
                         at::TensorList /*inputs*/) {
    context->set_materialize_grads(false);
    context->save_for_backward(std::exchange(rerun->arguments, {}));
    context->saved_data["rerun"] = c10::IValue::make_capsule(rerun);
    return std::exchange(rerun->results, {});
  }

  static Tensors backward(AutogradContext* context, const Tensors& given) {
    auto& rerun = static_cast<Rerun&>(*context->saved_data["rerun"].toCapsule());
    const std::string& name = rerun.call->module().name();
    if (at::GradMode::is_enabled()) refuse_to_recompute(name, "its gradient is differentiated.");
    Tensors inputs;
    {
      Circumstances now(rerun.devices);
      const auto back = c10::make_scope_exit([&] { now.apply(); });
      const auto buffers = keep_buffers(rerun.call->module());
      rerun.circumstances.apply();
      const at::AutoGradMode with_graph(true);
      std::exchange(rerun.kept, {}).replay([&] {
        inputs = rerun.run(context->get_saved_variables());
      });
    }
    std::erase_if(inputs, [](const at::Tensor& each) { return !each.defined(); });
    inputs.insert(inputs.end(), rerun.parameters.begin(), rerun.parameters.end());

    const Tensors all = take_differentiable_results(*rerun.call);
    if (all.size() != given.size()) refuse_to_recompute(name, "it took another path this time.");
    Tensors results;
    Tensors gradients;
    for (size_t i = 0; i < all.size(); ++i) {
      if (!given[i].defined()) continue;
      results.push_back(all[i]);
      gradients.push_back(given[i]);
    }
    Tensors found = results.empty() ? Tensors(inputs.size())
                                    : torch::autograd::grad(results, inputs, gradients, false,
                                                            false, /*allow_unused=*/true);
    found.insert(found.begin(), at::Tensor());
    return found;
  }
};

/// The leaves below `results`, apart from those that stand for arguments.
Tensors parameters_below(const Tensors& results, const Tensors& arguments, uint64_t first_node,
                         const std::string& unit) {
  Tensors parameters;
  std::vector<torch::autograd::Edge> roots;
  std::vector<const torch::autograd::Node*> open;
  for (const at::Tensor& each : results) {
    open.push_back(roots.emplace_back(torch::autograd::impl::gradient_edge(each)).function.get());
  }
  std::unordered_set<const torch::autograd::Node*> seen;
  while (!open.empty()) {
    const torch::autograd::Node* node = open.back();
    open.pop_back();
    if (node == nullptr || !seen.insert(node).second) continue;
    if (const auto* leaf = dynamic_cast<const torch::autograd::AccumulateGrad*>(node)) {
      const auto is_it = [&](const at::Tensor& each) { return each.is_same(leaf->variable); };
      if (std::ranges::none_of(arguments, is_it)) parameters.push_back(leaf->variable);
    } else if (node->sequence_nr() < first_node) {
      refuse_to_recompute(unit,
                          "it uses a tensor that needs a gradient and is neither a parameter nor "
                          "among its arguments. Pass that by itself, or in a tuple, a vector or a "
                          "plain struct.");
    }
    for (const auto& edge : node->next_edges()) open.push_back(edge.function.get());
  }
  return parameters;
}

}  // namespace

void run_recomputed(UnitCall& call, Recompute how) {
  const std::string& name = call.module().name();
  Tensors arguments;
  std::vector<int64_t> versions;
  call.for_each_argument([&](const at::Tensor& each) {
    arguments.push_back(each);
    versions.push_back(each.defined() ? each._version() : 0);
  });
  const auto rerun = c10::make_intrusive<Rerun>(call.copy(), devices_of(arguments, call.module()));
  if (!rerun->call) refuse_to_recompute(name, "an argument cannot be copied, or may be changed.");

  // The first run builds its graph too, which shows what the unit depends on.
  const uint64_t first_node = at::sequence_number::peek();
  Tensors leaves;
  const auto run = [&] { leaves = rerun->run(arguments); };
  how == Recompute::kSelective ? rerun->kept.record(run) : run();
  call.take_result(*rerun->call);

  Tensors inputs;
  for (size_t i = 0; i < arguments.size(); ++i) {
    if (arguments[i].defined() && arguments[i]._version() != versions[i]) {
      refuse_to_recompute(name, "it changes an argument in place.");
    }
    if (!leaves[i].defined()) continue;
    inputs.push_back(arguments[i]);
    leaves[i].register_hook([name](const at::Tensor& /*gradient*/) {
      refuse_to_recompute(name, "the loss uses a tensor that it made but did not return.");
    });
  }
  Tensors results;
  call.for_each_result([&](const at::Tensor& each) {
    if (each.defined()) rerun->kept.forget(each);
    if (each.defined() && each.requires_grad()) results.push_back(each);
  });
  if (results.empty()) return;
  rerun->parameters = parameters_below(results, leaves, first_node, name);
  inputs.insert(inputs.end(), rerun->parameters.begin(), rerun->parameters.end());
  rerun->arguments = std::move(arguments);
  for (const at::Tensor& each : results) rerun->results.push_back(each.variable_data());
  results = Recomputed::apply(rerun, at::TensorList(inputs));
  call.for_each_result([next = results.begin()](at::Tensor& each) mutable {
    if (each.defined() && each.requires_grad()) each = *next++;
  });
}

}  // namespace internal

void recompute(torch::nn::Module& module, Recompute how) {
  const std::vector<internal::FoundUnit> units = internal::units_in(module);
  if (units.empty()) {
    throw MisconfigurationError(
        fmt::format("Only units can be recomputed, and this {} has none. Make its blocks "
                    "lockstep::Units, or put them into a lockstep::Sequential.",
                    module.name()));
  }
  for (const internal::FoundUnit& unit : units) {
    if (unit.parent < 0) unit.slot->recompute = how;
  }
}

}  // namespace lockstep
