// Where the records of a PyTorch file lie. LibTorch's reader tells neither their checksums, nor
// why a file is damaged.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <string>
#include <string_view>

namespace lockstep::internal {

inline constexpr std::string_view kZipStart = "PK\x03\x04";
inline constexpr std::string_view kZipEnd = "PK\x05\x06";

struct ZipRecord {
  int64_t header = 0;  ///< The offset of what comes before its bytes.
  int64_t bytes = 0;
  uint32_t checksum = 0;  ///< 0 if it is empty, or was saved with checksums turned off.
  bool compressed = false;
};

using ReadRange = std::function<std::string(int64_t offset, int64_t bytes)>;

/// By name, without the folder that all are in. Throws BadData.
std::map<std::string, ZipRecord> zip_records(int64_t file_bytes, const ReadRange& read);

/// The offset of its bytes. Throws BadData.
int64_t start_of(const ZipRecord& record, const ReadRange& read);

}  // namespace lockstep::internal
