#include "lockstep/framework/state/pickle.h"

#include <fmt/format.h>

#include "lockstep/framework/errors.h"
#include "lockstep/framework/state/internal/archive.h"
#include "lockstep/framework/state/internal/zip.h"

namespace lockstep {
namespace {

using internal::kZipEnd;
using internal::kZipStart;

}  // namespace

std::string to_bytes(const c10::IValue& value) {
  std::string bytes;
  internal::DeferredTensors deferred;
  internal::write_archive(value, deferred, [&](std::string_view piece) { bytes += piece; });
  return bytes;
}

c10::IValue from_bytes(std::string_view bytes, const std::string& what) {
  if (!bytes.starts_with(kZipStart) && !kZipStart.starts_with(bytes)) {
    throw CheckpointError(fmt::format("Cannot load {}: it is not a PyTorch file.", what));
  }
  constexpr size_t kEndRecordBytes = 22;
  if (bytes.size() < kEndRecordBytes ||
      !bytes.substr(bytes.size() - kEndRecordBytes).starts_with(kZipEnd)) {
    throw CheckpointError(
        fmt::format("Cannot load {}: it is truncated, after {} bytes.", what, bytes.size()));
  }
  std::optional<std::string> damaged;
  try {
    damaged = internal::damaged_record(bytes);
    if (!damaged) return internal::read_archive(bytes);
  } catch (const std::exception& error) {
    // Every tensor names OrderedDict too, for its hooks, so it counts only at the pickle's start.
    const size_t ordered = bytes.find("collections\nOrderedDict\n");
    if (ordered < bytes.find("torch._utils\n")) {
      throw CheckpointError(fmt::format(
          "Cannot load {}: it holds an OrderedDict, which LibTorch cannot read. Use "
          "load_weights, or save a plain dictionary: torch.save(dict(model.state_dict()), path)",
          what));
    }
    const auto* torch_error = dynamic_cast<const c10::Error*>(&error);
    throw CheckpointError(
        fmt::format("Cannot load {}: it is damaged, or holds objects that LibTorch cannot read: {}",
                    what, torch_error ? torch_error->what_without_backtrace() : error.what()));
  }
  throw CheckpointError(fmt::format(
      "Cannot load {}: it is damaged. Its record {} does not match its checksum.", what, *damaged));
}

}  // namespace lockstep
