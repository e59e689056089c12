#include "lockstep/framework/checkpoint/internal/torch_file.h"

#include <set>

#include <c10/util/ScopeExit.h>
#include <fmt/format.h>

#include "lockstep/framework/internal/digest.h"
#include "lockstep/framework/state/internal/plain_data.h"
#include "lockstep/framework/state/internal/zip.h"

namespace lockstep::internal {
namespace {

constexpr int64_t kMostPickleBytes = int64_t{256} << 20;
constexpr int64_t kMostValues = int64_t{1} << 22;
constexpr int64_t kMostTextBytes = int64_t{512} << 20;
constexpr size_t kMostNesting = 200;
/// For a tensor that repeats its elements, as `expand` makes it.
constexpr int64_t kMostExpandedBytes = int64_t{256} << 20;

/// "torch.FloatStorage", or "torch.float32".
std::optional<at::ScalarType> dtype_named(std::string_view name) {
  if (name == "torch.storage.UntypedStorage") return at::kByte;
  for (const at::ScalarType dtype :
       {at::kFloat, at::kBFloat16, at::kHalf, at::kLong, at::kDouble, at::kInt, at::kShort,
        at::kChar, at::kByte, at::kBool, at::kComplexFloat, at::kComplexDouble, at::kUInt16,
        at::kUInt32, at::kUInt64, at::kFloat8_e4m3fn, at::kFloat8_e5m2}) {
    if (name == fmt::format("torch.{}Storage", c10::toString(dtype)) ||
        name == fmt::format("torch.{}", c10::getDtypeNames(dtype).first)) {
      return dtype;
    }
  }
  return std::nullopt;
}

class TorchFileReader {
 public:
  explicit TorchFileReader(std::shared_ptr<StoredFile> file)
      : file_(std::move(file)), records_(zip_records(file_->size(), read_)) {}

  Saved run() && {
    if (!records_.contains("data.pkl"))
      throw BadData("it is a zip archive, but not a PyTorch file");
    if (records_.contains("byteorder") && read_record("byteorder") != "little") {
      throw BadData("it was saved on a big-endian machine");
    }
    const std::string pickle = read_record("data.pkl");
    const c10::IValue root = convert(unpickle(pickle, data_, Objects::kDescribe));
    if (!root.isGenericDict()) throw BadData("it holds neither a dictionary nor a module");
    Digest digest;
    for (const auto& [name, record] : records_) digest.add(name).add(record.checksum);
    saved_.path = file_->path();
    saved_.format = Saved::Format::kTorch;
    saved_.contents = State(root, saved_.path.string());
    saved_.fingerprint = digest.value();
    return std::move(saved_);
  }

 private:
  using Kind = Value::Kind;

  const Guarded& locate(const std::string& name) {
    if (const auto known = located_.find(name); known != located_.end()) return known->second;
    const auto found = records_.find(name);
    if (found == records_.end()) {
      throw BadData(fmt::format("it is damaged. It lacks its record {:.200}", name));
    }
    const ZipRecord& record = found->second;
    if (record.compressed) throw BadData("it has been compressed, which PyTorch does not do");
    const Guarded range{start_of(record, read_), record.bytes, record.checksum, "record " + name};
    file_->require_range(range.offset, range.bytes);
    return located_[name] = range;
  }

  std::string read_record(const std::string& name) {
    const Guarded& range = locate(name);
    if (range.bytes > kMostPickleBytes) {
      throw BadData(fmt::format("its {} has {} bytes, and the limit is {}", name, range.bytes,
                                kMostPickleBytes));
    }
    if (range.checksum != 0) file_->verify(range);
    return file_->read(range.offset, range.bytes);
  }

  std::string text_of(Value value) {
    const std::string_view text = data_.text(value);
    text_bytes_ += std::ssize(text);
    if (text_bytes_ <= kMostTextBytes) return std::string(text);
    throw BadData(fmt::format("it has over {} bytes of text, which is the limit", kMostTextBytes));
  }

