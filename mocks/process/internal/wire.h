// Values as bytes, between forks of one process. They share a program image, so plain values and
// pointers to functions or constants travel as they are. Any other struct lists its fields:
//
//   auto fields(Warning& warning, Wire) { return std::tie(warning.code, warning.message); }
#pragma once

#include <cstring>
#include <optional>
#include <ranges>
#include <string>
#include <string_view>
#include <tuple>
#include <type_traits>

namespace lockstep::test::internal {

/// Lets `fields` be declared in this namespace for a type of any other.
struct Wire {};

template <typename T>
concept TupleLike = requires { std::tuple_size<T>::value; };

template <typename T>
concept OptionalLike = std::is_same_v<T, std::optional<typename T::value_type>>;

template <typename T>
void put(std::string& out, const T& value) {
  if constexpr (std::is_trivially_copyable_v<T> && !TupleLike<T>) {
    out.append(reinterpret_cast<const char*>(&value), sizeof(T));
  } else if constexpr (OptionalLike<T>) {
    put(out, value.has_value());
    if (value) put(out, *value);
  } else if constexpr (std::is_same_v<T, std::string>) {
    put(out, value.size());
    out += value;
  } else if constexpr (std::ranges::range<T>) {
    put(out, size_t{value.size()});
    for (const auto& each : value) put(out, each);
  } else if constexpr (TupleLike<T>) {
    std::apply([&](const auto&... each) { (put(out, each), ...); }, value);
  } else {
    put(out, fields(const_cast<T&>(value), Wire()));
  }
}

template <typename T>
T take(std::string_view& in);

template <typename T>
void take_into(std::string_view& in, T& value) {
  if constexpr (std::is_trivially_copyable_v<T> && !TupleLike<T>) {
    std::memcpy(static_cast<void*>(&value), in.data(), sizeof(T));
    in.remove_prefix(sizeof(T));
  } else if constexpr (OptionalLike<T>) {
    value = take<bool>(in) ? T(take<typename T::value_type>(in)) : T();
  } else if constexpr (std::is_same_v<T, std::string>) {
    const auto size = take<size_t>(in);
    value = in.substr(0, size);
    in.remove_prefix(size);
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
    auto parts = fields(value, Wire());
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

}  // namespace lockstep::test::internal
