#include "lockstep/mocks/flight_recorder/internal/dump_files.h"

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <fstream>
#include <future>
#include <map>
#include <optional>
#include <system_error>
#include <thread>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "lockstep/framework/internal/text.h"
#include "lockstep/mocks/flight_recorder/internal/dump_reader.h"
#include "lockstep/mocks/flight_recorder/internal/parse_json.h"

namespace lockstep::test::internal::recorder {
namespace {

namespace fs = std::filesystem;

constexpr size_t kMostFileBytes = size_t{256} << 20;

/// A file's name, cut at its rank. Nothing inside a dump tells that.
struct RankedName {
  std::string pattern;  ///< The name with a slash in place of the rank.
  std::optional<int> rank;
};

// The number after "rank", or else the last one.
RankedName split_name(const std::string& name) {
  constexpr const char* kDigits = "0123456789";
  size_t first = name.find_last_of(kDigits);
  if (first == std::string::npos) return {name};
  first = name.find_last_not_of(kDigits, first) + 1;
  if (const size_t word = name.rfind("rank"); word != std::string::npos) {
    const size_t after = name.find_first_not_of("_-", word + 4);
    if (after != std::string::npos && after == name.find_first_of(kDigits, word)) first = after;
  }
  const size_t length = std::min(name.find_first_not_of(kDigits, first), name.size()) - first;
  return {std::string(name).replace(first, length, "/"),
          lockstep::internal::parse_integer(name.substr(first, length)).value_or(kMostRanks)};
}

void load(const fs::path& file, size_t size, std::string& bytes) {
  bytes.resize(size);
  std::ifstream in(file, std::ios::binary);
  if (!in || in.read(bytes.data(), std::ssize(bytes)).bad()) {
    throw fs::filesystem_error("", std::error_code(errno, std::generic_category()));
  }
  bytes.resize(in.gcount());
}

std::vector<fs::path> dumps_below(const fs::path& folder) {
  std::map<std::string, std::vector<fs::path>> by_pattern;
  for (fs::recursive_directory_iterator entry(folder), end; entry != end; ++entry) {
    const std::string name = entry->path().filename();
    if (name.starts_with('.')) {
      entry.disable_recursion_pending();
    } else if (entry->is_regular_file()) {
      by_pattern[split_name(name).pattern].push_back(*entry);
    }
  }
  std::vector<fs::path> files;
  for (const auto& [pattern, alike] : by_pattern) {
    // PyTorch's own names end so, and tell a dump even if all are empty.
    if (pattern.ends_with("_trace_rank_/") || std::ranges::any_of(alike, may_be_dump)) {
      files.insert(files.end(), alike.begin(), alike.end());
    }
  }
  if (files.empty()) {
    throw IoError(fmt::format("{} holds no Flight Recorder dump.", folder.string()));
  }
  return files;
}

Dump read_file(const fs::path& file, DumpReader& reader, std::string& bytes) {
  const uintmax_t size = fs::file_size(file);
  if (size > kMostFileBytes) {
    throw BadData(fmt::format("it is larger than {} MiB", kMostFileBytes >> 20));
  }
  load(file, size, bytes);
  Dump dump = reader.read(bytes);
  const std::optional<int> rank = split_name(file.filename()).rank;
  if (!rank || *rank >= kMostRanks) {
    throw BadData(fmt::format(
        "only its name can tell its rank, so end that in a number below {}, as in trace_3",
        kMostRanks));
  }
  dump.file = file;
  dump.rank = *rank;
  dump.written = std::chrono::file_clock::to_sys(fs::last_write_time(file));
  return dump;
}

std::string cannot_read(const fs::path& file, const std::string& cause) {
  return fmt::format("Cannot read {}: {}.", file.string(), cause);
}

}  // namespace

bool may_be_dump(const fs::path& file) {
  constexpr size_t kTellingBytes = size_t{64} << 10;
  std::string start;
  try {
    if (!fs::is_regular_file(file)) return false;
    load(file, kTellingBytes, start);
  } catch (const fs::filesystem_error&) {
    return false;
  }
  return starts_like_dump(start);
}

std::vector<Dump> read_dumps(const std::vector<fs::path>& paths) {
  std::vector<fs::path> files;
  for (const fs::path& path : paths) {
    try {
      const std::vector found = fs::is_directory(path) ? dumps_below(path) : std::vector{path};
      files.insert(files.end(), found.begin(), found.end());
    } catch (const fs::filesystem_error& error) {
      throw IoError(
          cannot_read(error.path1().empty() ? path : error.path1(), error.code().message()));
    }
  }
  std::ranges::sort(files);

  std::vector<Dump> dumps(files.size());
  std::vector<std::string> errors(files.size());
  std::atomic<size_t> next = 0;
  const auto work = [&] {
    DumpReader reader;
    std::string bytes;
    for (size_t i = next++; i < files.size(); i = next++) {
      try {
        dumps[i] = read_file(files[i], reader, bytes);
      } catch (const BadData& error) {
        errors[i] = cannot_read(files[i], error.what());
      } catch (const fs::filesystem_error& error) {
        errors[i] = cannot_read(files[i], error.code().message());
      }
    }
  };
  constexpr size_t kFilesWorthAThread = 16;
  const size_t threads =
      std::min<size_t>(std::thread::hardware_concurrency(), files.size() / kFilesWorthAThread);
  std::vector<std::future<void>> others;
  for (size_t i = 1; i < threads; ++i) others.push_back(std::async(std::launch::async, work));
  work();
  for (auto& other : others) other.get();

  constexpr size_t kMostErrors = 10;
  std::erase(errors, "");
  if (errors.empty()) return dumps;
  if (errors.size() > kMostErrors) {
    errors[kMostErrors] = fmt::format("In all, {} files cannot be read.", errors.size());
    errors.resize(kMostErrors + 1);
  }
  throw IoError(fmt::format("{}", fmt::join(errors, "\n")));
}

}  // namespace lockstep::test::internal::recorder
