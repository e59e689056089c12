// Marks a module as a unit: a piece that a strategy may gather, recompute or put on a pipeline
// stage by itself. LibTorch modules have no hooks, so the mark takes the place of TORCH_MODULE:
//
//   using Block = lockstep::Unit<BlockImpl>;                 // In place of TORCH_MODULE(Block).
//   lockstep::Unit<torch::nn::Embedding> embedding{50'000, 512};
//
// It is built and called as before, and its parameters keep their names.
#pragma once

#include <type_traits>
#include <utility>

#include <torch/nn/pimpl.h>

#include "lockstep/framework/layers/internal/unit_call.h"

namespace lockstep {
namespace internal {

template <typename T>
struct ImplOf {
  using type = T;
};
template <typename T>
  requires requires { typename T::ContainedType; }
struct ImplOf<T> {
  using type = typename T::ContainedType;
};

template <typename Impl>
struct OwnForward {
  template <typename... Arguments>
  auto operator()(Arguments&&... arguments) const
      -> decltype(std::declval<Impl&>().forward(std::forward<Arguments>(arguments)...)) {
    return module->Impl::forward(std::forward<Arguments>(arguments)...);
  }
  Impl* module;
};

/// For a forward that is overloaded or has default arguments.
template <typename Impl, typename Signature = void>
class UnitOf : public Impl, public IsUnit {
 public:
  using Impl::Impl;
  template <typename... Arguments>
  // NOLINTNEXTLINE(bugprone-derived-method-shadowing-base-method): modules have no virtual one.
  auto forward(Arguments&&... arguments) {
    return call_unit(unit_slot, *this, OwnForward<Impl>{this},
                     std::forward<Arguments>(arguments)...);
  }
};

/// With the module's own signature, braces work as arguments, and torch::nn::Sequential takes it.
template <typename Impl, typename Result, typename... Arguments>
class UnitOf<Impl, Result(Arguments...)> : public Impl, public IsUnit {
 public:
  using Impl::Impl;
  // NOLINTNEXTLINE(bugprone-derived-method-shadowing-base-method): modules have no virtual one.
  std::decay_t<Result> forward(Arguments... arguments) {
    return call_unit(unit_slot, *this, OwnForward<Impl>{this},
                     std::forward<Arguments>(arguments)...);
  }
};

template <typename Impl, typename Tuple, size_t... I>
constexpr bool is_callable_with(std::index_sequence<I...> /*first*/) {
  return std::is_invocable_v<OwnForward<Impl>, std::tuple_element_t<I, Tuple>...>;
}

template <typename Impl, typename Method>
struct SignatureOf {
  using type = void;
};
template <typename Impl, typename Result, typename Class, typename... Arguments>
  requires(sizeof...(Arguments) > 0 && !is_callable_with<Impl, std::tuple<Arguments...>>(
                                           std::make_index_sequence<sizeof...(Arguments) - 1>()))
struct SignatureOf<Impl, Result (Class::*)(Arguments...)> {
  using type = Result(Arguments...);
};

template <typename Impl>
struct MarkedAsUnit {
  using type = UnitOf<Impl>;
};
template <typename Impl>
  requires requires { &Impl::forward; }
struct MarkedAsUnit<Impl> {
  using type = UnitOf<Impl, typename SignatureOf<Impl, decltype(&Impl::forward)>::type>;
};

}  // namespace internal

/// `T` is a module's class, or its holder. Tensors are found among the arguments and in the result
/// by themselves, and in tuples, pairs, arrays, vectors, optionals and plain structs.
///
/// Only forward is marked. It must be called through this type, and not through a pointer to `T`.
template <typename T>
using Unit = torch::nn::ModuleHolder<
    typename internal::MarkedAsUnit<typename internal::ImplOf<T>::type>::type>;

}  // namespace lockstep
