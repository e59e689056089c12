// Which format a path has, and the folders that Hugging Face and PyTorch write.

#include <set>

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <nlohmann/json.hpp>

#include "lockstep/framework/checkpoint/internal/file.h"
#include "lockstep/framework/checkpoint/internal/safetensors.h"
#include "lockstep/framework/checkpoint/internal/weights_source.h"
#include "lockstep/framework/host/host.h"

namespace lockstep::internal {
namespace {

using Path = std::filesystem::path;

constexpr std::string_view kIndexSuffix = ".index.json";

WeightsSource weights_of_safetensors(const std::shared_ptr<StoredFile>& file) {
  auto [tensors, metadata, is_shard] = read_safetensors(file);
  if (is_shard && !std::ranges::all_of(tensors.names(), [&](const std::string& name) {
        return tensors.at(name).is_covered();
      })) {
    file->refuse("it is one shard of a checkpoint. Give the folder");
  }
  // A tied tensor is saved once, and its other names are noted.
  for (const auto& [name, saved_as] : metadata) {
    if (name == "format" || tensors.contains(name) || !tensors.contains(saved_as)) continue;
    tensors[name] = StoredTensor(tensors.at(saved_as));
  }
  return std::move(tensors);
}

WeightsSource weights_of_file(const Path& path) {
  const auto file = std::make_shared<StoredFile>(path);
  const std::string start = file->read(0, std::min<int64_t>(file->size(), 64));
  if (start.starts_with("version https://git-lfs")) {
    file->refuse("it is a Git LFS pointer, and not the weights. Run `git lfs pull`");
  }
  if (looks_like_safetensors(start) ||
      (path.extension() == kSafetensorsSuffix && !start.starts_with("PK\x03\x04"))) {
    return weights_of_safetensors(file);
  }
  const State all = read_dictionary(path);
  return WeightsSource(all.contains("state_dict") ? all.get<State>("state_dict") : all);
}

WeightsSource weights_of_index(const Path& path) {
  StoredFile file(path);
  if (file.size() > kMostJsonBytes) {
    file.refuse(fmt::format("it has {} bytes, and the limit is {}", file.size(), kMostJsonBytes));
  }
  const std::string text = file.read(0, file.size());
  nlohmann::json index;
  try {
    index = nlohmann::json::parse(text);
  } catch (const nlohmann::json::exception& error) {
    const std::string_view what = error.what();
    file.refuse(fmt::format("it is not JSON in UTF-8:{:.200}", what.substr(what.find(']') + 1)));
  }
  const auto places = index.find("weight_map");
  if (places == index.end() || !places->is_object()) file.refuse("it has no \"weight_map\"");
  std::map<Path, WeightsSource> shards;
  WeightsSource all;
  for (const auto& [name, place] : places->items()) {
    const Path relative =
        Path(place.is_string() ? place.get<std::string>() : "").lexically_normal();
    if (relative.empty() || relative.is_absolute() || *relative.begin() == "..") {
      file.refuse(fmt::format("it names no file of its folder for {:.200}", name));
    }
    const Path shard = path.parent_path() / relative;
    if (!shards.contains(shard)) {
      if (!current_host().files().exists(shard)) refuse_file(shard, "it is missing");
      shards.emplace(shard, weights_of_file(shard));
    }
    if (!shards.at(shard).contains(name)) {
      refuse_file(shard, fmt::format("it lacks {:.200}, which {} says that it has", name,
                                     path.filename().string()));
    }
    all[name] = shards.at(shard).at(name);
  }
  return all;
}

/// As PyTorch's HuggingFaceStorageWriter leaves them: each has boxes of the tensors.
WeightsSource weights_of_shards(const Path& folder, const std::vector<std::string>& names) {
  WeightsSource all;
  for (const std::string& file_name : names) {
    const Safetensors shard = read_safetensors(std::make_shared<StoredFile>(folder / file_name));
    if (!shard.is_shard) {
      refuse_file(folder, fmt::format("it has several safetensors files, such as {}, but no "
                                      "model.safetensors{}. Give one file",
                                      file_name, kIndexSuffix));
    }
    if (shard.metadata.contains(kFormatKey)) {
      refuse_file(folder, "it lacks its index.pt, so it was not finished, or not copied whole");
    }
    for (const std::string& name : shard.tensors.names()) {
      const StoredTensor& part = shard.tensors.at(name);
      const bool first = !all.contains(name);
      StoredTensor& whole = all[name];
      if (first) whole = {part.dtype, part.shape};
      const bool alike = whole.dtype == part.dtype && whole.shape.size() == part.shape.size();
      for (size_t dim = 0; alike && dim < part.shape.size(); ++dim) {
        whole.shape[dim] = std::max(whole.shape[dim], part.shape[dim]);
      }
      if (!alike || !bytes_of_shape(whole.shape, whole.dtype)) {
        refuse_file(folder / file_name, fmt::format("its {:.200} is unlike other shards'", name));
      }
      whole.pieces.push_back(part.pieces[0]);
    }
  }
  for (const std::string& name : all.names()) {
    if (all.at(name).is_covered()) continue;
    refuse_file(folder, fmt::format("a shard of {:.200} is missing, or there twice", name));
  }
  return all;
}

WeightsSource weights_of_path(const Path& path) {
  FileSystem& files = current_host().files();
  if (!files.is_folder(path)) {
    return path.string().ends_with(kIndexSuffix) ? weights_of_index(path) : weights_of_file(path);
  }
  std::vector<std::string> names = files.list(path);
  // In the order in which Transformers looks.
  for (const std::string name : {"model.safetensors", "model.safetensors.index.json",
                                 "pytorch_model.bin", "pytorch_model.bin.index.json"}) {
    if (std::ranges::count(names, name) > 0) return weights_of_path(path / name);
  }
  // macOS leaves a "._" file beside each that it copies.
  std::erase_if(names, [](const std::string& name) { return name.starts_with("."); });
  for (const std::string& name : names) {
    if (name.ends_with(".safetensors.index.json")) return weights_of_index(path / name);
  }
  std::erase_if(names, [](const std::string& name) { return !name.ends_with(kSafetensorsSuffix); });
  if (names.empty()) {
    refuse_file(path,
                "it is a folder with no safetensors file, pytorch_model.bin or index of them");
  }
  const auto first = std::make_shared<StoredFile>(path / names[0]);
  if (names.size() > 1 || read_safetensors(first).is_shard) return weights_of_shards(path, names);
  return weights_of_safetensors(first);
}

}  // namespace

WeightsSourcePtr open_weights(const Path& path) {
  return std::make_shared<WeightsSource>(weights_of_path(path));
}

}  // namespace lockstep::internal
