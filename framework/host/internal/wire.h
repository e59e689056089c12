// Values as bytes, between processes of one machine. No address travels, so the two need not be one
// program. A plain struct goes field by field.
#pragma once

#include <chrono>
#include <cstring>
#include <optional>
#include <ranges>
#include <set>
#include <string>
#include <tuple>
#include <utility>
#include <variant>

namespace lockstep::internal {

/// True of types whose bytes mean the same in any process.
template <typename T>
constexpr bool kTravelsAsIs = std::is_arithmetic_v<T> || std::is_enum_v<T>;
template <typename Count, typename Period>
constexpr bool kTravelsAsIs<std::chrono::duration<Count, Period>> = true;

template <typename T>
concept TupleLike = requires { std::tuple_size<T>::value; };
template <typename T>
concept OptionalLike = std::is_same_v<T, std::optional<typename T::value_type>>;
template <typename T>
concept VariantLike = requires { std::variant_size<T>::value; };
/// Text that its holder does not own. The receiver keeps one copy of each for good.
template <typename T>
concept BorrowedText = std::is_same_v<T, const char*> || std::is_same_v<T, std::string_view>;

struct AnyField {
  template <typename T>
  operator T() const;
};

template <typename T, typename... Known>
consteval size_t count_fields() {
  if constexpr (requires { T{Known()..., AnyField()}; })
    return count_fields<T, Known..., AnyField>();
  return sizeof...(Known);
}

/// Specialize it for a struct that has a constructor.
template <typename T>
auto fields(T& value) {
#define LOCKSTEP_IF_FIELDS(count, ...)          \
  if constexpr (count_fields<T>() == (count)) { \
    auto& [__VA_ARGS__] = value;                \
    return std::tie(__VA_ARGS__);               \
  }
  // clang-format off
  if constexpr (std::is_empty_v<T>) return std::tuple();
  LOCKSTEP_IF_FIELDS(1, a)
  LOCKSTEP_IF_FIELDS(2, a, b)
  LOCKSTEP_IF_FIELDS(3, a, b, c)
  LOCKSTEP_IF_FIELDS(4, a, b, c, d)
  LOCKSTEP_IF_FIELDS(5, a, b, c, d, e)
  LOCKSTEP_IF_FIELDS(6, a, b, c, d, e, f)
  LOCKSTEP_IF_FIELDS(7, a, b, c, d, e, f, g)
  LOCKSTEP_IF_FIELDS(8, a, b, c, d, e, f, g, h)
  LOCKSTEP_IF_FIELDS(9, a, b, c, d, e, f, g, h, i)
  LOCKSTEP_IF_FIELDS(10, a, b, c, d, e, f, g, h, i, j)
  LOCKSTEP_IF_FIELDS(11, a, b, c, d, e, f, g, h, i, j, k)
  LOCKSTEP_IF_FIELDS(12, a, b, c, d, e, f, g, h, i, j, k, l)
  LOCKSTEP_IF_FIELDS(13, a, b, c, d, e, f, g, h, i, j, k, l, m)
  // clang-format on
#undef LOCKSTEP_IF_FIELDS
}

template <typename T>
void put(std::string& out, const T& value) {
  if constexpr (kTravelsAsIs<T>) {
    out.append(reinterpret_cast<const char*>(&value), sizeof(T));
  } else if constexpr (std::is_same_v<T, std::string> || BorrowedText<T>) {
    put(out, std::string_view(value).size());
    out += value;
  } else if constexpr (OptionalLike<T>) {
    put(out, value.has_value());
    if (value) put(out, *value);
  } else if constexpr (VariantLike<T>) {
    put(out, value.index());
    std::visit([&](const auto& held) { put(out, held); }, value);
  } else if constexpr (std::ranges::range<T>) {
    put(out, size_t{value.size()});
    for (const auto& each : value) put(out, each);
  } else if constexpr (TupleLike<T>) {
    std::apply([&](const auto&... each) { (put(out, each), ...); }, value);
  } else {
    put(out, fields(const_cast<T&>(value)));
  }
}

template <typename T>
T take(std::string_view& in);

template <typename T>
void take_into(std::string_view& in, T& value) {
  if constexpr (kTravelsAsIs<T>) {
    std::memcpy(static_cast<void*>(&value), in.data(), sizeof(T));
    in.remove_prefix(sizeof(T));
  } else if constexpr (std::is_same_v<T, std::string>) {
    const auto size = take<size_t>(in);
    value = in.substr(0, size);
    in.remove_prefix(size);
  } else if constexpr (BorrowedText<T>) {
    static std::set<std::string> kept;
    value = kept.insert(take<std::string>(in)).first->c_str();
  } else if constexpr (OptionalLike<T>) {
    value = take<bool>(in) ? T(take<typename T::value_type>(in)) : T();
  } else if constexpr (VariantLike<T>) {
    [&]<size_t... kIndex>(size_t index, std::index_sequence<kIndex...>) {
      ((index == kIndex ? take_into(in, value.template emplace<kIndex>()) : void()), ...);
    }(take<size_t>(in), std::make_index_sequence<std::variant_size_v<T>>());
  } else if constexpr (std::ranges::range<T>) {
    value.clear();
    for (auto left = take<size_t>(in); left > 0; --left) {
      if constexpr (requires { typename T::mapped_type; }) {
        value.insert(take<std::pair<typename T::key_type, typename T::mapped_type>>(in));
      } else {
        value.insert(value.end(), take<typename T::value_type>(in));
      }
    }
  } else if constexpr (TupleLike<T>) {
    std::apply([&](auto&... each) { (take_into(in, each), ...); }, value);
  } else {
    auto parts = fields(value);
    take_into(in, parts);
  }
}

/// Removes a value from the front of `in`.
template <typename T>
T take(std::string_view& in) {
  T value{};
  take_into(in, value);
  return value;
}

template <typename... Values>
std::string pack(const Values&... values) {
  std::string out;
  (put(out, values), ...);
  return out;
}

template <typename T>
T unpack(std::string_view in) {
  return take<T>(in);
}

}  // namespace lockstep::internal
