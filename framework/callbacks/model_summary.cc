#include "lockstep/framework/callbacks/model_summary.h"

#include <set>

#include <fmt/format.h>

#include "lockstep/framework/host/host.h"
#include "lockstep/framework/module/module.h"

namespace lockstep {
namespace {

struct Size {
  int64_t parameters = 0;
  int64_t trainable = 0;
  int64_t bytes = 0;
};

Size size_of(const torch::nn::Module& module) {
  Size size;
  std::set<const void*> seen;
  for (const at::Tensor& parameter : module.parameters()) {
    if (!seen.insert(parameter.unsafeGetTensorImpl()).second) continue;
    size.parameters += parameter.numel();
    size.trainable += parameter.requires_grad() ? parameter.numel() : 0;
    size.bytes += parameter.numel() * parameter.element_size();
  }
  return size;
}

std::string type_of(const torch::nn::Module& module) {
  std::string name = module.name().substr(0, module.name().find('<'));
  name.erase(0, name.rfind(':') + 1);
  if (name.ends_with("Impl")) name.resize(name.size() - 4);
  return name;
}

}  // namespace

std::string summarize(const torch::nn::Module& module, int max_depth) {
  std::vector<std::array<std::string, 3>> rows{{"Name", "Type", "Parameters"}};
  for (const auto& layer : module.named_modules("", /*include_self=*/false)) {
    if (std::ranges::count(layer.key(), '.') >= max_depth) continue;
    rows.push_back({layer.key(), type_of(**layer), fmt::to_string(size_of(**layer).parameters)});
  }
  std::array<size_t, 3> widths{};
  for (const auto& row : rows) {
    for (size_t i = 0; i < row.size(); ++i) widths[i] = std::max(widths[i], row[i].size());
  }
  std::string text;
  for (const auto& [name, type, count] : rows) {
    text +=
        fmt::format("{:<{}}  {:<{}}  {:>{}}\n", name, widths[0], type, widths[1], count, widths[2]);
  }
  const Size size = size_of(module);
  return text + fmt::format("{} parameters, {} of them trainable, {:.3f} MB\n", size.parameters,
                            size.trainable, static_cast<double>(size.bytes) / 1e6);
}

void ModelSummary::on_fit_start() {
  if (job().is_global_zero()) current_host().print(summarize(job().module(), max_depth_));
}

}  // namespace lockstep
