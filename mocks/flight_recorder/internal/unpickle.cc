// LibTorch's unpickler builds the objects that a pickle names, and an IValue for every number.

#include <cstring>

#include <fmt/format.h>

#include "lockstep/mocks/flight_recorder/internal/plain_data.h"

namespace lockstep::test::internal::recorder {
namespace {

// As Python's pickletools names them.
enum Opcode : uint8_t {
  kMark = '(',
  kEmptyTuple = ')',
  kStop = '.',
  kBinFloat = 'G',
  kBinInt = 'J',
  kBinInt1 = 'K',
  kBinInt2 = 'M',
  kNone = 'N',
  kBinUnicode = 'X',
  kEmptyList = ']',
  kAppend = 'a',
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
  kTuple1 = 0x85,
  kTuple2 = 0x86,
  kTuple3 = 0x87,
  kNewTrue = 0x88,
  kNewFalse = 0x89,
  kLong1 = 0x8a,
  kShortBinUnicode = 0x8c,
  kMemoize = 0x94,
  kFrame = 0x95,
};

class Unpickler {
 public:
  Unpickler(std::string_view bytes, PlainData& data) : bytes_(bytes), data_(data) {}

  Value run() {
    using Kind = Value::Kind;
    while (true) {
      // clang-format off
      switch (const auto opcode = number<uint8_t>()) {
        case kProto:           take(1); break;
        case kFrame:           take(8); break;
        case kMark:            marks_.push_back(stack_.size()); break;
        case kNone:            push({}); break;
        case kNewTrue:         push(Value::of(1)); break;
        case kNewFalse:        push(Value::of(int64_t{0})); break;
        case kBinInt1:         push(Value::of(number<uint8_t>())); break;
        case kBinInt2:         push(Value::of(number<uint16_t>())); break;
        case kBinInt:          push(Value::of(number<int32_t>())); break;
        case kLong1:           push(long_integer(take(number<uint8_t>()))); break;
        case kBinFloat:        take(8); push({Kind::kReal}); break;
        case kShortBinUnicode: push(Value::of(take(number<uint8_t>()))); break;
        case kBinUnicode:      push(Value::of(take(number<uint32_t>()))); break;
        case kEmptyTuple:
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
        default:               refuse(opcode);
      }
      // clang-format on
    }
  }

 private:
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

  static Value long_integer(std::string_view bytes) {
    if (bytes.size() > sizeof(int64_t)) return {Value::Kind::kReal};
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
    const Value tuple = data_.add(Value::Kind::kList);
    move_into(tuple, first);
    push(tuple);
  }

  void extend(Value::Kind kind, size_t first) {
    expect(first > 0 && stack_[first - 1].kind == kind &&
           (kind == Value::Kind::kList || (stack_.size() - first) % 2 == 0));
    move_into(stack_[first - 1], first);
  }

  [[gnu::always_inline]] void remember(size_t index) {
    expect(!stack_.empty() && index < bytes_.size());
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
      throw BadDump(fmt::format("it goes on after its pickle ends, at byte {}", position_));
    }
    return stack_.back();
  }

  void expect(bool sound) const {
    if (!sound) [[unlikely]]
      report_damage();
  }
  [[noreturn, gnu::cold]] void report_damage() const {
    throw BadDump(fmt::format("its pickle is damaged, at byte {}", position_));
  }
  [[noreturn, gnu::cold]] void refuse(uint8_t opcode) const {
    throw BadDump(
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

Value unpickle(std::string_view bytes, PlainData& data) {
  data.reset(bytes.size());
  return Unpickler(bytes, data).run();
}

}  // namespace lockstep::test::internal::recorder
