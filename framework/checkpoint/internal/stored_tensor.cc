#include "lockstep/framework/checkpoint/internal/stored_tensor.h"

#include <ATen/ATen.h>
#include <c10/util/hash.h>
#include <fmt/format.h>

#include "lockstep/framework/errors.h"
#include "lockstep/framework/host/host.h"
#include "lockstep/framework/state/internal/checksum.h"

namespace lockstep::internal {
namespace {

std::optional<Box> overlap_of(const Box& one, const Box& other) {
  Box both;
  for (size_t dim = 0; dim < one.sizes.size(); ++dim) {
    const int64_t begin = std::max(one.offsets[dim], other.offsets[dim]);
    const int64_t end =
        std::min(one.offsets[dim] + one.sizes[dim], other.offsets[dim] + other.sizes[dim]);
    if (begin >= end) return std::nullopt;
    both.offsets.push_back(begin);
    both.sizes.push_back(end - begin);
  }
  return both;
}

/// Fills `into` from the piece's elements that begin at `offset`. It halves the request until that
/// is small, and skips less than a page, which a disk would read anyway.
void copy_elements(const Piece& piece, at::ScalarType dtype, int64_t offset,
                   const at::Tensor& into) {
  constexpr int64_t kPageBytes = 4096;
  const auto item = static_cast<int64_t>(c10::elementSize(dtype));
  int64_t span = 1;
  int64_t outer = -1;
  for (int64_t dim = 0; dim < into.dim(); ++dim) {
    if (into.size(dim) == 1) continue;
    span += (into.size(dim) - 1) * piece.strides[dim];
    if (outer < 0 || piece.strides[dim] > piece.strides[outer]) outer = dim;
  }
  if (span * item > kChunkBytes || (span - into.numel()) * item > kPageBytes) {
    const int64_t half = into.size(outer) / 2;
    copy_elements(piece, dtype, offset, into.slice(outer, 0, half));
    copy_elements(piece, dtype, offset + half * piece.strides[outer] * item,
                  into.slice(outer, half));
    return;
  }
  const at::Tensor buffer = at::empty({span}, dtype);
  piece.file->read(offset, std::span(static_cast<char*>(buffer.data_ptr()), buffer.nbytes()));
  into.copy_(buffer.as_strided(into.sizes(), piece.strides));
}

void read_box(const StoredTensor& stored, const Box& box, const at::Tensor& into) {
  if (stored.values.defined()) into.copy_(box.of(stored.values));
  for (const Piece& piece : stored.pieces) {
    std::optional<Box> both = overlap_of(piece.box, box);
    if (!both) continue;
    int64_t skipped = 0;
    for (size_t dim = 0; dim < box.sizes.size(); ++dim) {
      skipped += (both->offsets[dim] - piece.box.offsets[dim]) * piece.strides[dim];
      both->offsets[dim] -= box.offsets[dim];
    }
    copy_elements(piece, stored.dtype, piece.offset + skipped * c10::elementSize(stored.dtype),
                  both->of(into));
  }
}

}  // namespace

void refuse_file(const std::filesystem::path& path, std::string_view why) {
  throw CheckpointError(fmt::format("Cannot load {}: {}.", path.string(), why));
}

void refuse_newer(const std::filesystem::path& path, int64_t version, int64_t known) {
  refuse_file(path,
              fmt::format("it has format version {}, and this Lockstep reads up to {}. Upgrade",
                          version, known));
}

void naming_file(const std::filesystem::path& path, const std::function<void()>& action) {
  try {
    action();
  } catch (const CheckpointError& error) {
    if (std::string_view(error.what()).starts_with("Cannot load ")) throw;
    throw CheckpointError(fmt::format("Cannot load {}. {}", path.string(), error.what()));
  }
}

const OpenFile& StoredFile::opened() {
  if (file_) return *file_;
  FileSystem& files = current_host().files();
  if (expected_ && !files.exists(path_)) refuse("it is missing");
  std::unique_ptr<OpenFile> file = files.open(path_);
  if (expected_ && file->size() != expected_->size) {
    refuse(fmt::format("it is {}. It has {} bytes, and had {} when it was saved",
                       file->size() < expected_->size ? "truncated" : "damaged", file->size(),
                       expected_->size));
  }
  return *(file_ = std::move(file));
}

void StoredFile::require_range(int64_t offset, int64_t bytes) {
  if (offset >= 0 && bytes >= 0 && bytes <= size() - offset) return;
  refuse(fmt::format("it is truncated, after {} bytes", size()));
}

void StoredFile::read(int64_t offset, std::span<char> into) {
  require_range(offset, std::ssize(into));
  opened().read(offset, into);
}

std::string StoredFile::read(int64_t offset, int64_t bytes) {
  require_range(offset, bytes);
  std::string text(bytes, '\0');
  read(offset, text);
  return text;
}

void StoredFile::verify(const Guarded& range) {
  const auto check = [this](const Guarded& each) {
    const std::pair place(each.offset, each.bytes);
    if (!checksums_.contains(place)) {
      require_range(each.offset, each.bytes);
      uint32_t checksum = 0;
      for (int64_t done = 0; done < each.bytes; done += kChunkBytes) {
        checksum = checksum_of(read(each.offset + done, std::min(kChunkBytes, each.bytes - done)),
                               checksum);
      }
      checksums_[place] = checksum;
    }
    if (checksums_[place] == each.checksum) return;
    refuse(fmt::format("it is damaged. Its {} does not match its checksum", each.name));
  };
  if (expected_) check(expected_->header);
  check(range);
}

StoredTensor StoredTensor::in_memory(const at::Tensor& values) {
  return {.dtype = values.scalar_type(), .shape = values.sizes().vec(), .values = values.detach()};
}

bool StoredTensor::is_tied_to(const StoredTensor& other) const {
  if (dtype != other.dtype || shape != other.shape || bytes() == 0) return false;
  if (!values.defined() || !other.values.defined()) return pieces == other.pieces;
  return values.is_alias_of(other.values) && values.strides() == other.values.strides() &&
         values.storage_offset() == other.values.storage_offset();
}

// Comparing each pair would be quadratic in the ranks. Boxes tile a whole exactly if their corners,
// counted with alternating signs, cancel those of the whole. Each box's signed corners are summed
// here as a product of hashes over its dimensions.
bool StoredTensor::is_covered() const {
  constexpr uint64_t kPrime = (uint64_t{1} << 61) - 1;
  const auto corners = [](const Box& box) {
    const auto hash = [](uint64_t dim, uint64_t at) { return c10::twang_mix64((at << 6) + dim); };
    __uint128_t product = 1;
    for (size_t dim = 0; dim < box.sizes.size(); ++dim) {
      product *= hash(dim, box.offsets[dim] + box.sizes[dim]) % kPrime + kPrime -
                 hash(dim, box.offsets[dim]) % kPrime;
      product %= kPrime;
    }
    return static_cast<uint64_t>(product);
  };
  uint64_t sum = 0;
  for (const Piece& piece : pieces) sum = (sum + corners(piece.box)) % kPrime;
  return sum == corners(Part::all_of(shape).block);
}

void StoredTensor::verify(const Part& part) const {
  const std::vector<Box> boxes = part.boxes();
  for (const Piece& piece : pieces) {
    const auto overlaps = [&](const Box& box) { return overlap_of(piece.box, box).has_value(); };
    if (piece.guard && std::ranges::any_of(boxes, overlaps)) piece.file->verify(*piece.guard);
  }
}

void StoredTensor::read_into(const Part& part, const at::Tensor& into) const {
  if (part.size() == 0) return;
  const at::NoGradGuard no_grad;
  const std::vector<Box> boxes = part.boxes();
  if (boxes.size() == 1 && into.sizes() == boxes[0].sizes) return read_box(*this, boxes[0], into);
  if (!into.is_contiguous()) return void(into.copy_(read(part).view(into.sizes())));
  int64_t done = 0;
  for (const Box& box : boxes) {
    const int64_t count = c10::multiply_integers(box.sizes);
    read_box(*this, box, into.view({-1}).narrow(0, done, count).view(box.sizes));
    done += count;
  }
}

at::Tensor StoredTensor::read(const Part& part) const {
  const at::Tensor elements = at::empty({part.size()}, dtype);
  read_into(part, elements);
  return elements;
}

std::optional<int64_t> bytes_of_shape(at::IntArrayRef shape, at::ScalarType dtype) {
  constexpr int64_t kMostBytes = int64_t{1} << 50;
  if (shape.size() > kMostDimensions) return std::nullopt;
  auto bytes = static_cast<int64_t>(c10::elementSize(dtype));
  bool empty = false;
  for (const int64_t size : shape) {
    if (size < 0 || size > kMostBytes / bytes) return std::nullopt;
    bytes *= std::max<int64_t>(size, 1);
    empty |= size == 0;
  }
  return empty ? 0 : bytes;
}

std::vector<Part> chunks_of(const Part& part, at::ScalarType dtype) {
  const auto step = static_cast<int64_t>(kChunkBytes / c10::elementSize(dtype));
  std::vector<Part> chunks;
  for (int64_t begin = part.begin; begin < part.end; begin += step) {
    Part& chunk = chunks.emplace_back(part);
    chunk.begin = begin;
    chunk.end = std::min(begin + step, part.end);
  }
  return chunks;
}

}  // namespace lockstep::internal
