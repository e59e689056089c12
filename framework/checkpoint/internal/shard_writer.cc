#include "lockstep/framework/checkpoint/internal/shard_writer.h"

#include <ATen/ATen.h>
#include <fmt/format.h>

#include "lockstep/framework/checkpoint/internal/folder.h"
#include "lockstep/framework/checkpoint/internal/shard_index.h"
#include "lockstep/framework/errors.h"
#include "lockstep/framework/state/internal/archive.h"
#include "lockstep/framework/state/internal/checksum.h"
#include "lockstep/framework/state/pickle.h"

namespace lockstep::internal {
namespace {

constexpr std::string_view kReceiptSuffix = ".receipt";
/// Whoever renames the first to the second completes the checkpoint.
constexpr const char* kUnclaimed = "index.pt.unclaimed";
constexpr const char* kClaimed = "index.pt.claimed";

std::string shard_of(int rank) { return fmt::format("{}{:05}", kShardPrefix, rank + 1); }
std::string receipt_of(int rank) { return shard_of(rank) + std::string(kReceiptSuffix); }

bool is_saved_here(const Part& part) { return part.first && (part.size() > 0 || part.is_all()); }

using BoxOfValues = std::pair<SafetensorsEntry, at::Tensor>;

/// A file has one box for each name, so the nth box of each tensor goes in the nth file.
std::vector<std::vector<BoxOfValues>> boxes_by_file(const std::vector<HeldTensor>& tensors) {
  std::vector<std::vector<BoxOfValues>> files;
  for (const auto& [name, part, values] : tensors) {
    const std::vector<Box> boxes = part.boxes();
    files.resize(std::max(files.size(), boxes.size()));
    int64_t done = 0;
    for (size_t i = 0; i < boxes.size(); ++i) {
      const int64_t count = c10::multiply_integers(boxes[i].sizes);
      files[i].emplace_back(SafetensorsEntry{name, values.scalar_type(), boxes[i]},
                            boxes.size() == 1 ? values : values.flatten().narrow(0, done, count));
      done += count;
    }
  }
  return files;
}

void write_shard(FileSystem& files, const std::filesystem::path& path,
                 std::vector<BoxOfValues> boxes, ShardIndex& index) {
  std::ranges::stable_sort(boxes, widest_first, &BoxOfValues::first);
  std::vector<SafetensorsEntry> entries;
  int64_t data_bytes = 0;
  for (const auto& [entry, values] : boxes) {
    entries.push_back(entry);
    data_bytes += entry.bytes();
  }
  const std::string header =
      safetensors_header(entries, {{kFormatKey, std::to_string(kFormatVersion)}}, true);
  index.add_file(path.filename(), header, data_bytes);
  write_atomically(files, path, [&](const ByteSink& sink) {
    sink(header);
    int64_t offset = std::ssize(header);
    for (const auto& [entry, values] : boxes) {
      uint32_t checksum = 0;
      stream_bytes(values, [&](std::string_view bytes) {
        checksum = checksum_of(bytes, checksum);
        sink(bytes);
      });
      index.add_piece(entry, offset, checksum);
      offset += entry.bytes();
    }
  });
}

/// Adds what another rank has of the same optimizer.
void merge_optimizer(State& all, const State& other) {
  const c10::impl::GenericDict parameters = all.get<State>("state").value().toGenericDict();
  for (const auto& entry : other.get<State>("state").value().toGenericDict()) {
    parameters.insert(entry.key(), entry.value());
  }
  if (!other.contains("archives")) return;
  auto archives = all.get_list<at::Tensor>("archives");
  for (const at::Tensor& archive : other.get_list<at::Tensor>("archives"))
    archives.push_back(archive);
  all.set("archives", archives);
}

}  // namespace

void stream_bytes(const at::Tensor& tensor, const ByteSink& sink) {
  const at::Tensor flat = tensor.reshape({-1});
  const auto step = static_cast<int64_t>(kChunkBytes / flat.itemsize());
  for (int64_t done = 0; done < flat.numel(); done += step) {
    const at::Tensor chunk = flat.slice(0, done, done + step).cpu().contiguous();
    sink({static_cast<const char*>(chunk.const_data_ptr()), chunk.nbytes()});
  }
}

at::Tensor host_copy(const at::Tensor& tensor) {
  return at::empty(tensor.sizes(), tensor.scalar_type()).copy_(tensor.detach());
}

ShardWriter::ShardWriter(int rank, int world_size, const State& contents,
                         const std::vector<HeldTensor>& weights)
    : rank_(rank), world_size_(world_size) {
  State names;
  for (const HeldTensor& each : weights) {
    names.set(each.name, each.name);
    if (is_saved_here(each.part)) weights_.push_back(each);
  }
  if (rank != 0) return;
  receipt_ = shallow_copy(contents);
  receipt_.set(kWeightsKey, names);
}

void ShardWriter::add_optimizer(const State& state, const std::vector<Part>& parts) {
  const auto name_tensor = [&](int64_t number, const std::string& field,
                               const c10::IValue& value) -> c10::IValue {
    if (!is_saved_here(parts.at(number))) return {};
    if (!value.isTensor()) return value;
    std::string name =
        fmt::format("{}.{}.state.{}.{}", kOptimizersKey, optimizers_.size(), number, field);
    if (value.toTensor().numel() != parts[number].size()) {
      throw CheckpointError(
          fmt::format("{} has not one element for each of its parameter's.", name));
    }
    moments_.push_back({name, parts[number], value.toTensor().detach()});
    return name;
  };
  const State named = map_fields(state, name_tensor);
  // What an optimizer's own save() wrote is kept for each rank that has state of its own.
  const bool has_own = rank_ == 0 || std::ranges::any_of(parts, &Part::first);
  optimizers_.push_back(has_own ? named : shallow_copy(named, {"archives"}));
}

void ShardWriter::copy_to_host() {
  std::map<std::pair<const void*, int64_t>, at::Tensor> copies;  // One for a tied tensor.
  for (std::vector<HeldTensor>* tensors : {&weights_, &moments_}) {
    for (HeldTensor& each : *tensors) {
      at::Tensor& values = each.values;
      if (!values.defined()) continue;
      const bool plain = values.is_contiguous() && values.numel() > 0;
      at::Tensor& copy = copies[{plain ? values.const_data_ptr() : &each, values.nbytes()}];
      if (!copy.defined() || copy.dtype() != values.dtype()) copy = host_copy(values);
      values = copy;
    }
  }
  receipt_ = State(map_tensors(receipt_.value(), host_copy));
  for (State& state : optimizers_) state = State(map_tensors(state.value(), host_copy));
}

void ShardWriter::prepare(FileSystem& files, const std::filesystem::path& path) {
  require_replaceable(files, path);
  const std::filesystem::path folder = unfinished_folder(path);
  remove_leftover(files, folder);
  files.create_directories(folder);
  files.write(folder / kUnclaimed, "");
}

bool ShardWriter::write(FileSystem& files, const std::filesystem::path& path) const {
  const std::filesystem::path folder = unfinished_folder(path);
  files.create_directories(folder);
  ShardIndex index;
  for (const auto& [kind, tensors] : {std::pair{"model", &weights_}, {"optimizer", &moments_}}) {
    for (const auto& [name, part, values] : *tensors) {
      index.add_tensor(name, values.defined() ? values.scalar_type() : at::kFloat, part.whole);
    }
    const auto shards = boxes_by_file(*tensors);
    for (size_t i = 0; i < shards.size(); ++i) {
      write_shard(files,
                  folder / fmt::format("{}-{}-{:05}-of-{:05}{}", shard_of(rank_), kind, i + 1,
                                       shards.size(), kSafetensorsSuffix),
                  shards[i], index);
    }
  }
  State receipt = shallow_copy(receipt_);
  receipt.set(kOptimizersKey, optimizers_);
  receipt.set(kShardsKey, index.state(/*packed=*/false));
  // Once the receipt has its name, another rank may move the folder away.
  const std::filesystem::path draft = folder / (receipt_of(rank_) + ".partial");
  files.write(draft, to_bytes(receipt.value()));
  files.sync(draft);
  files.rename(draft, folder / receipt_of(rank_));
  try {
    const auto is_receipt = [](const std::string& name) { return name.ends_with(kReceiptSuffix); };
    if (std::ranges::count_if(files.list(folder), is_receipt) < world_size_) return false;
    files.rename(folder / kUnclaimed, folder / kClaimed);
    return true;
  } catch (const IoError&) {
    return false;
  }
}

void ShardWriter::complete(FileSystem& files, const std::filesystem::path& path, int world_size) {
  const std::filesystem::path folder = unfinished_folder(path);
  State contents;
  std::vector<State> optimizers;
  ShardIndex index;
  for (int rank = 0; rank < world_size; ++rank) {
    const std::filesystem::path file = folder / receipt_of(rank);
    if (!files.exists(file)) {
      throw IoError(fmt::format(
          "Cannot complete {}: what rank {} wrote is not to be seen from here. A sharded "
          "checkpoint needs a folder that all nodes share.",
          path.string(), rank));
    }
    const State receipt(from_bytes(files.read(file), file.string()));
    index.add(receipt.get<State>(kShardsKey));
    const std::vector<State> theirs = receipt.get_list<State>(kOptimizersKey);
    for (size_t i = 0; i < optimizers.size(); ++i) merge_optimizer(optimizers[i], theirs.at(i));
    if (rank != 0) continue;
    contents = receipt;
    optimizers = theirs;
  }
  const State packed = index.state(/*packed=*/true);
  // What could not be resumed must not displace what can.
  const WeightsSource tensors = tensors_of_index(packed, folder);
  for (const std::string& name : contents.get<State>(kWeightsKey).keys()) {
    if (!tensors.contains(name)) throw CheckpointError(fmt::format("No rank has saved {}.", name));
  }
  contents.set(kOptimizersKey, optimizers);
  contents.set(kShardsKey, packed);
  for (int rank = 0; rank < world_size; ++rank) files.remove(folder / receipt_of(rank));
  for (const char* name : {kUnclaimed, kClaimed}) files.remove(folder / name);
  write_atomically(files, folder / kIndexName, to_bytes(contents.value()));
  replace_checkpoint(files, path, [&] {
    files.rename(folder, path);
    files.sync(path.has_parent_path() ? path.parent_path() : ".");
  });
}

}  // namespace lockstep::internal
