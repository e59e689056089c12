// The files that a job reads and writes: checkpoints and logs.
#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace lockstep {

/// A file of which any range can be read. It may outlive the FileSystem that opened it.
class OpenFile {
 public:
  /// One whose bytes are in memory.
  static std::unique_ptr<OpenFile> of(std::string bytes);

  virtual ~OpenFile() = default;

  virtual int64_t size() const = 0;
  /// Fills `into`. The range must lie within size().
  virtual void read(int64_t offset, std::span<char> into) const = 0;
};

/// Every failure is an IoError that names the path and the cause. A job that saves checkpoints in
/// the background calls it from two threads at once.
class FileSystem {
 public:
  using Path = std::filesystem::path;

  virtual ~FileSystem() = default;

  virtual bool exists(const Path& path) = 0;
  virtual std::string read(const Path& path) = 0;
  /// The names in a folder, sorted. A folder that does not exist has none.
  virtual std::vector<std::string> list(const Path& folder) = 0;

  virtual void create_directories(const Path& folder) = 0;
  /// Creates or replaces a file. The bytes may be lost in a crash until they are synced.
  virtual void write(const Path& path, std::string_view bytes) = 0;
  virtual void append(const Path& path, std::string_view bytes) = 0;
  /// Makes a file's bytes, or a folder's names, durable.
  virtual void sync(const Path& path) = 0;
  /// Replaces `to` in one step.
  virtual void rename(const Path& from, const Path& to) = 0;
  /// Does nothing if the file does not exist.
  virtual void remove(const Path& path) = 0;

  /// By default it reads the whole file into memory.
  virtual std::unique_ptr<OpenFile> open(const Path& path) { return OpenFile::of(read(path)); }
  /// By default, whether it lists any name.
  virtual bool is_folder(const Path& path);
  /// Does nothing unless the folder exists and is empty.
  virtual void remove_folder(const Path& /*folder*/) {}
};

/// The disk. Relative paths start at `base`, and errors name them as they were given.
class DiskFileSystem : public FileSystem {
 public:
  explicit DiskFileSystem(Path base = {}) : base_(std::move(base)) {}

  bool exists(const Path& path) override;
  std::string read(const Path& path) override;
  std::vector<std::string> list(const Path& folder) override;
  void create_directories(const Path& folder) override;
  void write(const Path& path, std::string_view bytes) override;
  void append(const Path& path, std::string_view bytes) override;
  void sync(const Path& path) override;
  void rename(const Path& from, const Path& to) override;
  void remove(const Path& path) override;
  /// Reading fails once the file has been replaced.
  std::unique_ptr<OpenFile> open(const Path& path) override;
  bool is_folder(const Path& path) override;
  void remove_folder(const Path& folder) override;

 private:
  void put(const Path& path, std::string_view bytes, int flags);

  Path base_;
};

/// Writes a file, and its folder if need be, so that a crash or a full disk at any point leaves
/// either the old contents or the new ones.
void write_atomically(FileSystem& files, const std::filesystem::path& path, std::string_view bytes);

/// The same, for a file that `produce` hands over piece by piece, and that is never whole in
/// memory.
using ByteSink = std::function<void(std::string_view)>;
void write_atomically(FileSystem& files, const std::filesystem::path& path,
                      const std::function<void(const ByteSink&)>& produce);

}  // namespace lockstep