  std::string name_of(Value name) {
    if (name.kind != Kind::kName) return "";
    return text_of(data_.contents(name)[0]) + "." + text_of(data_.contents(name)[1]);
  }

  Value field(Value object, ObjectField which) { return data_.contents(object)[which]; }

  std::span<const Value> at_least(size_t count, Value list) {
    const std::span<const Value> items = data_.list(list);
    if (items.size() < count) throw BadData("it is damaged. A tensor's description is incomplete");
    return items;
  }

  c10::IValue convert(Value value) {
    if (++values_ > kMostValues) {
      throw BadData(fmt::format("it has over {} values, which is the limit", kMostValues));
    }
    switch (value.kind) {
      case Kind::kNone:
        return {};
      case Kind::kInteger:
        return value.is_boolean() ? c10::IValue(value.as.number != 0) : value.as.number;
      case Kind::kReal:
        return value.as.real;
      case Kind::kText:
        return text_of(value);
      default:
        break;
    }
    if (value.kind == Kind::kName || open_.contains(value.extent)) return unknown();
    if (open_.size() == kMostNesting) {
      throw BadData(fmt::format("it is nested over {} deep, which is the limit", kMostNesting));
    }
    open_.insert(value.extent);
    const auto close = c10::make_scope_exit([&] { open_.erase(value.extent); });
    if (value.kind == Kind::kObject) return convert_object(value);
    if (value.kind == Kind::kDictionary) return convert_dictionary(value);
    c10::impl::GenericList list(c10::AnyType::get());
    for (const Value& item : data_.list(value)) list.push_back(convert(item));
    return value.is_tuple() ? c10::IValue(c10::ivalue::Tuple::create(list.vec())) : list;
  }

  c10::IValue unknown() {
    saved_.has_objects = true;
    return {};
  }

  c10::IValue convert_dictionary(Value value) {
    c10::impl::GenericDict dictionary(c10::AnyType::get(), c10::AnyType::get());
    const std::span<const Value> pairs = data_.dictionary(value);
    for (size_t i = 0; i < pairs.size(); i += 2) {
      const bool plain = pairs[i].kind == Kind::kText || pairs[i].kind == Kind::kInteger;
      const c10::IValue key = plain ? convert(pairs[i]) : unknown();
      if (plain) dictionary.insert_or_assign(key, convert(pairs[i + 1]));
    }
    return dictionary;
  }

  c10::IValue convert_object(Value object) {
    const std::string maker = name_of(field(object, kObjectMaker));
    const Value arguments = field(object, kObjectArguments);
    const Value state = field(object, kObjectState);
    const Value items = field(object, kObjectItems);
    if (maker.starts_with("torch._utils._rebuild_parameter") ||
        maker.starts_with("torch.jit._pickle.")) {
      return convert(at_least(1, arguments)[0]);
    }
    if (maker == "torch._tensor._rebuild_from_type_v2") {  // A tensor with attributes.
      const std::span<const Value> inner = at_least(3, arguments);
      return convert_tensor(name_of(inner[0]), inner[2]);
    }
    if (maker.starts_with("torch._utils._rebuild_")) return convert_tensor(maker, arguments);
    if (maker == "collections.OrderedDict" || !data_.contents(items).empty()) return convert(items);
    if (state.kind != Kind::kDictionary) return unknown();
    if (maker.starts_with("__torch__.")) return convert(state);  // TorchScript, and LibTorch.
    if (data_.find(state, "_parameters").is_none()) return unknown();
    c10::impl::GenericDict module(c10::AnyType::get(), c10::AnyType::get());
    for (const char* key : {"_parameters", "_buffers", "_modules"}) {
      const c10::IValue members = convert(data_.find(state, key));
      if (!members.isGenericDict()) continue;
      for (const auto& each : members.toGenericDict()) module.insert(each.key(), each.value());
    }
    return module;
  }

