// Which format a path has, and the folders that Hugging Face and PyTorch write.

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <nlohmann/json.hpp>

#include "lockstep/framework/checkpoint/internal/folder.h"
#include "lockstep/framework/checkpoint/internal/safetensors.h"
#include "lockstep/framework/checkpoint/internal/saved.h"
#include "lockstep/framework/checkpoint/internal/shard_index.h"
#include "lockstep/framework/checkpoint/internal/torch_file.h"
#include "lockstep/framework/host/host.h"
#include "lockstep/framework/internal/digest.h"
#include "lockstep/framework/state/internal/zip.h"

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

Saved only_weights(const Path& path, Saved::Format format, WeightsSource weights) {
  Digest digest;
  for (const std::string& name : weights.names()) digest.add(name).add(weights.at(name).bytes());
  return {.path = path,
          .format = format,
          .weights = std::make_shared<WeightsSource>(std::move(weights)),
          .fingerprint = digest.value()};
}

Saved with_weights(Saved saved) {
  if (saved.is_lockstep_checkpoint()) {
    const auto version = saved.contents.get<int64_t>(kFormatKey);
    if (version > kFormatVersion) refuse_newer(saved.path, version, kFormatVersion);
  }
  saved.weights = saved.weights_in(saved.contents);
  return saved;
}

Saved open_file(const Path& path) {
  const auto file = std::make_shared<StoredFile>(path);
  const std::string start = file->read(0, std::min<int64_t>(file->size(), 64));
  if (start.empty()) file->refuse("it is empty");
  if (start.starts_with(kZipStart) || kZipStart.starts_with(start)) {
    Saved saved = with_weights(read_torch_file(file));
    if (saved.is_lockstep_checkpoint() && saved.contents.contains(kShardsKey) &&
        saved.weights->names().empty()) {
      file->refuse("it is the index of a sharded checkpoint. Give the folder");
    }
    return saved;
  }
  if (start.starts_with("version https://git-lfs")) {
    file->refuse("it is a Git LFS pointer, and not the weights. Run `git lfs pull`");
  }
  if (start.starts_with("\x80\x02\x8a\x0al")) {
    file->refuse(
        "it has the format of PyTorch before 1.6. In Python, run "
        "torch.save(torch.load(path), new_path)");
  }
  if (!looks_like_safetensors(start) && path.extension() != kSafetensorsSuffix) {
    file->refuse("it is not a PyTorch file, nor a safetensors file");
  }
  return only_weights(path, Saved::Format::kSafetensors, weights_of_safetensors(file));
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
    if (relative.empty() || relative.is_absolute() || *relative.begin() == ".." ||
        relative == ".") {
      file.refuse(fmt::format("it names no file of its folder for {:.200}", name));
    }
    const Path shard = path.parent_path() / relative;
    if (!shards.contains(shard)) {
      if (!current_host().files().exists(shard)) refuse_file(shard, "it is missing");
      shards.emplace(shard, *open_file(shard).weights);
    }
    if (shards.at(shard).unreadable.contains(name)) continue;
    if (!shards.at(shard).contains(name)) {
      refuse_file(shard, fmt::format("it lacks {:.200}, which {} says that it has", name,
                                     path.filename().string()));
    }
    all[name] = shards.at(shard).at(name);
  }
  for (const auto& [shard, tensors] : shards) {
    all.unreadable.insert(tensors.unreadable.begin(), tensors.unreadable.end());
    // An index does not list a tied tensor's other names.
    for (const std::string& name : tensors.names()) {
      if (!all.contains(name)) all[name] = tensors.at(name);
    }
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

Saved open_folder(const Path& path) {
  std::vector<std::string> names = current_host().files().list(path);
  const auto of_folder = [&](WeightsSource weights) {
    return only_weights(path, Saved::Format::kFolder, std::move(weights));
  };
  if (std::ranges::count(names, kIndexName) > 0) return with_weights(read_sharded(path));
  // In the order in which Transformers looks.
  for (const std::string name : {"model.safetensors", "model.safetensors.index.json",
                                 "pytorch_model.bin", "pytorch_model.bin.index.json"}) {
    if (std::ranges::count(names, name) > 0) return of_folder(*open_saved(path / name).weights);
  }
  // macOS leaves a "._" file beside each that it copies.
  std::erase_if(names, [](const std::string& name) { return name.starts_with("."); });
  for (const std::string& name : names) {
    if (name.ends_with(".safetensors.index.json")) return of_folder(weights_of_index(path / name));
  }
  const bool is_dcp =
      std::ranges::any_of(names, [](const std::string& name) { return name.ends_with(".distcp"); });
  std::erase_if(names, [](const std::string& name) { return !name.ends_with(kSafetensorsSuffix); });
  if (names.empty() && is_dcp) {
    refuse_file(path,
                "it has torch.distributed.checkpoint's own format. Convert it with `python -m "
                "torch.distributed.checkpoint.format_utils dcp_to_torch FOLDER FILE`");
  }
  if (names.empty()) {
    refuse_file(path,
                "it is a folder with no safetensors file, pytorch_model.bin or index of them");
  }
  if (names.size() > 1 || names[0].starts_with(kShardPrefix)) {
    return of_folder(weights_of_shards(path, names));
  }
  if (names[0].find("-of-0") != std::string::npos && !names[0].ends_with("-of-00001.safetensors")) {
    refuse_file(path, fmt::format("it has only one of several files, {}", names[0]));
  }
  return of_folder(*open_file(path / names[0]).weights);
}

}  // namespace

Saved open_saved(const Path& path) {
  FileSystem& files = current_host().files();
  const Path found = locate_checkpoint(files, path);
  Saved saved;
  naming_file(found, [&] {
    if (files.is_folder(found)) {
      saved = open_folder(found);
    } else if (found.string().ends_with(kIndexSuffix)) {
      saved = only_weights(found, Saved::Format::kFolder, weights_of_index(found));
    } else {
      saved = open_file(found);
    }
  });
  return saved;
}

WeightsSourcePtr open_weights(const Path& path, const std::string& prefix) {
  return open_saved(path).weights_for(prefix);
}

}  // namespace lockstep::internal
