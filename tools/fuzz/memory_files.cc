#include "lockstep/tools/fuzz/memory_files.h"

#include "lockstep/framework/checkpoint/internal/saved.h"
#include "lockstep/framework/errors.h"
#include "lockstep/framework/host/forwarding_host.h"
#include "lockstep/tools/fuzz/fuzzer.h"

namespace lockstep::fuzzing {
namespace {

class MemoryFiles final : public FileSystem, public ForwardingHost {
 public:
  explicit MemoryFiles(const std::map<std::string, std::string>& files) : files_(files) {}

  FileSystem& files() const override { return const_cast<MemoryFiles&>(*this); }
  bool exists(const Path& path) override { return files_.contains(path); }
  std::string read(const Path& path) override {
    if (!exists(path)) throw IoError("There is no such file.");
    return files_.at(path);
  }
  std::vector<std::string> list(const Path& folder) override {
    std::vector<std::string> names;
    for (const auto& [path, bytes] : files_) {
      if (Path(path).parent_path() == folder) names.push_back(Path(path).filename());
    }
    return names;
  }
  // A reader changes nothing.
  void create_directories(const Path& /*folder*/) override { expect(false); }
  void write(const Path& /*path*/, std::string_view /*bytes*/) override { expect(false); }
  void append(const Path& /*path*/, std::string_view /*bytes*/) override { expect(false); }
  void sync(const Path& /*path*/) override { expect(false); }
  void rename(const Path& /*from*/, const Path& /*to*/) override { expect(false); }
  void remove(const Path& /*path*/) override { expect(false); }

 private:
  const std::map<std::string, std::string>& files_;
};

}  // namespace

void open_and_read(const std::map<std::string, std::string>& files, const std::string& path) {
  MemoryFiles host(files);
  const ScopedHost scope(host);
  const internal::WeightsSourcePtr weights = internal::open_weights(path);
  for (const std::string& name : weights->names()) {
    const internal::StoredTensor& tensor = weights->at(name);
    if (tensor.bytes() > 1 << 16) continue;
    Part part = Part::all_of(tensor.shape);
    const at::Tensor whole = weights->read(name, part);
    part.begin = part.end / 2;
    const at::Tensor half = weights->read(name, part);
    expect(half.view(at::kByte).equal(whole.slice(0, part.begin).view(at::kByte)));
  }
}

std::string without_checksums(std::string archive) {
  constexpr size_t kChecksumAt = 16;
  for (size_t at = 0; (at = archive.find("PK\x01\x02", at)) != std::string::npos; ++at) {
    if (at + kChecksumAt + 4 <= archive.size()) archive.replace(at + kChecksumAt, 4, 4, '\0');
  }
  return archive;
}

}  // namespace lockstep::fuzzing
