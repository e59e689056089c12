#include "lockstep/framework/checkpoint/internal/shard_index.h"

#include <ATen/ATen.h>
#include <c10/util/strides.h>
#include <fmt/format.h>

#include "lockstep/framework/checkpoint/internal/folder.h"
#include "lockstep/framework/checkpoint/internal/torch_file.h"
#include "lockstep/framework/errors.h"
#include "lockstep/framework/internal/text.h"
#include "lockstep/framework/state/internal/checksum.h"

namespace lockstep::internal {
namespace {

/// The numbers of a piece that come before its box.
constexpr size_t kPieceNumbers = 3;

using StoredFiles = std::vector<std::shared_ptr<StoredFile>>;

[[noreturn]] void refuse_index(std::string_view name) {
  throw CheckpointError(fmt::format("Its index does not have each element of {:.200} once.", name));
}

StoredFiles files_of_index(const State& index, const std::filesystem::path& folder) {
  StoredFiles files;
  for (const State& file : index.get_list<State>("files")) {
    const auto name = file.get<std::string>("name");
    if (!name.starts_with(kShardPrefix) || name.find('/') != std::string::npos) {
      throw CheckpointError(fmt::format("Its index names {:.200}, which is no shard.", name));
    }
    const Guarded header{0, file.get<int64_t>("header_bytes"),
                         static_cast<uint32_t>(file.get<int64_t>("header_checksum")), "header"};
    files.push_back(std::make_shared<StoredFile>(
        folder / name, StoredFile::Expected{file.get<int64_t>("bytes"), header}));
  }
  return files;
}

StoredTensor tensor_of_index(const std::string& name, const State& entry,
                             const StoredFiles& files) {
  const auto dtype = safetensors_dtype(entry.get<std::string>("dtype"));
  const auto shape = entry.get_list<int64_t>("shape");
  const auto table = entry.get<at::Tensor>("pieces");
  const size_t width = kPieceNumbers + 2 * shape.size();
  if (!dtype || !bytes_of_shape(shape, *dtype) || table.scalar_type() != at::kLong ||
      table.numel() % width != 0) {
    refuse_index(name);
  }
  StoredTensor tensor{*dtype, shape};
  for (std::span row(table.const_data_ptr<int64_t>(), table.numel()); !row.empty();
       row = row.subspan(width)) {
    const auto numbers = row.begin() + kPieceNumbers;
    const Box box{{numbers, numbers + std::ssize(shape)},
                  {numbers + std::ssize(shape), numbers + 2 * std::ssize(shape)}};
    bool sound = row[0] >= 0 && row[0] < std::ssize(files);
    for (size_t dim = 0; dim < shape.size(); ++dim) {
      sound = sound && box.offsets[dim] >= 0 && box.sizes[dim] > 0 &&
              box.sizes[dim] <= shape[dim] - box.offsets[dim];
    }
    if (!sound) refuse_index(name);
    const auto strides = c10::contiguous_strides(box.sizes);
    const Guarded range{row[1], *bytes_of_shape(box.sizes, *dtype), static_cast<uint32_t>(row[2]),
                        "part of " + name};
    tensor.pieces.push_back({files[row[0]], box, row[1], {strides.begin(), strides.end()}, range});
  }
  if (!tensor.is_covered()) refuse_index(name);
  return tensor;
}

}  // namespace

void ShardIndex::add_tensor(const std::string& name, at::ScalarType dtype,
                            const std::vector<int64_t>& shape) {
  tensors_.emplace(name, Tensor{safetensors_name_of(dtype), shape});
}

void ShardIndex::add_file(const std::string& name, std::string_view header, int64_t data_bytes) {
  State& file = files_.emplace_back();
  file.set("name", name);
  file.set("bytes", std::ssize(header) + data_bytes);
  file.set("header_bytes", std::ssize(header));
  file.set("header_checksum", int64_t{checksum_of(header)});
}

void ShardIndex::add_piece(const SafetensorsEntry& entry, int64_t offset, uint32_t checksum) {
  std::vector<int64_t>& pieces = tensors_.at(entry.name).pieces;
  pieces.insert(pieces.end(), {std::ssize(files_) - 1, offset, checksum});
  pieces.insert(pieces.end(), entry.box.offsets.begin(), entry.box.offsets.end());
  pieces.insert(pieces.end(), entry.box.sizes.begin(), entry.box.sizes.end());
}

void ShardIndex::add(const State& other) {
  const auto tensors = other.get<State>("tensors");
  for (const std::string& name : tensors.keys()) {
    const auto entry = tensors.get<State>(name);
    const Tensor theirs{entry.get<std::string>("dtype"), entry.get_list<int64_t>("shape")};
    Tensor& all = tensors_.emplace(name, theirs).first->second;
    if (all.dtype != theirs.dtype || all.shape != theirs.shape) {
      throw CheckpointError(fmt::format("The ranks differ in the shape or dtype of {}.", name));
    }
    std::vector<int64_t> pieces = entry.get_list<int64_t>("pieces");
    for (size_t i = 0; i < pieces.size(); i += kPieceNumbers + 2 * all.shape.size()) {
      pieces[i] += std::ssize(files_);
    }
    all.pieces.insert(all.pieces.end(), pieces.begin(), pieces.end());
  }
  for (const State& file : other.get_list<State>("files")) files_.push_back(file);
}

State ShardIndex::state(bool packed) const {
  State tensors;
  for (const auto& [name, tensor] : tensors_) {
    State entry;
    entry.set("dtype", tensor.dtype);
    entry.set("shape", tensor.shape);
    packed ? entry.set("pieces", at::tensor(tensor.pieces)) : entry.set("pieces", tensor.pieces);
    tensors.set(name, entry);
  }
  State index;
  index.set("version", kShardsVersion);
  index.set("files", files_);
  index.set("tensors", tensors);
  return index;
}

WeightsSource tensors_of_index(const State& index, const std::filesystem::path& folder) {
  if (const auto version = index.get<int64_t>("version"); version > kShardsVersion) {
    refuse_newer(folder, version, kShardsVersion);
  }
  const StoredFiles files = files_of_index(index, folder);
  const auto entries = index.get<State>("tensors");
  WeightsSource tensors;
  for (const std::string& name : entries.keys()) {
    tensors[name] = tensor_of_index(name, entries.get<State>(name), files);
  }
  return tensors;
}

int rank_of_shard(const std::filesystem::path& file) {
  const std::string name = file.filename();
  return std::max(parse_integer(split(name, '-').at(1)).value_or(1), 1) - 1;
}

State map_fields(
    const State& optimizer,
    const std::function<c10::IValue(int64_t, const std::string&, const c10::IValue&)>& change) {
  c10::impl::GenericDict parameters(c10::AnyType::get(), c10::AnyType::get());
  for (const auto& entry : optimizer.get<State>("state").value().toGenericDict()) {
    if (!entry.key().isInt()) throw CheckpointError("An optimizer's state is not keyed by number.");
    const State fields(entry.value(), "a parameter's optimizer state");
    State changed;
    for (const std::string& name : fields.keys()) {
      const c10::IValue value = change(entry.key().toInt(), name, fields.get<c10::IValue>(name));
      if (!value.isNone()) changed.set(name, value);
    }
    if (!changed.keys().empty()) parameters.insert(entry.key(), changed.value());
  }
  State copy = shallow_copy(optimizer);
  copy.set("state", c10::IValue(parameters));
  return copy;
}

Saved read_sharded(const std::filesystem::path& folder) {
  Saved saved = read_torch_file(std::make_shared<StoredFile>(folder / kIndexName));
  saved.path = folder;
  saved.format = Saved::Format::kSharded;
  const State index(saved.stand_ins.read(saved.contents.get<c10::IValue>(kShardsKey)), "its index");
  saved.contents = shallow_copy(saved.contents, {kShardsKey}, folder.string());
  const WeightsSource tensors = tensors_of_index(index, folder);
  // Where a single file has a tensor, the index has that tensor's name.
  const auto stand_in = [&](const std::string& name) {
    if (!tensors.contains(name)) refuse_index(name);
    return saved.stand_ins.add(tensors.at(name));
  };
  State weights = saved.contents.get<State>(kWeightsKey);
  for (const std::string& name : weights.keys()) {
    weights.set(name, stand_in(weights.get<std::string>(name)));
  }
  std::vector<State> optimizers = saved.contents.get_list<State>(kOptimizersKey);
  for (State& optimizer : optimizers) {
    optimizer = map_fields(optimizer, [&](int64_t, const std::string&, const c10::IValue& field) {
      return field.isString() ? stand_in(field.toStringRef()) : field;
    });
  }
  saved.contents.set(kOptimizersKey, optimizers);
  return saved;
}

}  // namespace lockstep::internal
