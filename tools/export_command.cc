#include <regex>

#include <fmt/format.h>

#include "lockstep/framework/checkpoint/internal/weights_source.h"
#include "lockstep/framework/checkpoint/weights.h"
#include "lockstep/framework/host/host.h"
#include "lockstep/framework/internal/require.h"
#include "lockstep/framework/internal/text.h"
#include "lockstep/scenarios/internal/units.h"
#include "lockstep/tools/run_command.h"
#include "lockstep/tools/weights_commands.h"

namespace lockstep::tools {
namespace {

/// Transformers converts the weights to the dtype that the configuration names.
/// Python writes words such as Infinity there, so it cannot be read as JSON.
std::string with_dtype(const std::string& config, const std::string& dtype) {
  const std::regex setting(R"re(("(torch_)?dtype": ?")b?float[0-9]{2}")re");
  return std::regex_replace(config, setting, "$1" + dtype + '"');
}

}  // namespace

int export_command(const ExportArguments& arguments, std::ostream& out) {
  using Path = std::filesystem::path;
  FileSystem& files = current_host().files();
  const auto size = test::internal::parse_bytes(arguments.max_shard_size);
  internal::require(size > 0, "--max-shard-size", arguments.max_shard_size, "a size such as 5GB");
  ExportOptions options{.prefix = arguments.prefix, .max_shard_bytes = *size};
  for (const at::ScalarType dtype : {at::kDouble, at::kFloat, at::kHalf, at::kBFloat16}) {
    if (c10::getDtypeNames(dtype).first == arguments.dtype) options.dtype = dtype;
  }

  const Path target = arguments.folder;
  internal::require(!target.empty(), "FOLDER", "empty", "a path");
  const bool one_file = target.extension() == ".safetensors";
  const Path config = (one_file ? target.parent_path() : target) / "config.json";
  Path source = arguments.config;
  if (const Path own = Path(arguments.checkpoint) / "config.json";
      source.empty() && !one_file && !files.exists(config) && files.exists(own)) {
    source = own;
  }
  if (source.empty() && options.dtype && !one_file && files.exists(config)) source = config;
  std::string text = source.empty() ? "" : files.read(source);
  if (!source.empty() && options.dtype) text = with_dtype(text, arguments.dtype);
  export_weights(arguments.checkpoint, target, options);
  if (!source.empty()) write_atomically(files, config, text);

  const auto count = std::ssize(internal::open_weights(target)->names());
  out << fmt::format("Wrote {} to {}.\n", internal::counted(count, "tensor"), target.string());
  if (!one_file && !files.exists(config)) {
    out << "Transformers also needs the model's config.json there. --config copies it.\n";
  }
  return kAsExpected;
}

}  // namespace lockstep::tools
