// An event file is a series of TFRecords, each with one Event in the encoding of Protocol Buffers.
#include "lockstep/framework/loggers/tensorboard_logger.h"

#include <bit>

#include <fmt/format.h>

#include "lockstep/framework/host/host.h"

namespace lockstep {
namespace {

// The numbers of the fields of Event, Summary and Summary.Value.
constexpr int kEventWallTime = 1;
constexpr int kEventStep = 2;
constexpr int kEventFileVersion = 3;
constexpr int kEventSummary = 5;
constexpr int kSummaryValue = 1;
constexpr int kValueTag = 1;
constexpr int kValueNumber = 2;

template <typename T>
std::string little_endian(T number) {
  return {reinterpret_cast<const char*>(&number), sizeof number};
}

std::string varint(uint64_t number) {
  std::string bytes;
  for (; number >= 0x80; number >>= 7) bytes += static_cast<char>(number | 0x80);
  return bytes + static_cast<char>(number);
}

// A field begins with its number, and three bits for the way in which it is encoded.
std::string field(int number, int64_t value) { return varint(number << 3) + varint(value); }
std::string field(int number, double value) {
  return varint(number << 3 | 1) + little_endian(value);
}
std::string field(int number, float value) {
  return varint(number << 3 | 5) + little_endian(value);
}
std::string field(int number, const std::string& value) {
  return varint(number << 3 | 2) + varint(value.size()) + value;
}

/// CRC-32C, rotated and shifted as TFRecords have it.
std::string record_checksum(std::string_view bytes) {
  uint32_t crc = ~0U;
  for (const unsigned char byte : bytes) {
    crc ^= byte;
    for (int bit = 0; bit < 8; ++bit) crc = (crc >> 1) ^ ((crc & 1) * 0x82f63b78U);
  }
  return little_endian(std::rotr(~crc, 15) + 0xa282ead8U);
}

std::string event_record(double seconds, const std::string& fields) {
  const std::string event = field(kEventWallTime, seconds) + fields;
  const std::string length = little_endian(uint64_t{event.size()});
  return length + record_checksum(length) + event + record_checksum(event);
}

}  // namespace

void TensorBoardLogger::reopen(const std::filesystem::path& folder) {
  VersionedLogger::reopen(folder);
  folder_ = folder;
  file_.clear();
}

// An older file may end in a record that a kill has cut, after which TensorBoard reads nothing. It
// reads a folder's files in the order of their names.
void TensorBoardLogger::start_file(double seconds) {
  Host& host = current_host();
  const auto is_events = [](const std::string& name) { return name.starts_with("events.out."); };
  file_ =
      folder_ / fmt::format("events.out.tfevents.{:010}.{:05}.{}", static_cast<int64_t>(seconds),
                            std::ranges::count_if(host.files().list(folder_), is_events),
                            host.host_name());
  host.files().write(file_,
                     event_record(seconds, field(kEventFileVersion, std::string("brain.Event:2"))));
}

void TensorBoardLogger::log_metrics(const LoggedValues& values, int64_t epoch, int64_t step) {
  const double seconds =
      std::chrono::duration<double>(current_host().time_of_day().time_since_epoch()).count();
  if (file_.empty()) start_file(seconds);
  LoggedValues all = values;
  all.emplace("epoch", epoch);
  std::string summary;
  for (const auto& [key, value] : all) {
    summary += field(kSummaryValue,
                     field(kValueTag, key) + field(kValueNumber, static_cast<float>(value)));
  }
  current_host().files().append(
      file_, event_record(seconds, field(kEventStep, step) + field(kEventSummary, summary)));
}

}  // namespace lockstep
