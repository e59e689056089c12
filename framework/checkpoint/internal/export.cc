// Writing weights as the safetensors files of a Hugging Face folder.

#include <regex>

#include <ATen/ATen.h>
#include <fmt/format.h>
#include <nlohmann/json.hpp>

#include "lockstep/framework/checkpoint/internal/fit.h"
#include "lockstep/framework/checkpoint/internal/folder.h"
#include "lockstep/framework/checkpoint/internal/safetensors.h"
#include "lockstep/framework/checkpoint/internal/shard_writer.h"
#include "lockstep/framework/checkpoint/internal/together.h"
#include "lockstep/framework/host/host.h"
#include "lockstep/framework/internal/require.h"

namespace lockstep::internal {
namespace {

constexpr const char* kExportIndex = "model.safetensors.index.json";

class Export {
 public:
  Export(const WeightsSource& source, const ExportOptions& options) : source_(source) {
    require(options.max_shard_bytes > 0, "max_shard_bytes", options.max_shard_bytes, "above 0");
    if (options.dtype) {
      require(at::isFloatingType(*options.dtype), "dtype", c10::toString(*options.dtype),
              "a floating-point type");
    }
    for (const auto& [name, saved_as] : offered_names(source, {.prefix = options.prefix})) {
      const StoredTensor& tensor = source.at(saved_as);
      saved_as_[name] = saved_as;
      const auto twin = std::ranges::find_if(entries_, [&](const SafetensorsEntry& entry) {
        return entry.box.sizes == tensor.shape && tensor.is_tied_to(stored(entry));
      });
      if (twin != entries_.end()) {
        tied_[name] = twin->name;
        continue;
      }
      const bool converts = options.dtype && at::isFloatingType(tensor.dtype);
      entries_.push_back(
          {name, converts ? *options.dtype : tensor.dtype, Part::all_of(tensor.shape).block});
    }
  }

  void to_file(const std::filesystem::path& path) const {
    write_atomically(files_, path, [&](const ByteSink& sink) { produce(entries_, sink); });
  }

  void to_folder(const std::filesystem::path& folder, int64_t max_shard_bytes) const {
    if (files_.exists(folder / kIndexName)) {
      throw IoError(fmt::format("Cannot export into {}: it is a checkpoint.", folder.string()));
    }
    // All get their names at the end, since the source may be what they replace.
    std::vector<std::string> names;
    const auto draft = [&](const std::string& name) { return folder / (name + ".new"); };
    const std::exception_ptr failure = failure_of([&] {
      const auto shards = divide(max_shard_bytes);
      nlohmann::json index;
      int64_t total = 0;
      for (const auto& shard : shards) {
        names.push_back(shards.size() == 1 ? "model.safetensors"
                                           : fmt::format("model-{:05}-of-{:05}.safetensors",
                                                         names.size() + 1, shards.size()));
        write_atomically(files_, draft(names.back()),
                         [&](const ByteSink& sink) { produce(shard, sink); });
        for (const SafetensorsEntry& entry : shard) {
          index["weight_map"][entry.name] = names.back();
          total += entry.bytes();
        }
      }
      if (shards.size() == 1) return;
      index["metadata"]["total_size"] = total;
      write_atomically(files_, draft(names.emplace_back(kExportIndex)), index.dump(2) + "\n");
    });
    for (const std::string& name : names) {
      failure ? files_.remove(draft(name)) : files_.rename(draft(name), folder / name);
    }
    if (failure) std::rethrow_exception(failure);
    // Transformers would take an older export's file in place of these.
    const std::regex of_weights(R"(model(-\d+-of-\d+)?\.safetensors(\.index\.json)?)");
    for (const std::string& name : files_.list(folder)) {
      if (std::regex_match(name, of_weights) && std::ranges::count(names, name) == 0) {
        files_.remove(folder / name);
      }
    }
    files_.sync(folder);
  }

 private:
  const StoredTensor& stored(const SafetensorsEntry& entry) const {
    return source_.at(saved_as_.at(entry.name));
  }

  std::vector<std::vector<SafetensorsEntry>> divide(int64_t max_bytes) const {
    std::vector<std::vector<SafetensorsEntry>> shards(1);
    int64_t bytes = 0;
    for (const SafetensorsEntry& entry : entries_) {
      if (bytes > 0 && entry.bytes() > max_bytes - bytes) {
        shards.emplace_back();
        bytes = 0;
      }
      shards.back().push_back(entry);
      bytes += entry.bytes();
    }
    return shards;
  }

  void produce(std::vector<SafetensorsEntry> entries, const ByteSink& sink) const {
    std::ranges::stable_sort(entries, widest_first);
    Metadata metadata;
    for (const auto& [name, twin] : tied_) {
      if (std::ranges::count(entries, twin, &SafetensorsEntry::name) > 0) metadata[name] = twin;
    }
    sink(safetensors_header(entries, metadata, /*is_shard=*/false));
    for (const SafetensorsEntry& entry : entries) {
      const StoredTensor& tensor = stored(entry);
      tensor.verify(Part::all_of(tensor.shape));
      for (const Part& chunk : chunks_of(Part::all_of(tensor.shape), tensor.dtype)) {
        stream_bytes(converted(tensor.read(chunk), entry), sink);
      }
    }
  }

  static at::Tensor converted(const at::Tensor& values, const SafetensorsEntry& entry) {
    if (values.scalar_type() == entry.dtype) return values;
    at::Tensor result = values.to(entry.dtype);
    // A bfloat16 model's weights need not fit float16.
    if (entry.dtype == at::kHalf && !result.isinf().equal(values.to(at::kDouble).isinf())) {
      throw CheckpointError(
          fmt::format("{} has values that are too large for float16. Use bfloat16.", entry.name));
    }
    return result;
  }

  const WeightsSource& source_;
  FileSystem& files_ = current_host().files();
  std::vector<SafetensorsEntry> entries_;
  std::map<std::string, std::string> saved_as_;
  Metadata tied_;  ///< From a name that is not written to the one that is.
};

void write_export(const WeightsSource& source, const std::filesystem::path& path,
                  const ExportOptions& options) {
  if (current_host().replaying()) return;
  const Export weights(source, options);
  path.extension() == kSafetensorsSuffix ? weights.to_file(path)
                                         : weights.to_folder(path, options.max_shard_bytes);
}

}  // namespace
}  // namespace lockstep::internal

namespace lockstep {

void save_weights(const torch::nn::Module& module, const std::filesystem::path& path,
                  const ExportOptions& options) {
  internal::write_export(internal::WeightsSource(state_dict(module)), path, options);
}

void export_weights(const std::filesystem::path& checkpoint, const std::filesystem::path& path,
                    const ExportOptions& options) {
  const internal::WeightsSourcePtr source = internal::open_weights(checkpoint, options.prefix);
  if (source->names().empty() && source->unreadable.empty())
    internal::refuse_file(checkpoint, "it has no tensors with names");
  internal::write_export(*source, path, options);
}

}  // namespace lockstep
