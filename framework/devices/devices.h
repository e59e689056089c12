// The value of the Trainer's `devices` and `gpus` options.
//
//   .devices = 3        three devices
//   .devices = {3}      the GPU with id 3
//   .devices = {1, 3}   GPUs 1 and 3, as does "1,3"
//   .devices = -1       all of them, as does "auto" or leaving the option out
#pragma once

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <string>
#include <utility>
#include <variant>
#include <vector>

namespace lockstep {

namespace internal {
template <typename T>
concept DeviceNumber = std::integral<T> && !std::same_as<T, bool> && !std::same_as<T, char>;
}  // namespace internal

/// Holds what the user wrote. It is checked when the Trainer's options are resolved.
class Devices {
 public:
  using Value = std::variant<std::monostate, int64_t, std::vector<int64_t>, std::string>;

  Devices() = default;
  template <internal::DeviceNumber T>
  Devices(T count) : value_(static_cast<int64_t>(count)) {}
  template <internal::DeviceNumber T>
  Devices(std::initializer_list<T> ids) : value_(std::vector<int64_t>(ids.begin(), ids.end())) {}
  Devices(const std::vector<int>& ids) : value_(std::vector<int64_t>(ids.begin(), ids.end())) {}
  Devices(std::string text) : value_(std::move(text)) {}
  Devices(const char* text) : value_(std::string(text)) {}
  Devices(std::nullptr_t) = delete;
  Devices(std::initializer_list<const char*>) = delete;

  const Value& value() const { return value_; }

 private:
  Value value_;
};

}  // namespace lockstep