  c10::IValue unreadable(std::string_view what) {
    saved_.has_objects = true;
    return saved_.stand_ins.add_unreadable(fmt::format(
        "Cannot load {}: it has a tensor that Lockstep does not read ({:.200}). Save plain, dense "
        "tensors.",
        file_->path().string(), what));
  }

  std::vector<int64_t> integers(Value list) {
    const std::span<const Value> items = data_.list(list);
    if (items.size() > kMostDimensions) throw BadData("a tensor has too many dimensions");
    std::vector<int64_t> numbers;
    for (const Value& item : items) numbers.push_back(data_.integer(item));
    return numbers;
  }

  // The arguments are a storage, an offset, sizes, strides, requires_grad, hooks, in v3 a dtype,
  // and perhaps flags such as "conj". A storage is "storage", its class, its key and more.
  c10::IValue convert_tensor(const std::string& maker, Value arguments) {
    if (++tensors_ > kMostTensors) {
      throw BadData(fmt::format("it has over {} tensors, which is the limit", kMostTensors));
    }
    const bool has_dtype = maker == "torch._utils._rebuild_tensor_v3";
    if (!has_dtype && maker != "torch._utils._rebuild_tensor_v2") return unreadable(maker);
    const size_t count = has_dtype ? 7 : 6;
    const std::span<const Value> given = at_least(count, arguments);
    if (given.size() > count && !data_.dictionary(given[count]).empty()) {
      return unreadable("a conjugated or negated view");
    }
    if (given[0].kind != Kind::kObject) throw BadData("it is damaged. A tensor has no storage");
    const std::span<const Value> storage = at_least(3, field(given[0], kObjectArguments));
    const std::string type = name_of(has_dtype ? given[6] : storage[1]);
    if (!dtypes_.contains(type)) dtypes_[type] = dtype_named(type);
    if (!dtypes_[type]) return unreadable(type);

    StoredTensor tensor{*dtypes_[type], integers(given[2])};
    const Guarded& record = locate("data/" + text_of(storage[2]));
    const auto item = static_cast<int64_t>(c10::elementSize(tensor.dtype));
    const int64_t offset = data_.integer(given[1]);
    std::vector<int64_t> strides = integers(given[3]);
    const std::optional<int64_t> bytes = bytes_of_shape(tensor.shape, tensor.dtype);
    if (bytes == 0) return saved_.stand_ins.add(tensor);
    bool fits = bytes && *bytes <= std::max(record.bytes, kMostExpandedBytes) && offset >= 0 &&
                strides.size() == tensor.shape.size();
    __int128_t last = offset;
    for (size_t dim = 0; fits && dim < strides.size(); ++dim) {
      if (tensor.shape[dim] == 1) strides[dim] = 0;
      fits = strides[dim] >= 0;
      last += __int128_t{tensor.shape[dim] - 1} * strides[dim];
    }
    if (!fits || last >= record.bytes / item) {
      throw BadData(fmt::format("it is damaged. A tensor claims more than the {} bytes of its {}",
                                record.bytes, record.name));
    }
    tensor.pieces = {{file_, Part::all_of(tensor.shape).block, record.offset + offset * item,
                      strides, record.checksum == 0 ? std::nullopt : std::optional(record)}};
    return saved_.stand_ins.add(tensor);
  }

  std::shared_ptr<StoredFile> file_;
  const ReadRange read_ = [this](int64_t at, int64_t bytes) { return file_->read(at, bytes); };
  std::map<std::string, ZipRecord> records_;
  std::map<std::string, Guarded> located_;
  std::map<std::string, std::optional<at::ScalarType>> dtypes_;
  PlainData data_{"a PyTorch file"};
  std::set<uint32_t> open_;  ///< What is being converted. A value may contain itself.
  int64_t values_ = 0;
  int64_t text_bytes_ = 0;
  size_t tensors_ = 0;
  Saved saved_;
};

}  // namespace

Saved read_torch_file(const std::shared_ptr<StoredFile>& file) try {
  return TorchFileReader(file).run();
} catch (const BadData& error) {
  file->refuse(error.what());
}

}  // namespace lockstep::internal
