// A tree of numbers, text, lists and dictionaries, as a pickle or a JSON text holds it.
//
//   PlainData data("a Flight Recorder dump");
//   const Value root = unpickle(bytes, data);
//   for (const Value& entry : data.list(data.find(root, "entries"))) ...
//
// A large job's dumps have 30 million entries, so one PlainData serves file after file and keeps
// its memory, and text points into the file's bytes.
#pragma once

#include <cstdint>
#include <deque>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "lockstep/framework/errors.h"

namespace lockstep::internal {

/// Its message is a clause about the file, such as "it is truncated".
class BadData : public Error {
 public:
  using Error::Error;
};

struct Value {
  enum class Kind : uint32_t { kNone, kInteger, kReal, kText, kList, kDictionary, kName, kObject };

  static Value of(int64_t number) { return {Kind::kInteger, 0, {.number = number}}; }
  static Value of(std::string_view text) {
    return {
        Kind::kText, static_cast<uint32_t>(text.size()), {.text = std::to_address(text.begin())}};
  }
  bool is_none() const { return kind == Kind::kNone; }
  bool is_boolean() const { return kind == Kind::kInteger && extent == 1; }
  bool is_tuple() const { return kind == Kind::kList && as.number == 1; }

  Kind kind = Kind::kNone;
  uint32_t extent = 0;  ///< The length of a text, or the number of what has contents.
  union {
    int64_t number;  ///< A boolean is 0 or 1.
    double real;
    const char* text;
  } as{};
};

class PlainData {
 public:
  /// `expected` is what the files should be, for messages.
  explicit PlainData(const char* expected) : expected_(expected) {}

  /// Forgets every value, to make way for those of a file of this size.
  void reset(size_t file_bytes);

  /// One that has contents, and none so far.
  Value add(Value::Kind kind) {
    if (used_ == containers_.size()) containers_.emplace_back();
    containers_[used_].clear();
    return {kind, used_++};
  }
  /// For text that does not stand in the file's bytes as it is.
  Value add(std::string text) { return Value::of(texts_.emplace_back(std::move(text))); }
  /// A dictionary's keys and values alternate. A name has its module and itself, and an object the
  /// ObjectFields.
  std::vector<Value>& contents(Value container) { return containers_[container.extent]; }
  size_t containers() const { return used_; }

  // These throw BadData for a value of another kind. None reads as empty, or as 0.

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
    if (amount > allowance_)
      throw BadData("it repeats its values far more often than a real one does");
    allowance_ -= amount;
  }
  int64_t convert(Value value);
  [[noreturn]] void refuse(Value::Kind wanted) const;

  const char* expected_;
  std::vector<std::vector<Value>> containers_;
  uint32_t used_ = 0;
  std::deque<std::string> texts_;
  size_t allowance_ = 0;
};

/// What a pickle says of an object, which is never built.
enum ObjectField {
  kObjectMaker,      ///< A name. None for a persistent id, such as PyTorch gives each storage.
  kObjectArguments,  ///< Or that id.
  kObjectState,
  kObjectItems,  ///< A dictionary.
};

enum class Objects { kRefuse, kDescribe };

/// Reads protocols 2 to 5, and runs nothing. The result lives as long as `bytes`, and until `data`
/// is used again. Where objects are described, bytes and sets are objects with no maker.
Value unpickle(std::string_view bytes, PlainData& data, Objects objects = Objects::kRefuse);

/// For a file that ends before its data does.
BadData truncated(size_t file_bytes);

}  // namespace lockstep::internal
