#include "lockstep/framework/host/file_system.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <system_error>
#include <utility>

#include <fmt/format.h>

#include "lockstep/framework/errors.h"
#include "lockstep/framework/host/internal/descriptor.h"
#include "lockstep/framework/internal/overrides.h"

namespace lockstep {
namespace {

using internal::Descriptor;

[[noreturn]] void fail(std::string_view action, const std::filesystem::path& path,
                       std::error_code cause = {errno, std::generic_category()}) {
  throw IoError(fmt::format("Cannot {} {}: {}.", action, path.string(), cause.message()));
}

class FileInMemory final : public OpenFile {
 public:
  explicit FileInMemory(std::string bytes) : bytes_(std::move(bytes)) {}

  int64_t size() const override { return std::ssize(bytes_); }
  void read(int64_t offset, std::span<char> into) const override {
    bytes_.copy(into.data(), into.size(), offset);
  }

 private:
  std::string bytes_;
};

/// It keeps no descriptor, since a checkpoint may have more files than a process may hold open.
class FileOnDisk final : public OpenFile {
 public:
  FileOnDisk(const std::filesystem::path& place, std::filesystem::path name)
      : place_(std::filesystem::absolute(place)), name_(std::move(name)) {
    if (::stat(place_.c_str(), &opened_) != 0) fail("read", name_);
  }

  int64_t size() const override { return opened_.st_size; }
  void read(int64_t offset, std::span<char> into) const override {
    const Descriptor file(::open(place_.c_str(), O_RDONLY | O_CLOEXEC));
    struct stat now{};
    if (!file.valid() || ::fstat(file.get(), &now) != 0) fail("read", name_);
    bool same = now.st_ino == opened_.st_ino && now.st_size == opened_.st_size;
    while (same && !into.empty()) {
      const ssize_t count = ::pread(file.get(), into.data(), into.size(), offset);
      if (count < 0 && errno != EINTR) fail("read", name_);
      if (count < 0) continue;
      same = count > 0;
      offset += count;
      into = into.subspan(count);
    }
    if (same) return;
    throw IoError(
        fmt::format("Cannot read {}: it has changed since it was opened.", name_.string()));
  }

 private:
  std::filesystem::path place_;
  std::filesystem::path name_;
  struct stat opened_{};
};

}  // namespace

std::unique_ptr<OpenFile> OpenFile::of(std::string bytes) {
  return std::make_unique<FileInMemory>(std::move(bytes));
}

bool FileSystem::is_folder(const Path& path) try {
  return !list(path).empty();
} catch (const IoError&) {
  return false;
}

bool DiskFileSystem::exists(const Path& path) {
  return ::access((base_ / path).c_str(), F_OK) == 0;
}

std::string DiskFileSystem::read(const Path& path) {
  const Descriptor file(::open((base_ / path).c_str(), O_RDONLY | O_CLOEXEC));
  if (!file.valid()) fail("read", path);
  std::string bytes;
  std::vector<char> block(size_t{1} << 16);
  while (const ssize_t count = ::read(file.get(), block.data(), block.size())) {
    if (count > 0) {
      bytes.append(block.data(), count);
    } else if (errno != EINTR) {
      fail("read", path);
    }
  }
  return bytes;
}

std::vector<std::string> DiskFileSystem::list(const Path& folder) {
  std::vector<std::string> names;
  std::error_code error;
  for (const auto& entry : std::filesystem::directory_iterator(base_ / folder / ".", error)) {
    names.push_back(entry.path().filename());
  }
  if (error && error != std::errc::no_such_file_or_directory) fail("list", folder, error);
  std::ranges::sort(names);
  return names;
}

void DiskFileSystem::create_directories(const Path& folder) {
  std::error_code error;
  std::filesystem::create_directories(base_ / folder, error);
  if (error) fail("create", folder, error);
}

void DiskFileSystem::write(const Path& path, std::string_view bytes) { put(path, bytes, O_TRUNC); }

void DiskFileSystem::append(const Path& path, std::string_view bytes) {
  put(path, bytes, O_APPEND);
}

void DiskFileSystem::put(const Path& path, std::string_view bytes, int flags) {
  Descriptor file(::open((base_ / path).c_str(), O_WRONLY | O_CREAT | O_CLOEXEC | flags, 0666));
  if (!file.valid()) fail("write", path);
  while (!bytes.empty()) {
    const ssize_t count = ::write(file.get(), bytes.data(), bytes.size());
    if (count >= 0) {
      bytes.remove_prefix(count);
    } else if (errno != EINTR) {
      fail("write", path);
    }
  }
  // Network file systems report a full disk only now.
  if (::close(file.release()) != 0) fail("write", path);
}

void DiskFileSystem::sync(const Path& path) {
  const Descriptor file(::open((base_ / path).c_str(), O_RDONLY | O_CLOEXEC));
  // EINVAL: some cluster file systems have nothing to sync for a folder.
  if (!file.valid() || (::fsync(file.get()) != 0 && errno != EINVAL)) fail("sync", path);
}

void DiskFileSystem::rename(const Path& from, const Path& to) {
  if (::rename((base_ / from).c_str(), (base_ / to).c_str()) != 0) fail("replace", to);
}

void DiskFileSystem::remove(const Path& path) {
  if (::unlink((base_ / path).c_str()) != 0 && errno != ENOENT) fail("remove", path);
}

std::unique_ptr<OpenFile> DiskFileSystem::open(const Path& path) {
  // What a derived class reads need not be what is on the disk. A pipe has no ranges.
  std::error_code error;
  if (internal::overrides<FileSystem>(*this, DiskFileSystem(), &FileSystem::read) ||
      !std::filesystem::is_regular_file(base_ / path, error)) {
    return FileSystem::open(path);
  }
  return std::make_unique<FileOnDisk>(base_ / path, path);
}

bool DiskFileSystem::is_folder(const Path& path) {
  std::error_code error;
  return std::filesystem::is_directory(base_ / path, error);
}

void DiskFileSystem::remove_folder(const Path& folder) {
  if (::rmdir((base_ / folder).c_str()) == 0 || errno == ENOENT || errno == ENOTEMPTY) return;
  fail("remove", folder);
}

void write_atomically(FileSystem& files, const std::filesystem::path& path,
                      std::string_view bytes) {
  write_atomically(files, path, [&](const ByteSink& sink) { sink(bytes); });
}

void write_atomically(FileSystem& files, const std::filesystem::path& path,
                      const std::function<void(const ByteSink&)>& produce) {
  constexpr size_t kBufferBytes = size_t{4} << 20;
  const std::filesystem::path folder = path.has_parent_path() ? path.parent_path() : ".";
  const std::filesystem::path partial = path.string() + ".partial";
  files.create_directories(folder);
  bool begun = false;
  const auto put = [&](std::string_view bytes) {
    std::exchange(begun, true) ? files.append(partial, bytes) : files.write(partial, bytes);
  };
  try {
    std::string buffer;
    produce([&](std::string_view piece) {
      if (buffer.size() + piece.size() > kBufferBytes) put(std::exchange(buffer, {}));
      piece.size() > kBufferBytes ? put(piece) : void(buffer += piece);
    });
    put(buffer);
    files.sync(partial);
    files.rename(partial, path);
  } catch (const std::exception&) {
    files.remove(partial);
    throw;
  }
  files.sync(folder);
}

}  // namespace lockstep
