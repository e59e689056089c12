// The offsets here are those of the zip format, counted from the start of each part.
#include "lockstep/framework/state/internal/zip.h"

#include <algorithm>

#include <fmt/format.h>

#include "lockstep/framework/state/internal/plain_data.h"

namespace lockstep::internal {
namespace {

constexpr int64_t kMostDirectoryBytes = int64_t{128} << 20;
constexpr uint32_t kInZip64Field = 0xffffffffU;

void expect_sound_zip(bool sound) {
  if (!sound) throw BadData("it is damaged. Its list of records makes no sense");
}

template <typename T>
T number_at(std::string_view bytes, size_t offset) {
  T number = 0;
  expect_sound_zip(offset + sizeof number <= bytes.size());
  bytes.copy(reinterpret_cast<char*>(&number), sizeof number, offset);
  return number;
}

std::string read_directory(int64_t file_bytes, const ReadRange& read) {
  constexpr int64_t kEndBytes = 22;
  constexpr int64_t kLocatorBytes = 20;
  constexpr int64_t kLongEndBytes = 56;
  if (file_bytes < kEndBytes + kLocatorBytes) throw truncated(file_bytes);
  const std::string tail = read(file_bytes - kEndBytes - kLocatorBytes, kEndBytes + kLocatorBytes);
  const std::string_view end = std::string_view(tail).substr(kLocatorBytes);
  if (!end.starts_with(kZipEnd)) throw truncated(file_bytes);
  int64_t size = number_at<uint32_t>(end, 12);
  int64_t start = number_at<uint32_t>(end, 16);
  if (size == kInZip64Field || start == kInZip64Field) {
    const auto at = number_at<int64_t>(tail, 8);
    expect_sound_zip(at >= 0 && at <= file_bytes - kLongEndBytes);
    const std::string long_end = read(at, kLongEndBytes);
    size = number_at<int64_t>(long_end, 40);
    start = number_at<int64_t>(long_end, 48);
  }
  expect_sound_zip(start >= 0 && size >= 0 && size <= file_bytes - start);
  if (size > kMostDirectoryBytes) {
    throw BadData(fmt::format("its list of records has {} bytes, and the limit is {}", size,
                              kMostDirectoryBytes));
  }
  return read(start, size);
}

/// The numbers that were too large for their own fields, one after another.
std::string_view long_numbers(std::string_view extra) {
  while (extra.size() >= 4) {
    const std::string_view field = extra.substr(4, number_at<uint16_t>(extra, 2));
    if (number_at<uint16_t>(extra, 0) == 1) return field;
    extra.remove_prefix(4 + field.size());
  }
  return {};
}

}  // namespace

std::map<std::string, ZipRecord> zip_records(int64_t file_bytes, const ReadRange& read) {
  constexpr size_t kEntryBytes = 46;
  const std::string directory = read_directory(file_bytes, read);
  std::map<std::string, ZipRecord> records;
  for (std::string_view entry = directory; !entry.empty();) {
    const size_t name_bytes = number_at<uint16_t>(entry, 28);
    const size_t extra_bytes = number_at<uint16_t>(entry, 30);
    const size_t all = kEntryBytes + name_bytes + extra_bytes + number_at<uint16_t>(entry, 32);
    expect_sound_zip(entry.starts_with("PK\x01\x02") && all <= entry.size());
    std::string_view longs = long_numbers(entry.substr(kEntryBytes + name_bytes, extra_bytes));
    const auto field = [&](size_t offset) {
      int64_t number = number_at<uint32_t>(entry, offset);
      if (number == kInZip64Field) {
        number = number_at<int64_t>(longs, 0);
        longs.remove_prefix(sizeof number);
      }
      return number;
    };
    ZipRecord record{.bytes = field(24),
                     .checksum = number_at<uint32_t>(entry, 16),
                     .compressed = number_at<uint16_t>(entry, 10) != 0};
    field(20);
    record.header = field(42);
    expect_sound_zip(record.header >= 0 && record.header < file_bytes && record.bytes >= 0);
    const std::string_view path = entry.substr(kEntryBytes, name_bytes);
    records.emplace(path.substr(path.find('/') + 1), record);
    entry.remove_prefix(all);
  }
  return records;
}

int64_t start_of(const ZipRecord& record, const ReadRange& read) {
  constexpr int64_t kHeaderBytes = 30;
  const std::string header = read(record.header, kHeaderBytes);
  expect_sound_zip(header.starts_with(kZipStart));
  return record.header + kHeaderBytes + number_at<uint16_t>(header, 26) +
         number_at<uint16_t>(header, 28);
}

}  // namespace lockstep::internal
