// A tree of numbers, text, lists and dictionaries, as a pickle or a JSON text holds it.
//
//   PlainData data;
//   const Value root = unpickle(bytes, data);
//   for (const Value& entry : data.list(data.find(root, "entries"))) ...
//
// A large job leaves 30 million entries, so one PlainData serves file after file and keeps its
// memory, and text points into the file's bytes.
#pragma once

#include <cstdint>
#include <deque>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "lockstep/framework/errors.h"

namespace lockstep::test::internal::recorder {

/// Its message is a clause about the file, such as "it is truncated".
class BadDump : public Error {
 public:
  using Error::Error;
};

struct Value {
  enum class Kind : uint32_t { kNone, kInteger, kReal, kText, kList, kDictionary };

  static Value of(int64_t number) { return {Kind::kInteger, 0, {.number = number}}; }
  static Value of(std::string_view text) {
    return {
        Kind::kText, static_cast<uint32_t>(text.size()), {.text = std::to_address(text.begin())}};
  }
  bool is_none() const { return kind == Kind::kNone; }

  Kind kind = Kind::kNone;
  uint32_t extent = 0;  ///< The length of a text, or the number of a list or dictionary.
  union {
    int64_t number;  ///< A boolean is 0 or 1.
    const char* text;
  } as{};
};

class PlainData {
 public:
  /// Forgets every value, to make way for those of a file of this size.
  void reset(size_t file_bytes);

  /// A new and empty list or dictionary.
  Value add(Value::Kind kind) {
    if (used_ == containers_.size()) containers_.emplace_back();
    containers_[used_].clear();
    return {kind, used_++};
  }
  /// For text that does not stand in the file's bytes as it is.
  Value add(std::string text) { return Value::of(texts_.emplace_back(std::move(text))); }
  /// A dictionary's keys and values alternate.
  std::vector<Value>& contents(Value container) { return containers_[container.extent]; }
  size_t containers() const { return used_; }

  // These throw BadDump for a value of another kind. None reads as empty, or as 0.

  std::span<const Value> list(Value value) { return items(value, Value::Kind::kList); }
  std::span<const Value> dictionary(Value value) { return items(value, Value::Kind::kDictionary); }
  std::string_view text(Value value) {
    if (value.is_none()) return {};
    if (value.kind != Value::Kind::kText) refuse(Value::Kind::kText);
    spend(value.extent);
    return {value.as.text, value.extent};
  }
  /// JSON dumps write some numbers as text.
  int64_t integer(Value value) {
    return value.kind == Value::Kind::kInteger ? value.as.number : convert(value);
  }
  /// None if the dictionary has no such key.
  Value find(Value container, std::string_view key);

 private:
  std::span<const Value> items(Value value, Value::Kind kind) {
    if (value.is_none()) return {};
    if (value.kind != kind) refuse(kind);
    spend(containers_[value.extent].size());
    return containers_[value.extent];
  }
  // A pickle can name one large value any number of times, so reading is rationed.
  void spend(size_t amount) {
    if (amount > allowance_) throw BadDump("it repeats its values far more often than a dump does");
    allowance_ -= amount;
  }
  int64_t convert(Value value);
  [[noreturn]] static void refuse(Value::Kind wanted);

  std::vector<std::vector<Value>> containers_;
  uint32_t used_ = 0;
  std::deque<std::string> texts_;
  size_t allowance_ = 0;
};

/// Reads protocols 2 to 5, but only their plain data: whatever would name, build or call an object
/// is refused. The result lives as long as `bytes`, and until `data` is used again.
Value unpickle(std::string_view bytes, PlainData& data);

/// Likewise for JSON.
Value parse_json(std::string_view bytes, PlainData& data);

/// For a file that ends before its data does.
BadDump truncated(size_t file_bytes);

}  // namespace lockstep::test::internal::recorder
