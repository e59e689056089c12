#include "lockstep/framework/state/internal/archive.h"

#include <map>

#include <ATen/ATen.h>
#include <caffe2/serialize/in_memory_adapter.h>
#include <caffe2/serialize/inline_container.h>
#include <fmt/format.h>
#include <torch/csrc/jit/serialization/import_read.h>
#include <torch/csrc/jit/serialization/pickler.h>

#include "lockstep/framework/state/internal/checksum.h"
#include "lockstep/framework/state/internal/zip.h"

namespace lockstep::internal {
namespace {

using caffe2::serialize::MemoryReadAdapter;
using caffe2::serialize::PyTorchStreamReader;
using caffe2::serialize::PyTorchStreamWriter;

// Gives each tensor CPU memory of its own size.
c10::IValue portable(const c10::IValue& value, DeferredTensors& deferred) {
  return map_tensors(value, [&](const at::Tensor& given) {
    at::Tensor tensor = given.detach();
    if (tensor.is_cpu() && tensor.nbytes() == tensor.storage().nbytes()) return tensor;
    return deferred.add(tensor.sizes(), tensor.scalar_type(), [tensor] {
      return at::empty(tensor.sizes(), tensor.scalar_type()).copy_(tensor);
    });
  });
}

/// LibTorch's writer calls back from C, which an exception must not cross. So this only notes what
/// the writer puts around each record.
class RecordWriter {
 public:
  struct Frame {
    std::string before;
    std::string after;  ///< A signature, the record's CRC-32 and its sizes.
  };

  Frame frame(const std::string& name, std::string_view record) {
    record_ = record;
    target_ = &frame_.before;
    writer_.writeRecord(name, record.data(), record.size());
    return std::exchange(frame_, {});
  }

  std::string ending() {
    record_ = {};
    target_ = &frame_.before;
    writer_.writeEndOfFile();
    return frame_.before;
  }

 private:
  std::string_view record_;
  Frame frame_;
  std::string* target_ = &frame_.before;
  PyTorchStreamWriter writer_{[this](const void* data, size_t size) {
    if (data == record_.data() && size == record_.size()) {
      target_ = &frame_.after;
    } else {
      target_->append(static_cast<const char*>(data), size);
    }
    return size;
  }};
};

}  // namespace

c10::IValue map_tensors(const c10::IValue& value, const ChangeTensor& change) {
  if (value.isTensor())
    return value.toTensor().defined() ? change(value.toTensor()) : c10::IValue();
  if (value.isList()) {
    c10::impl::GenericList list(c10::AnyType::get());  // The one form that Python reads.
    for (const c10::IValue& item : value.toListRef()) list.push_back(map_tensors(item, change));
    return list;
  }
  if (value.isTuple()) {
    std::vector<c10::IValue> items;
    for (const c10::IValue& item : value.toTupleRef().elements()) {
      items.push_back(map_tensors(item, change));
    }
    return c10::ivalue::Tuple::create(std::move(items));
  }
  if (value.isGenericDict()) {
    c10::impl::GenericDict dictionary(c10::AnyType::get(), c10::AnyType::get());
    for (const auto& entry : value.toGenericDict()) {
      dictionary.insert(entry.key(), map_tensors(entry.value(), change));
    }
    return dictionary;
  }
  // The pickler writes a string that it has seen before as a reference, by identity.
  return value.isString() ? c10::IValue(value.toStringRef()) : value;
}

void write_archive(const c10::IValue& value, DeferredTensors& deferred,
                   const std::function<void(std::string_view)>& sink) {
  std::string pickle;
  // torch::pickle_save tags dictionaries with a helper that torch.load refuses by default.
  torch::jit::Pickler pickler([&](const char* data, size_t size) { pickle.append(data, size); },
                              nullptr, nullptr, nullptr, nullptr, /*tag_aggregates=*/false);
  pickler.protocol();
  pickler.pushIValue(portable(value, deferred));
  pickler.stop();

  RecordWriter writer;
  const auto write = [&](const std::string& name, const void* data, size_t size) {
    const std::string_view record(static_cast<const char*>(data), size);
    const RecordWriter::Frame frame = writer.frame(name, record);
    for (const std::string_view piece : {{frame.before}, record, {frame.after}}) sink(piece);
  };
  write("data.pkl", pickle.data(), pickle.size());
  std::map<const void*, std::string> names_of_deferred;
  size_t index = 0;
  for (const at::Tensor& tensor : pickler.tensorData()) {
    const c10::Storage& storage = tensor.storage();
    const std::string name = fmt::format("data/{}", index++);
    if (storage.data() == nullptr && storage.nbytes() > 0) {
      names_of_deferred[storage.unsafeGetStorageImpl()] = name;
    } else {
      write(name, storage.data(), storage.nbytes());
    }
  }
  deferred.fetch_all([&](const at::Tensor& stand_in, const at::Tensor& values) {
    const auto name = names_of_deferred.find(stand_in.storage().unsafeGetStorageImpl());
    if (name != names_of_deferred.end()) write(name->second, values.data_ptr(), values.nbytes());
  });
  sink(writer.ending());
}

c10::IValue read_archive(std::string_view bytes) {
  PyTorchStreamReader archive(std::make_shared<MemoryReadAdapter>(bytes.data(), bytes.size()));
  return torch::jit::readArchiveAndTensors("data", "", "", std::nullopt, std::nullopt, at::kCPU,
                                           archive);
}

std::optional<std::string> damaged_record(std::string_view bytes) {
  PyTorchStreamReader archive(std::make_shared<MemoryReadAdapter>(bytes.data(), bytes.size()));
  const auto read = [&](int64_t at, int64_t size) { return std::string(bytes.substr(at, size)); };
  for (const auto& [name, record] : zip_records(std::ssize(bytes), read)) {
    if (record.checksum == 0) continue;
    const auto [data, size] = archive.getRecord(name);
    if (checksum_of({static_cast<const char*>(data.get()), size}) != record.checksum) return name;
  }
  return std::nullopt;
}

}  // namespace lockstep::internal
