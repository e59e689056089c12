#include "lockstep/testing/scratch_folder.h"

#include <cerrno>
#include <cstdlib>
#include <cstring>
#include <string>

#include "lockstep/framework/errors.h"

namespace lockstep::test {

ScratchFolder::ScratchFolder() {
  std::string name = std::filesystem::temp_directory_path() / "lockstep-XXXXXX";
  if (::mkdtemp(name.data()) == nullptr) {
    throw IoError("Cannot create " + name + ": " + std::strerror(errno) + ".");
  }
  path_ = name;
}

ScratchFolder::~ScratchFolder() {
  std::error_code ignored;
  std::filesystem::remove_all(path_, ignored);
}

}  // namespace lockstep::test
