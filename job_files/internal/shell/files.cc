#include "lockstep/job_files/internal/shell/files.h"

#include <cerrno>
#include <cstring>
#include <fstream>

#include "lockstep/framework/internal/text.h"
#include "lockstep/job_files/internal/unknown.h"

namespace lockstep::test::launchers {
namespace {

std::string changed_by(int line, std::string_view path) {
  return unknown(fmt::format("what line {} makes of {}", line % kLinesPerFile, path));
}

}  // namespace

std::string_view base_name(std::string_view path) { return path.substr(path.rfind('/') + 1); }

std::string read_text(const std::filesystem::path& path) {
  std::ifstream file(path, std::ios::binary);
  std::string text(kMaxFileBytes + 1, '\0');
  file.read(text.data(), std::ssize(text));
  if (!file.is_open() || file.bad()) {
    throw IoError(fmt::format("Cannot read {}: {}.", path.string(), std::strerror(errno)));
  }
  if (file.gcount() > kMaxFileBytes) {
    throw IoError(fmt::format("{} is above the limit of 1 MiB for a job file.", path.string()));
  }
  text.resize(file.gcount());
  return text;
}

void Files::write(std::string_view path, std::string_view text, bool append, int line) {
  if (path.starts_with("/dev/")) return;
  if (path.starts_with("./")) path.remove_prefix(2);
  File& file = written_[std::string(path)];
  if (!append || file.text.empty()) file = {.first_line = line};
  file.text += text;
  paths_by_name_[std::string(base_name(path))] = path;
}

void Files::spoil(std::string_view path, int line) {
  if (path.starts_with("./")) path.remove_prefix(2);
  if (written(path) == nullptr) {
    spoilt_[std::string(path)] = line;
    return;
  }
  write(path, changed_by(line, path), /*append=*/false, line);
}

const Files::File* Files::written(std::string_view path) const {
  if (const auto found = written_.find(path); found != written_.end()) return &found->second;
  // The working directory is not followed, so "hosts" and "$PWD/hosts" are taken to be one file.
  const auto other = paths_by_name_.find(base_name(path));
  return other == paths_by_name_.end() ? nullptr : &written_.at(other->second);
}

const Files::File* Files::open(std::string_view path, int line, Remarks& remarks) {
  if (const File* file = written(path)) return file;
  if (job_file_.empty()) return nullptr;
  for (const std::filesystem::path& candidate : candidates(path)) {
    const File* file = load(candidate, line, remarks);
    if (file == nullptr) continue;
    const auto spoilt = spoilt_.find(path.substr(path.starts_with("./") ? 2 : 0));
    if (spoilt == spoilt_.end()) return file;
    write(path, changed_by(spoilt->second, path), /*append=*/false, spoilt->second);
    return written(path);
  }
  return nullptr;
}

std::vector<std::filesystem::path> Files::candidates(std::string_view path) const {
  constexpr size_t kMaxParts = 5;
  while (path.starts_with("./")) path.remove_prefix(2);
  auto parts = lockstep::internal::split(path, '/');
  std::vector<std::filesystem::path> found;
  std::filesystem::path tail;
  for (size_t used = 0; !parts.empty() && used < kMaxParts; ++used) {
    const std::string_view part = parts.back();
    parts.pop_back();
    if (part.empty() || part == ".." || shown(part) != part || doubt(part)) break;
    tail = tail.empty() ? std::filesystem::path(part) : part / tail;
    const std::filesystem::path beside = job_file_.parent_path() / tail;
    // A script seldom starts itself, and often one of the same name in another folder.
    if (parts.empty() || tail != job_file_.filename()) found.insert(found.begin(), beside);
    // A relative path starts where the job is submitted, as the job file's own does.
    if (parts.empty() && job_file_.is_relative() && used > 0) found.insert(found.begin(), tail);
  }
  return found;
}

const Files::File* Files::load(const std::filesystem::path& path, int line, Remarks& remarks) {
  constexpr size_t kMaxSought = 4096;
  constexpr int kMaxLoaded = 32;
  if (!on_disk_.contains(path) && on_disk_.size() == kMaxSought) return nullptr;
  const auto [entry, is_new] = on_disk_.try_emplace(path);
  std::optional<File>& file = entry->second;
  std::error_code absent;
  if (is_new && std::filesystem::is_regular_file(path, absent) &&
      std::filesystem::file_size(path, absent) <= kMaxFileBytes) {
    if (++loaded_ > kMaxLoaded) cannot_tell(line, "The job names more than {} files.", kMaxLoaded);
    std::string text = read_text(path);
    if (text.find('\0') == std::string::npos) {
      file = {std::move(text), remarks.add_file(path.string(), line)};
    }
  }
  return file ? &*file : nullptr;
}

}  // namespace lockstep::test::launchers
