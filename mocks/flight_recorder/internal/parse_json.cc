#include "lockstep/mocks/flight_recorder/internal/parse_json.h"

#include <fmt/format.h>
#include <nlohmann/json.hpp>

namespace lockstep::test::internal::recorder {
namespace {

class JsonEvents final : public nlohmann::json::json_sax_t {
 public:
  JsonEvents(size_t file_bytes, PlainData& data)
      : file_bytes_(file_bytes), data_(data), open_{data.add(Value::Kind::kList)} {}

  Value root() { return data_.contents(open_.front()).front(); }

  bool null() override { return put({}); }
  bool boolean(bool value) override { return put(Value::of(value ? 1 : 0)); }
  bool number_integer(int64_t value) override { return put(Value::of(value)); }
  bool number_unsigned(uint64_t value) override {
    return put(Value::of(static_cast<int64_t>(value)));
  }
  bool number_float(double /*value*/, const std::string& /*text*/) override {
    return put({Value::Kind::kReal});
  }
  bool string(std::string& text) override { return put(data_.add(text)); }
  bool key(std::string& text) override { return string(text); }
  bool binary(binary_t& /*bytes*/) override { return put({}); }
  bool start_object(size_t /*size*/) override { return open(Value::Kind::kDictionary); }
  bool start_array(size_t /*size*/) override { return open(Value::Kind::kList); }
  bool end_object() override { return end_array(); }
  bool end_array() override {
    open_.pop_back();
    return true;
  }
  bool parse_error(size_t position, const std::string& /*token*/,
                   const nlohmann::json::exception& /*error*/) override {
    if (position > file_bytes_) throw truncated(file_bytes_);
    throw BadData(fmt::format("it is not valid JSON, at byte {}", position));
  }

 private:
  bool put(Value value) {
    data_.contents(open_.back()).push_back(value);
    return true;
  }
  bool open(Value::Kind kind) {
    const Value container = data_.add(kind);
    put(container);
    open_.push_back(container);
    return true;
  }

  size_t file_bytes_;
  PlainData& data_;
  std::vector<Value> open_;
};

}  // namespace

Value parse_json(std::string_view bytes, PlainData& data) {
  data.reset(bytes.size());
  JsonEvents events(bytes.size(), data);
  nlohmann::json::sax_parse(bytes.begin(), bytes.end(), &events);
  return events.root();
}

}  // namespace lockstep::test::internal::recorder
