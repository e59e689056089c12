// The files that a script can see: those that it or its scheduler wrote, which exist only here, and
// those that lie beside it on disk, which are only ever read.
#pragma once

#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "lockstep/job_files/internal/refusal.h"

namespace lockstep::test::launchers {

inline constexpr int kMaxFileBytes = 1 << 20;

std::string_view base_name(std::string_view path);

/// Throws IoError if the file cannot be read, or is above kMaxFileBytes.
std::string read_text(const std::filesystem::path& path);

class Files {
 public:
  struct File {
    std::string text;
    int first_line = 0;
  };

  /// Lets files be read from the folder of `job_file`. Until then none is.
  void read_beside(const std::filesystem::path& job_file) { job_file_ = job_file; }

  /// `line` is where the text stands.
  void write(std::string_view path, std::string_view text, bool append, int line);
  /// Makes the text of a file unknown, since the command on that line may change it.
  void spoil(std::string_view path, int line);
  /// Null if nothing wrote it.
  const File* written(std::string_view path) const;
  /// As `written`, or else from disk. The path on the cluster is seldom the path here, so its last
  /// parts are tried too. `line` is that of the command which names it.
  const File* open(std::string_view path, int line, Remarks& remarks);

  void forget_written() {
    written_.clear();
    paths_by_name_.clear();
    spoilt_.clear();
  }

 private:
  std::vector<std::filesystem::path> candidates(std::string_view path) const;
  const File* load(const std::filesystem::path& path, int line, Remarks& remarks);

  std::filesystem::path job_file_;
  std::map<std::string, File, std::less<>> written_;
  std::map<std::string, std::string, std::less<>> paths_by_name_;
  /// Paths whose file on disk may be out of date, and the line that made it so.
  std::map<std::string, int, std::less<>> spoilt_;
  std::map<std::filesystem::path, std::optional<File>> on_disk_;
  int loaded_ = 0;
};

}  // namespace lockstep::test::launchers
