// LibTorch's unpickler builds the objects that a pickle names, and an IValue for every number.

#include <bit>
#include <cmath>
#include <cstring>

#include <fmt/format.h>

#include "lockstep/framework/state/internal/plain_data.h"

namespace lockstep::internal {
namespace {

// As Python's pickletools names them.
enum Opcode : uint8_t {
  kMark = '(',
  kEmptyTuple = ')',
  kStop = '.',
  kPop = '0',
  kPopMark = '1',
  kBinBytes = 'B',
  kShortBinBytes = 'C',
  kBinFloat = 'G',
  kBinInt = 'J',
  kBinInt1 = 'K',
  kBinInt2 = 'M',
  kNone = 'N',
  kBinPersId = 'Q',
  kReduce = 'R',
  kBinUnicode = 'X',
  kEmptyList = ']',
  kAppend = 'a',
  kBuild = 'b',
  kGlobal = 'c',
  kAppends = 'e',
  kBinGet = 'h',
  kLongBinGet = 'j',
  kBinPut = 'q',
  kLongBinPut = 'r',
  kSetItem = 's',
  kTuple = 't',
  kSetItems = 'u',
  kEmptyDict = '}',
  kProto = 0x80,
  kNewObj = 0x81,
  kTuple1 = 0x85,
  kTuple2 = 0x86,
  kTuple3 = 0x87,
  kNewTrue = 0x88,
  kNewFalse = 0x89,
  kLong1 = 0x8a,
  kShortBinUnicode = 0x8c,
  kEmptySet = 0x8f,
  kAddItems = 0x90,
  kFrozenSet = 0x91,
  kNewObjEx = 0x92,
  kStackGlobal = 0x93,
  kMemoize = 0x94,
  kFrame = 0x95,
  kByteArray8 = 0x96,
};

/// Where objects are described. A checkpoint of 16,384 ranks has a quarter as many.
constexpr size_t kMostOpcodes = size_t{1} << 24;

template <Objects kObjects>
class Unpickler {
 public:
  Unpickler(std::string_view bytes, PlainData& data) : bytes_(bytes), data_(data) {}

  Value run() {
    using Kind = Value::Kind;
    for (size_t count = 0;; ++count) {
      if (kObjects == Objects::kDescribe && count == kMostOpcodes) {
        throw BadData(
            fmt::format("its pickle has more than {} opcodes, which is the limit", count));
      }
      // clang-format off
      switch (const auto opcode = number<uint8_t>()) {
        case kProto:           take(1); break;
        case kFrame:           take(8); break;
        case kMark:            marks_.push_back(stack_.size()); break;
        case kNone:            push({}); break;
        case kNewTrue:         push({Kind::kInteger, 1, {.number = 1}}); break;
        case kNewFalse:        push({Kind::kInteger, 1}); break;
        case kBinInt1:         push(Value::of(number<uint8_t>())); break;
        case kBinInt2:         push(Value::of(number<uint16_t>())); break;
        case kBinInt:          push(Value::of(number<int32_t>())); break;
        case kLong1:           push(long_integer(take(number<uint8_t>()))); break;
        case kBinFloat:        push(real()); break;
        case kShortBinUnicode: push(Value::of(take(number<uint8_t>()))); break;
        case kBinUnicode:      push(Value::of(take(number<uint32_t>()))); break;
        case kEmptyTuple:      make_tuple(last(0)); break;
        case kEmptyList:       push(data_.add(Kind::kList)); break;
        case kEmptyDict:       push(data_.add(Kind::kDictionary)); break;
        case kTuple1:
        case kTuple2:
        case kTuple3:          make_tuple(last(opcode - kTuple1 + 1)); break;
        case kTuple:           make_tuple(marked()); break;
        case kAppend:          extend(Kind::kList, last(1)); break;
        case kAppends:         extend(Kind::kList, marked()); break;
        case kSetItem:         extend(Kind::kDictionary, last(2)); break;
        case kSetItems:        extend(Kind::kDictionary, marked()); break;
        case kBinPut:          remember(number<uint8_t>()); break;
        case kLongBinPut:      remember(number<uint32_t>()); break;
        case kMemoize:         remember(memo_.size()); break;
        case kBinGet:          recall(number<uint8_t>()); break;
        case kLongBinGet:      recall(number<uint32_t>()); break;
        case kStop:            return result();
        default:               describe(opcode);
      }
      // clang-format on
    }
  }

 private:
  void describe(uint8_t opcode) {
    if (kObjects == Objects::kRefuse) refuse(opcode);
    // clang-format off
    switch (opcode) {
      case kGlobal:        push(line()); push(line()); [[fallthrough]];
      case kStackGlobal:   make_name(); break;
      case kNewObjEx:      stack_.resize(last(1)); [[fallthrough]];
      case kNewObj:
      case kReduce:        make_object(last(2)); break;
      case kBinPersId:     stack_.insert(stack_.begin() + last(1), Value()); make_object(last(2)); break;
      case kBuild:         build(); break;
      case kShortBinBytes: take(number<uint8_t>()); make_object(last(0)); break;
      case kBinBytes:      take(number<uint32_t>()); make_object(last(0)); break;
      case kByteArray8:    take(number<uint64_t>()); make_object(last(0)); break;
      case kFrozenSet:     stack_.resize(marked()); [[fallthrough]];
      case kEmptySet:      make_object(last(0)); break;
      case kAddItems:
      case kPopMark:       stack_.resize(marked()); break;
      case kPop:           stack_.resize(last(1)); break;
      default:             report_damage();
    }
    // clang-format on
  }

