#include "lockstep/framework/checkpoint/internal/safetensors.h"

#include <c10/util/strides.h>
#include <fmt/format.h>
#include <fmt/ranges.h>
#include <nlohmann/json.hpp>

#include "lockstep/framework/errors.h"

namespace lockstep::internal {
namespace {

using nlohmann::json;

constexpr int64_t kLengthBytes = 8;
constexpr const char* kMetadataKey = "__metadata__";
constexpr const char* kShardingKey = "DCP_SHARDING_INFO";

constexpr std::pair<std::string_view, at::ScalarType> kSafetensorsDtypes[] = {
    {"F64", at::kDouble},
    {"F32", at::kFloat},
    {"F16", at::kHalf},
    {"BF16", at::kBFloat16},
    {"F8_E4M3", at::kFloat8_e4m3fn},
    {"F8_E5M2", at::kFloat8_e5m2},
    {"C64", at::kComplexFloat},
    {"I64", at::kLong},
    {"I32", at::kInt},
    {"I16", at::kShort},
    {"I8", at::kChar},
    {"U64", at::kUInt64},
    {"U32", at::kUInt32},
    {"U16", at::kUInt16},
    {"U8", at::kByte},
    {"BOOL", at::kBool}};

/// Nothing unless it is a list of whole numbers, none of them negative or absurd.
std::optional<std::vector<int64_t>> counts_at(const json& object, const char* key) {
  const auto list = object.find(key);
  if (list == object.end() || !list->is_array()) return std::nullopt;
  std::vector<int64_t> counts;
  for (const json& item : *list) {
    if (!item.is_number_unsigned() || item.get<uint64_t>() >> 56 != 0) return std::nullopt;
    counts.push_back(item.get<int64_t>());
  }
  return counts;
}

StoredTensor parse_entry(const std::shared_ptr<StoredFile>& file, const std::string& name,
                         const json& entry, int64_t data_start) {
  const auto shape = counts_at(entry, "shape");
  const auto range = counts_at(entry, "data_offsets");
  const auto type = entry.find("dtype");
  if (!shape || !range || range->size() != 2 || type == entry.end() || !type->is_string()) {
    file->refuse(fmt::format("its header lacks a dtype, a shape or two offsets for {:.200}", name));
  }
  const auto dtype = safetensors_dtype(type->get_ref<const std::string&>());
  if (!dtype) {
    file->refuse(fmt::format("{:.200} has the dtype {:.20}, which Lockstep does not read", name,
                             type->get_ref<const std::string&>()));
  }
  if (bytes_of_shape(*shape, *dtype) != range->back() - range->front()) {
    file->refuse(fmt::format("it is damaged. The shape of {:.200} does not fit its {} bytes", name,
                             range->back() - range->front()));
  }
  const auto strides = c10::contiguous_strides(*shape);
  return {*dtype,
          *shape,
          {{file,
            Part::all_of(*shape).block,
            data_start + range->front(),
            {strides.begin(), strides.end()}}}};
}

void place_in_whole(StoredFile& file, const std::string& name, const json& sharding,
                    StoredTensor& tensor) {
  const auto entry = sharding.find(name);
  const auto offsets = entry == sharding.end() ? std::nullopt : counts_at(*entry, "saved_offsets");
  const bool listed = offsets && offsets->size() == tensor.shape.size();
  for (size_t dim = 0; listed && dim < offsets->size(); ++dim) tensor.shape[dim] += (*offsets)[dim];
  if (!listed || !bytes_of_shape(tensor.shape, tensor.dtype)) {
    file.refuse(fmt::format("its {} does not say where {:.200} lies", kShardingKey, name));
  }
  tensor.pieces[0].box.offsets = *offsets;
}

json read_json_header(StoredFile& file, int64_t& data_start) {
  uint64_t length = 0;
  file.read(0, std::span(reinterpret_cast<char*>(&length), sizeof length));
  if (length > kMostJsonBytes) {
    file.refuse(
        fmt::format("it claims a header of {} bytes, and the limit is {}", length, kMostJsonBytes));
  }
  data_start = kLengthBytes + static_cast<int64_t>(length);
  json header = json::parse(file.read(kLengthBytes, data_start - kLengthBytes), nullptr, false);
  if (!header.is_object()) file.refuse("it is damaged. Its header is not a JSON object");
  return header;
}

std::string dumped(const json& value) try { return value.dump(); } catch (const json::exception&) {
  throw CheckpointError("A safetensors file needs names in UTF-8.");
}

}  // namespace

std::string safetensors_name_of(at::ScalarType dtype) {
  for (const auto& [name, each] : kSafetensorsDtypes) {
    if (each == dtype) return std::string(name);
  }
  throw CheckpointError(
      fmt::format("A safetensors file cannot hold the dtype {}.", c10::toString(dtype)));
}

std::optional<at::ScalarType> safetensors_dtype(std::string_view name) {
  for (const auto& [each, dtype] : kSafetensorsDtypes) {
    if (each == name) return dtype;
  }
  return std::nullopt;
}

bool looks_like_safetensors(std::string_view start) {
  return start.size() > kLengthBytes && start[kLengthBytes] == '{' && start[kLengthBytes - 1] == 0;
}

Safetensors read_safetensors(const std::shared_ptr<StoredFile>& file) {
  int64_t end = 0;
  const json header = read_json_header(*file, end);
  Safetensors result;
  std::vector<std::pair<std::string, StoredTensor>> tensors;
  for (const auto& [name, entry] : header.items()) {
    if (name != kMetadataKey) {
      tensors.emplace_back(name, parse_entry(file, name, entry, end));
      continue;
    }
    for (const auto& [key, text] : entry.items()) {
      if (text.is_string()) result.metadata[key] = text.get<std::string>();
    }
  }
  std::ranges::stable_sort(tensors, {}, [](const auto& each) {
    return std::pair(each.second.pieces[0].offset, each.second.bytes());
  });
  result.is_shard = result.metadata.contains(kShardingKey);
  const json sharding =
      result.is_shard ? json::parse(result.metadata[kShardingKey], nullptr, false) : json();
  for (auto& [name, tensor] : tensors) {
    if (tensor.pieces[0].offset != end) {
      file->refuse(
          fmt::format("it is damaged. {:.200} does not begin where the tensor before ends", name));
    }
    end += tensor.bytes();
    if (result.is_shard) place_in_whole(*file, name, sharding, tensor);
    result.tensors[name] = std::move(tensor);
  }
  if (end != file->size()) {
    file->refuse(fmt::format("it is {}. It has {} bytes, and its header claims {}",
                             end > file->size() ? "truncated" : "damaged", file->size(), end));
  }
  return result;
}

std::string safetensors_header(const std::vector<SafetensorsEntry>& entries, Metadata metadata,
                               bool is_shard) {
  json header = json::object();
  json sharding = json::object();
  int64_t end = 0;
  for (const SafetensorsEntry& entry : entries) {
    const auto& [name, dtype, box] = entry;
    const int64_t begin = std::exchange(end, end + entry.bytes());
    header[name] = {{"dtype", safetensors_name_of(dtype)},
                    {"shape", box.sizes},
                    {"data_offsets", {begin, end}}};
    sharding[name]["saved_offsets"] = box.offsets;
  }
  metadata["format"] = "pt";  // Transformers asks for it.
  if (is_shard) {
    metadata["DCP_VERSION"] = "1.0";
    metadata[kShardingKey] = dumped(sharding);
  }
  header[kMetadataKey] = metadata;
  std::string text = dumped(header);
  text.append(-text.size() % kLengthBytes, ' ');  // So that readers can map the tensors.
  const uint64_t length = text.size();
  return std::string(reinterpret_cast<const char*>(&length), sizeof length) + text;
}

}  // namespace lockstep::internal
