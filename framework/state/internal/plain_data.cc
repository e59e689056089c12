#include "lockstep/framework/state/internal/plain_data.h"

#include <array>

#include <fmt/format.h>

#include "lockstep/framework/internal/text.h"

namespace lockstep::internal {

void PlainData::reset(size_t file_bytes) {
  constexpr size_t kReadsOfEachByte = 64;
  used_ = 0;
  texts_.clear();
  allowance_ = kReadsOfEachByte * file_bytes;
}

Value PlainData::find(Value container, std::string_view key) {
  const std::span<const Value> pairs = dictionary(container);
  for (size_t i = 0; i < pairs.size(); i += 2) {
    if (pairs[i].kind == Value::Kind::kText && pairs[i].extent == key.size() &&
        text(pairs[i]) == key) {
      return pairs[i + 1];
    }
  }
  return {};
}

int64_t PlainData::convert(Value value) {
  if (value.is_none()) return 0;
  if (value.kind == Value::Kind::kText) {
    if (const auto number = parse_integer<int64_t>(text(value))) return *number;
  }
  refuse(Value::Kind::kInteger);
}

void PlainData::refuse(Value::Kind wanted) const {
  constexpr std::array kNames = {"nothing", "an integer", "a number",
                                 "text",    "a list",     "a dictionary"};
  throw BadData(fmt::format("it has something else where {} has {}", expected_,
                            kNames.at(static_cast<size_t>(wanted))));
}

BadData truncated(size_t file_bytes) {
  return BadData{
      fmt::format("it is truncated, after {}", counted(static_cast<int64_t>(file_bytes), "byte"))};
}

}  // namespace lockstep::internal