  Value line() {
    const size_t end = bytes_.find('\n', position_);
    if (end == std::string_view::npos) throw truncated(bytes_.size());
    const std::string_view text = take(end + 1 - position_);
    return Value::of(text.substr(0, text.size() - 1));
  }

  void make_name() {
    const Value name = data_.add(Value::Kind::kName);
    move_into(name, last(2));
    push(name);
  }

  void make_object(size_t first) {
    const Value items = data_.add(Value::Kind::kDictionary);
    const Value object = data_.add(Value::Kind::kObject);
    move_into(object, first);
    data_.contents(object).resize(kObjectItems);
    data_.contents(object).push_back(items);
    push(object);
  }

  void build() {
    const Value object = stack_[last(2)];
    expect(object.kind == Value::Kind::kObject);
    data_.contents(object)[kObjectState] = stack_.back();
    stack_.pop_back();
  }

  std::string_view take(size_t count) {
    if (count > bytes_.size() - position_) throw truncated(bytes_.size());
    position_ += count;
    return {bytes_.data() + position_ - count, count};
  }

  // Pickles are little-endian, like every machine that PyTorch has NCCL for.
  template <typename Number>
  Number number() {
    Number value;
    const std::string_view bytes = take(sizeof value);
    std::memcpy(&value, bytes.data(), bytes.size());
    return value;
  }

  Value real() {  // The one number that is big-endian.
    const auto value = std::bit_cast<double>(__builtin_bswap64(number<uint64_t>()));
    return {Value::Kind::kReal, 0, {.real = value}};
  }

  static Value long_integer(std::string_view bytes) {
    if (bytes.size() > sizeof(int64_t)) return {Value::Kind::kReal, 0, {.real = NAN}};
    int64_t value = !bytes.empty() && static_cast<int8_t>(bytes.back()) < 0 ? -1 : 0;
    std::memcpy(&value, bytes.data(), bytes.size());
    return Value::of(value);
  }

  void push(Value value) { stack_.push_back(value); }

  // These two say where on the stack an opcode's operands begin.
  size_t last(size_t count) const {
    expect(count <= stack_.size());
    return stack_.size() - count;
  }
  size_t marked() {
    expect(!marks_.empty() && marks_.back() <= stack_.size());
    const size_t first = marks_.back();
    marks_.pop_back();
    return first;
  }

  void move_into(Value container, size_t first) {
    std::vector<Value>& contents = data_.contents(container);
    contents.insert(contents.end(), stack_.begin() + static_cast<ptrdiff_t>(first), stack_.end());
    stack_.resize(first);
  }

  void make_tuple(size_t first) {
    Value tuple = data_.add(Value::Kind::kList);
    tuple.as.number = 1;
    move_into(tuple, first);
    push(tuple);
  }

  void extend(Value::Kind kind, size_t first) {
    expect(first > 0 && (kind == Value::Kind::kList || (stack_.size() - first) % 2 == 0));
    Value container = stack_[first - 1];
    if (kObjects == Objects::kDescribe && container.kind == Value::Kind::kObject) {
      if (kind == Value::Kind::kList) return stack_.resize(first);
      container = data_.contents(container)[kObjectItems];
    }
    expect(container.kind == kind);
    move_into(container, first);
  }

  [[gnu::always_inline]] void remember(size_t index) {
    expect(!stack_.empty() && index < bytes_.size() &&
           (kObjects == Objects::kRefuse || index < kMostOpcodes));
    if (index > memo_.size()) memo_.resize(index);
    if (index == memo_.size()) {
      memo_.push_back(stack_.back());
    } else {
      memo_[index] = stack_.back();
    }
  }

  void recall(size_t index) {
    expect(index < memo_.size());
    push(memo_[index]);
  }

  Value result() const {
    expect(stack_.size() == 1);
    // Two dumps that were joined, say, of which the second would be lost.
    if (bytes_.find_first_not_of("\r\n", position_) != std::string_view::npos) {
      throw BadData(fmt::format("it goes on after its pickle ends, at byte {}", position_));
    }
    return stack_.back();
  }

  void expect(bool sound) const {
    if (!sound) [[unlikely]]
      report_damage();
  }
  [[noreturn, gnu::cold]] void report_damage() const {
    throw BadData(fmt::format("its pickle is damaged, at byte {}", position_));
  }
  [[noreturn, gnu::cold]] void refuse(uint8_t opcode) const {
    throw BadData(
        fmt::format("it is damaged, or holds more than plain data: byte {} is the pickle opcode "
                    "{:#04x}. Nothing in it was run",
                    position_ - 1, opcode));
  }

  const std::string_view bytes_;
  PlainData& data_;
  size_t position_ = 0;
  std::vector<Value> stack_;
  std::vector<size_t> marks_;
  std::vector<Value> memo_;
};

}  // namespace

Value unpickle(std::string_view bytes, PlainData& data, Objects objects) {
  data.reset(bytes.size());
  return objects == Objects::kRefuse ? Unpickler<Objects::kRefuse>(bytes, data).run()
                                     : Unpickler<Objects::kDescribe>(bytes, data).run();
}

}  // namespace lockstep::internal
