#include "lockstep/job_files/visible_devices.h"

#include <algorithm>
#include <charconv>
#include <cstdint>

#include <fmt/format.h>

namespace lockstep::test {
namespace {

constexpr std::string_view kGpuPrefix = "GPU-";
constexpr std::string_view kMigPrefix = "MIG-";

std::string_view trimmed(std::string_view text) {
  constexpr std::string_view kSpaces = " \t\r\n";
  const size_t first = text.find_first_not_of(kSpaces);
  if (first == std::string_view::npos) return {};
  return text.substr(first, text.find_last_not_of(kSpaces) - first + 1);
}

std::vector<std::string_view> entries_of(std::string_view value) {
  std::vector<std::string_view> entries;
  for (size_t start = 0; start <= value.size();) {
    const size_t end = std::min(value.find(',', start), value.size());
    entries.push_back(trimmed(value.substr(start, end - start)));
    start = end + 1;
  }
  return entries;
}

/// Whatever follows the leading digits is ignored, so "0-2" is GPU 0.
std::optional<int> find_by_position(std::string_view entry, std::span<const int> accessible) {
  if (entry.starts_with('+')) entry.remove_prefix(1);
  size_t position = 0;
  const auto result = std::from_chars(entry.data(), entry.data() + entry.size(), position);
  if (result.ec != std::errc{} || position >= accessible.size()) return std::nullopt;
  return accessible[position];
}

std::optional<int> find_by_uuid(std::string_view entry, std::span<const int> accessible) {
  if (!entry.starts_with(kGpuPrefix)) return std::nullopt;
  const auto matches = [&](int physical) { return gpu_uuid(physical).starts_with(entry); };
  if (std::ranges::count_if(accessible, matches) != 1) return std::nullopt;
  return *std::ranges::find_if(accessible, matches);
}

/// A virtual GPU is its own only slice: "MIG-<digits>" or "MIG-GPU-<digits>/<instance>/<instance>".
std::optional<int> find_by_slice(std::string_view entry, std::span<const int> accessible) {
  entry.remove_prefix(kMigPrefix.size());
  if (entry.starts_with(kGpuPrefix)) {
    return find_by_uuid(entry.substr(0, entry.find('/')), accessible);
  }
  return find_by_uuid(fmt::format("{}{}", kGpuPrefix, entry), accessible);
}

}  // namespace

std::string gpu_uuid(int physical) {
  return fmt::format("{}{:08x}-0000-0000-0000-{:012x}", kGpuPrefix,
                     uint32_t{0xaaaaaaaa} + static_cast<uint32_t>(physical), physical + 1);
}

std::vector<int> visible_gpus(std::optional<std::string_view> value,
                              std::span<const int> accessible) {
  if (!value) return {accessible.begin(), accessible.end()};

  // The first entry fixes the form of all, and a process can use only one MIG slice.
  std::vector<std::string_view> entries = entries_of(*value);
  auto* find = entries.front().starts_with(kGpuPrefix) ? find_by_uuid : find_by_position;
  if (entries.front().starts_with(kMigPrefix)) {
    find = find_by_slice;
    entries.resize(1);
  }

  std::vector<int> visible;
  for (const std::string_view entry : entries) {
    const std::optional<int> physical = find(entry, accessible);
    if (!physical) break;
    if (std::ranges::count(visible, *physical) > 0) return {};
    visible.push_back(*physical);
  }
  return visible;
}

}  // namespace lockstep::test
