#include "lockstep/framework/state/pickle.h"

#include <caffe2/serialize/in_memory_adapter.h>
#include <caffe2/serialize/inline_container.h>
#include <fmt/format.h>
#include <torch/csrc/jit/serialization/import_read.h>
#include <torch/csrc/jit/serialization/pickler.h>

#include "lockstep/framework/errors.h"

namespace lockstep {
namespace {

constexpr std::string_view kZipStart = "PK\x03\x04";
constexpr std::string_view kZipEnd = "PK\x05\x06";

// Gives each tensor CPU memory of its own size, and each list the one form that Python reads.
c10::IValue portable(const c10::IValue& value) {
  if (value.isTensor()) {
    if (!value.toTensor().defined()) return {};
    const at::Tensor tensor = value.toTensor().detach().cpu();
    return tensor.nbytes() == tensor.storage().nbytes() ? tensor : tensor.clone();
  }
  if (value.isList()) {
    c10::impl::GenericList list(c10::AnyType::get());
    for (const c10::IValue& item : value.toListRef()) list.push_back(portable(item));
    return list;
  }
  if (value.isTuple()) {
    std::vector<c10::IValue> items;
    for (const c10::IValue& item : value.toTupleRef().elements()) items.push_back(portable(item));
    return c10::ivalue::Tuple::create(std::move(items));
  }
  if (value.isGenericDict()) {
    c10::impl::GenericDict dictionary(c10::AnyType::get(), c10::AnyType::get());
    for (const auto& entry : value.toGenericDict()) {
      dictionary.insert(entry.key(), portable(entry.value()));
    }
    return dictionary;
  }
  // The pickler writes a string that it has seen before as a reference, by identity.
  return value.isString() ? c10::IValue(value.toStringRef()) : value;
}

}  // namespace

std::string to_bytes(const c10::IValue& value) {
  std::string pickle;
  // torch::pickle_save tags dictionaries with a helper that torch.load refuses by default.
  torch::jit::Pickler pickler([&](const char* data, size_t size) { pickle.append(data, size); },
                              nullptr, nullptr, nullptr, nullptr, /*tag_aggregates=*/false);
  pickler.protocol();
  pickler.pushIValue(portable(value));
  pickler.stop();

  std::string bytes;
  caffe2::serialize::PyTorchStreamWriter archive([&](const void* data, size_t size) {
    bytes.append(static_cast<const char*>(data), size);
    return size;
  });
  archive.writeRecord("data.pkl", pickle.data(), pickle.size());
  size_t index = 0;
  for (const at::Tensor& tensor : pickler.tensorData()) {
    archive.writeRecord(fmt::format("data/{}", index++), tensor.storage().data(),
                        tensor.storage().nbytes());
  }
  archive.writeEndOfFile();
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
  try {
    caffe2::serialize::PyTorchStreamReader archive(
        std::make_shared<caffe2::serialize::MemoryReadAdapter>(bytes.data(), bytes.size()));
    return torch::jit::readArchiveAndTensors("data", "", "", std::nullopt, std::nullopt, at::kCPU,
                                             archive);
  } catch (const std::exception& error) {
    // Every tensor names OrderedDict too, for its hooks, so it counts only at the pickle's start.
    const size_t ordered = bytes.find("collections\nOrderedDict\n");
    if (ordered < bytes.find("torch._utils\n")) {
      throw CheckpointError(fmt::format(
          "Cannot load {}: it holds an OrderedDict, which LibTorch cannot read. In Python, save "
          "the weights as a plain dictionary: torch.save(dict(model.state_dict()), path)",
          what));
    }
    const auto* torch_error = dynamic_cast<const c10::Error*>(&error);
    throw CheckpointError(
        fmt::format("Cannot load {}: it is damaged, or holds objects that LibTorch cannot read: {}",
                    what, torch_error ? torch_error->what_without_backtrace() : error.what()));
  }
}

}  // namespace lockstep
