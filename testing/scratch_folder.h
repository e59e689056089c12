// An empty folder that is removed, with all in it, at the end of the scope.
#pragma once

#include <filesystem>

namespace lockstep::test {

class ScratchFolder {
 public:
  /// Throws IoError if the temporary directory cannot be written to.
  ScratchFolder();
  ScratchFolder(const ScratchFolder&) = delete;
  ScratchFolder& operator=(const ScratchFolder&) = delete;
  ~ScratchFolder();

  const std::filesystem::path& path() const { return path_; }

 private:
  std::filesystem::path path_;
};

}  // namespace lockstep::test
