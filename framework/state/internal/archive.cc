#include "lockstep/framework/state/internal/archive.h"

#include <map>

#include <ATen/ATen.h>
#include <caffe2/serialize/in_memory_adapter.h>
#include <caffe2/serialize/inline_container.h>
#include <fmt/format.h>
#include <torch/csrc/jit/serialization/import_read.h>
#include <torch/csrc/jit/serialization/pickler.h>

namespace lockstep::internal {
namespace {

using caffe2::serialize::MemoryReadAdapter;
using caffe2::serialize::PyTorchStreamReader;
using caffe2::serialize::PyTorchStreamWriter;

// Gives each tensor CPU memory of its own size, and each list the one form that Python reads.
c10::IValue portable(const c10::IValue& value, DeferredTensors& deferred) {
  if (value.isTensor()) {
    if (!value.toTensor().defined()) return {};
    const at::Tensor tensor = value.toTensor().detach();
    if (tensor.is_cpu() && tensor.nbytes() == tensor.storage().nbytes()) return tensor;
    return deferred.add(tensor.sizes(), tensor.scalar_type(), [tensor] {
      return at::empty(tensor.sizes(), tensor.scalar_type()).copy_(tensor);
    });
  }
  if (value.isList()) {
    c10::impl::GenericList list(c10::AnyType::get());
    for (const c10::IValue& item : value.toListRef()) list.push_back(portable(item, deferred));
    return list;
  }
  if (value.isTuple()) {
    std::vector<c10::IValue> items;
    for (const c10::IValue& item : value.toTupleRef().elements()) {
      items.push_back(portable(item, deferred));
    }
    return c10::ivalue::Tuple::create(std::move(items));
  }
  if (value.isGenericDict()) {
    c10::impl::GenericDict dictionary(c10::AnyType::get(), c10::AnyType::get());
    for (const auto& entry : value.toGenericDict()) {
      dictionary.insert(entry.key(), portable(entry.value(), deferred));
    }
    return dictionary;
  }
  // The pickler writes a string that it has seen before as a reference, by identity.
  return value.isString() ? c10::IValue(value.toStringRef()) : value;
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

template <typename T>
T number_at(std::string_view bytes, size_t offset) {
  T number = 0;
  bytes.copy(reinterpret_cast<char*>(&number), sizeof number, offset);
  return number;
}

}  // namespace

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

// The offsets here and below are those of the zip format, counted from the start of each part.
std::string_view directory_of(std::string_view bytes) {
  const auto start = number_at<uint32_t>(bytes, bytes.size() - 22 + 16);
  if (start != 0xffffffffU) return bytes.substr(start);
  const auto long_ending = number_at<uint64_t>(bytes, bytes.size() - 42 + 8);
  return bytes.substr(number_at<uint64_t>(bytes, long_ending + 48));
}

std::optional<std::string> damaged_record(std::string_view bytes) {
  PyTorchStreamReader archive(std::make_shared<MemoryReadAdapter>(bytes.data(), bytes.size()));
  RecordWriter checksums;  // LibTorch offers its CRC-32 in no other way.
  for (std::string_view entry = directory_of(bytes); entry.starts_with("PK\x01\x02");) {
    const auto checksum = number_at<uint32_t>(entry, 16);
    const std::string_view path = entry.substr(46, number_at<uint16_t>(entry, 28));
    entry = entry.substr(46 + path.size() + number_at<uint16_t>(entry, 30) +
                         number_at<uint16_t>(entry, 32));
    if (checksum == 0) continue;  // The record is empty, or was saved with checksums turned off.
    std::string name(path.substr(path.find('/') + 1));
    const auto [data, size] = archive.getRecord(name);
    const std::string_view record(static_cast<const char*>(data.get()), size);
    const std::string after = checksums.frame("checked/" + name, record).after;
    if (number_at<uint32_t>(after, 4) != checksum) return name;
  }
  return std::nullopt;
}

}  // namespace lockstep::internal
