// One call of a unit, with its types erased, and the place where a strategy takes it over.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <tuple>
#include <utility>
#include <variant>
#include <vector>

#include <torch/nn/module.h>

#include "lockstep/framework/layers/internal/walk.h"
#include "lockstep/framework/layers/recompute.h"

namespace lockstep::internal {

class UnitCall {
 public:
  explicit UnitCall(torch::nn::Module& module) : module_(module) {}
  virtual ~UnitCall() = default;

  torch::nn::Module& module() const { return module_; }

  /// Runs the module's own forward, and keeps the result.
  virtual void run() = 0;
  /// The arguments may be changed only in a copy.
  virtual void walk_arguments(Walker& walker) = 0;
  /// If there is no result yet, the walker gets an empty one to fill.
  virtual void walk_result(Walker& walker) = 0;
  /// A call with arguments of its own and no result. Null if the arguments cannot be copied, or
  /// forward may change them.
  virtual std::unique_ptr<UnitCall> copy() const = 0;
  /// Moves the result out of a copy.
  virtual void take_result(UnitCall& copy) = 0;

  using Visit = std::function<void(at::Tensor&)>;
  /// Undefined tensors too.
  void for_each_argument(const Visit& visit);
  void for_each_result(const Visit& visit);

 private:
  torch::nn::Module& module_;
};

/// What makes a module a unit. A copy is attached to no strategy.
class UnitSlot {
 public:
  UnitSlot() = default;
  UnitSlot(const UnitSlot& other) : recompute(other.recompute) {}
  // NOLINTNEXTLINE(bugprone-unhandled-self-assignment): it copies one number.
  UnitSlot& operator=(const UnitSlot& other) {
    recompute = other.recompute;
    return *this;
  }

  bool is_plain() const { return !runner && recompute == Recompute::kNone; }
  /// Runs the call here and now, with recomputation if that is on.
  void compute(UnitCall& call) const;

  Recompute recompute = Recompute::kNone;
  /// A strategy's. It leaves a result in the call, by compute() or otherwise.
  std::function<void(UnitCall&)> runner;
};

/// The base of a module that is a unit.
struct IsUnit {
  UnitSlot unit_slot;
};

/// The base of a container whose children are units, in the order of their registration.
struct HasUnits {
  std::vector<UnitSlot> unit_slots;
  UnitSlot whole_slot;  ///< Of its own forward.
};

/// The base of a module that has another's children, parameters and buffers, under the same names.
struct StandsFor {
  std::shared_ptr<torch::nn::Module> original;
};

struct FoundUnit {
  std::string path;
  torch::nn::Module* module = nullptr;
  UnitSlot* slot = nullptr;
  int parent = -1;  ///< The unit that it lies in.
};

/// In the order of registration. A container's children count only outside other units.
std::vector<FoundUnit> units_in(torch::nn::Module& module);

[[noreturn]] void throw_no_empty_result(const std::type_info& type);

template <typename Result>
class CallWithResult : public UnitCall {
 public:
  using UnitCall::UnitCall;

  void walk_result(Walker& walker) override {
    if constexpr (std::is_default_constructible_v<Result>) {
      if (!result) result.emplace();
    }
    if (!result) throw_no_empty_result(typeid(Result));
    walk(*result, walker);
  }
  void take_result(UnitCall& copy) override {
    std::optional<Result>& theirs = static_cast<CallWithResult&>(copy).result;
    result.emplace(std::move(*theirs));
    theirs.reset();
  }

  std::optional<Result> result;
};

/// `Arguments` are references in the call as it was made, and values in its copies.
template <typename Result, typename Forward, typename... Arguments>
class TypedCall final : public CallWithResult<Result> {
 public:
  TypedCall(torch::nn::Module& module, Forward forward, std::tuple<Arguments...> arguments)
      : CallWithResult<Result>(module), forward_(forward), arguments_(std::move(arguments)) {}

  void run() override {
    if constexpr ((std::is_reference_v<Arguments> && ...)) {
      run_with(std::move(arguments_));
    } else {
      run_with(std::as_const(arguments_));
    }
  }
  void walk_arguments(Walker& walker) override { walk(arguments_, walker); }
  std::unique_ptr<UnitCall> copy() const override {
    if constexpr ((std::is_copy_constructible_v<std::decay_t<Arguments>> && ...) &&
                  std::is_invocable_v<Forward, const std::decay_t<Arguments>&...>) {
      return std::make_unique<TypedCall<Result, Forward, std::decay_t<Arguments>...>>(
          this->module(), forward_, std::tuple<std::decay_t<Arguments>...>(arguments_));
    }
    return nullptr;
  }

 private:
  template <typename Tuple>
  void run_with(Tuple&& arguments) {
    if constexpr (std::is_same_v<Result, std::monostate>) {
      std::apply(forward_, std::forward<Tuple>(arguments));
      this->result.emplace();
    } else {
      this->result.emplace(std::apply(forward_, std::forward<Tuple>(arguments)));
    }
  }

  Forward forward_;
  std::tuple<Arguments...> arguments_;
};

/// Returns what `forward(arguments...)` does. `forward` is copied, and may be called again in the
/// backward pass.
template <typename Forward, typename... Arguments>
auto call_unit(const UnitSlot& slot, torch::nn::Module& module, Forward forward,
               Arguments&&... arguments)
    -> std::decay_t<std::invoke_result_t<Forward, Arguments...>> {
  using Result = std::decay_t<std::invoke_result_t<Forward, Arguments...>>;
  if (slot.is_plain()) return forward(std::forward<Arguments>(arguments)...);
  TypedCall<std::conditional_t<std::is_void_v<Result>, std::monostate, Result>, Forward,
            Arguments&&...>
      call(module, forward, std::forward_as_tuple(std::forward<Arguments>(arguments)...));
  slot.runner ? slot.runner(call) : slot.compute(call);
  if constexpr (!std::is_void_v<Result>) return std::move(*call.result);
}

}  // namespace lockstep::internal
