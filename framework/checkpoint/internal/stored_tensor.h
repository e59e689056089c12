// Where a tensor's elements lie in files, and reading some of them without the rest.
#pragma once

#include <filesystem>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "lockstep/framework/host/file_system.h"
#include "lockstep/framework/state/part.h"

namespace lockstep::internal {

/// The most bytes that reading and writing hold at a time.
inline constexpr int64_t kChunkBytes = int64_t{4} << 20;
inline constexpr size_t kMostDimensions = 64;
inline constexpr size_t kMostTensors = 1'000'000;

/// Throws CheckpointError. `why` is a clause, such as "it is truncated".
[[noreturn]] void refuse_file(const std::filesystem::path& path, std::string_view why);
/// The same for a format version above the `known` one.
[[noreturn]] void refuse_newer(const std::filesystem::path& path, int64_t version, int64_t known);
/// Runs `action`, and puts the file's name in front of any CheckpointError that names none.
void naming_file(const std::filesystem::path& path, const std::function<void()>& action);

/// A range of a file, with the checksum that it must have.
struct Guarded {
  int64_t offset = 0;
  int64_t bytes = 0;
  uint32_t checksum = 0;
  std::string name;  ///< "header".
};

/// A file of the current host, opened when it is first needed.
class StoredFile {
 public:
  /// What an index says of it.
  struct Expected {
    int64_t size = 0;
    Guarded header;
  };

  explicit StoredFile(std::filesystem::path path, std::optional<Expected> expected = {})
      : path_(std::move(path)), expected_(std::move(expected)) {}

  const std::filesystem::path& path() const { return path_; }
  int64_t size() { return opened().size(); }

  // These throw CheckpointError for a range that the file does not have.
  void read(int64_t offset, std::span<char> into);
  std::string read(int64_t offset, int64_t bytes);
  /// Also if it has other bytes than it should. It reads each range only once.
  void verify(const Guarded& range);

  [[noreturn]] void refuse(std::string_view why) const { refuse_file(path_, why); }
  void require_range(int64_t offset, int64_t bytes);

 private:
  const OpenFile& opened();

  std::filesystem::path path_;
  std::optional<Expected> expected_;
  std::unique_ptr<OpenFile> file_;
  std::map<std::pair<int64_t, int64_t>, uint32_t> checksums_;  ///< By offset and size.
};

/// A box of a tensor, in one file.
struct Piece {
  std::shared_ptr<StoredFile> file;
  Box box;
  int64_t offset = 0;            ///< Of its first element, in bytes.
  std::vector<int64_t> strides;  ///< In elements.
  std::optional<Guarded> guard;

  bool operator==(const Piece& other) const {
    return file == other.file && box == other.box && offset == other.offset &&
           strides == other.strides;
  }
};

struct StoredTensor {
  static StoredTensor in_memory(const at::Tensor& values);

  at::ScalarType dtype = at::kFloat;
  std::vector<int64_t> shape;
  std::vector<Piece> pieces;  ///< Together they have each element once.
  at::Tensor values;          ///< In place of pieces.

  int64_t bytes() const { return c10::multiply_integers(shape) * c10::elementSize(dtype); }
  /// Whether the two are one tensor under two names.
  bool is_tied_to(const StoredTensor& other) const;
  /// Whether the pieces do have each element once.
  bool is_covered() const;

  /// Throws CheckpointError, naming the file, if a piece that has elements of `part` is
  /// missing or damaged.
  void verify(const Part& part) const;
  /// `into` takes the part's elements in order. It may be of any dtype and on any device.
  void read_into(const Part& part, const at::Tensor& into) const;
  /// The part's elements in one dimension, on the CPU.
  at::Tensor read(const Part& part) const;
  at::Tensor read_whole() const { return read(Part::all_of(shape)).view(shape); }
};

/// Nothing if a size is negative, or if no machine could hold such a tensor.
std::optional<int64_t> bytes_of_shape(at::IntArrayRef shape, at::ScalarType dtype);

/// `part` as consecutive parts of at most kChunkBytes.
std::vector<Part> chunks_of(const Part& part, at::ScalarType dtype);

}  // namespace lockstep::internal
