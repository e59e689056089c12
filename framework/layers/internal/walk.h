// Finds the tensors in a value of any type, and takes the value apart or puts it together.
#pragma once

#include <cstddef>
#include <optional>
#include <tuple>
#include <type_traits>
#include <typeinfo>
#include <utility>
#include <vector>

#include <ATen/core/Tensor.h>

namespace lockstep::internal {

/// It may change what it is shown, and so build a value as well as read one.
class Walker {
 public:
  virtual ~Walker() = default;
  virtual void tensor(at::Tensor& tensor) = 0;
  /// Numbers, and the lengths of containers.
  virtual void bytes(void* /*data*/, size_t /*size*/) {}
  /// A value that cannot be looked into.
  virtual void opaque(const std::type_info& /*type*/) {}
};

namespace walking {

inline constexpr size_t kMostFields = 8;

template <typename T, template <typename...> typename Template>
inline constexpr bool kIsA = false;
template <template <typename...> typename Template, typename... Arguments>
inline constexpr bool kIsA<Template<Arguments...>, Template> = true;

template <size_t>
struct AnyField {
  template <typename T>
  operator T() const;
};

template <typename Derived>
struct AnyBase {
  template <typename T>
    requires(std::is_base_of_v<T, Derived> && !std::is_same_v<T, Derived>)
  operator T() const;
};

/// In braces an array takes a value for each element, and in parentheses none, so only a struct
/// without arrays has a count that suits both.
template <typename T, size_t... I>
constexpr bool has_fields(std::index_sequence<I...> /*count*/) {
  return requires { T{AnyField<I>()...}; } && !requires { T{AnyField<I>()..., AnyField<0>()}; } &&
         (sizeof...(I) == 1 || std::is_constructible_v<T, AnyField<I>...>);
}

/// 0 unless it is a plain struct that structured bindings can take apart.
template <typename T, size_t N = kMostFields>
constexpr size_t count_fields() {
  // NOLINTNEXTLINE(bugprone-branch-clone): the second condition may be asked only of an aggregate.
  if constexpr (N == 0 || !std::is_aggregate_v<T> || std::is_array_v<T>) {
    return 0;
  } else if constexpr (requires { T{AnyBase<T>()}; }) {
    return 0;
  } else if constexpr (has_fields<T>(std::make_index_sequence<N>())) {
    return N;
  } else {
    return count_fields<T, N - 1>();
  }
}

#define LOCKSTEP_FIELDS(count, ...)  \
  if constexpr (N == (count)) {      \
    auto& [__VA_ARGS__] = value;     \
    return (void)visit(__VA_ARGS__); \
  }

template <size_t N, typename T, typename Visit>
void visit_fields(T& value, const Visit& visit) {
  LOCKSTEP_FIELDS(1, a)
  LOCKSTEP_FIELDS(2, a, b)
  LOCKSTEP_FIELDS(3, a, b, c)
  LOCKSTEP_FIELDS(4, a, b, c, d)
  LOCKSTEP_FIELDS(5, a, b, c, d, e)
  LOCKSTEP_FIELDS(6, a, b, c, d, e, f)
  LOCKSTEP_FIELDS(7, a, b, c, d, e, f, g)
  LOCKSTEP_FIELDS(8, a, b, c, d, e, f, g, h)
}

#undef LOCKSTEP_FIELDS

template <typename T>
concept Sequence =
    kIsA<T, std::vector> && std::is_default_constructible_v<typename T::value_type> &&
    !std::is_same_v<typename T::value_type, bool>;

template <typename T>
concept Optional =
    kIsA<T, std::optional> && std::is_default_constructible_v<typename T::value_type>;

template <typename T>
concept Plain = std::is_trivially_copyable_v<T> && !std::is_pointer_v<T> && !requires(T view) {
  { view.data() };
};

}  // namespace walking

/// Looks into vectors, optionals, tuples, pairs, arrays and plain structs of up to eight fields.
template <typename Value>
void walk(Value& given, Walker& walker) {
  using T = std::remove_const_t<Value>;
  T& value = const_cast<T&>(given);
  const auto each = [&](auto&... parts) { (walk(parts, walker), ...); };
  if constexpr (std::is_same_v<T, at::Tensor>) {
    walker.tensor(value);
  } else if constexpr (walking::Plain<T>) {
    walker.bytes(&value, sizeof(T));
  } else if constexpr (walking::Sequence<T>) {
    size_t size = value.size();
    walker.bytes(&size, sizeof size);
    if (size != value.size()) value.resize(size);
    for (auto& element : value) each(element);
  } else if constexpr (walking::Optional<T>) {
    bool present = value.has_value();
    walker.bytes(&present, sizeof present);
    if (present) each(value ? *value : value.emplace());
  } else if constexpr (requires { std::tuple_size<T>::value; }) {
    std::apply(each, value);
  } else if constexpr (constexpr size_t kFields = walking::count_fields<T>(); kFields > 0) {
    walking::visit_fields<kFields>(value, each);
  } else {
    walker.opaque(typeid(T));
  }
}

}  // namespace lockstep::internal
