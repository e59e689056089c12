// Named values that can be saved: what a checkpoint, and each part of one, is made of.
//
//   State state;
//   state.set("best", 0.25);
//   const double best = state.get<double>("best");
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include <ATen/core/Dict.h>
#include <ATen/core/List.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/ivalue.h>

namespace lockstep {

/// A dictionary from text to bool, int64_t, double, std::string, tensors, lists and other States.
/// It keeps insertion order. Like a tensor it is a handle: copies share their contents.
class State {
 public:
  State();
  /// Throws CheckpointError, naming `what`, unless `value` is a dictionary.
  explicit State(const c10::IValue& value, std::string what = "the saved state");

  void set(const std::string& key, c10::IValue value);
  void set(const std::string& key, const State& state) { set(key, state.value()); }
  /// Stores a list in the form that Python's torch.load accepts.
  template <typename T>
  void set(const std::string& key, const std::vector<T>& items) {
    c10::impl::GenericList list(c10::AnyType::get());
    for (const T& item : items) {
      if constexpr (std::is_same_v<T, State>) {
        list.push_back(item.value());
      } else {
        list.push_back(item);
      }
    }
    set(key, c10::IValue(list));
  }

  bool contains(const std::string& key) const { return entries_.contains(key); }
  std::vector<std::string> keys() const;

  /// Throws CheckpointError, naming the key, if it is missing or holds another type.
  template <typename T>
  T get(const std::string& key) const {
    return convert<T>(at(key), key);
  }
  template <typename T>
  std::vector<T> get_list(const std::string& key) const {
    const c10::IValue list = at(key);
    require(list.isList(), key, "a list");
    std::vector<T> items;
    for (const c10::IValue& item : list.toListRef()) items.push_back(convert<T>(item, key));
    return items;
  }

  c10::IValue value() const { return entries_; }

 private:
  c10::IValue at(const std::string& key) const;
  void require(bool holds, const std::string& key, std::string_view expected) const;

  template <typename T>
  T convert(const c10::IValue& value, const std::string& key) const {
    if constexpr (std::is_same_v<T, State>) {
      return State(value, '"' + key + '"');
    } else if constexpr (std::is_same_v<T, c10::IValue>) {
      return value;
    } else {
      const c10::TypePtr type = c10::getTypePtrCopy<T>();
      require(value.type()->kind() == type->kind(), key, type->str());
      return value.to<T>();
    }
  }

  c10::impl::GenericDict entries_;
  std::string what_;
};

}  // namespace lockstep
