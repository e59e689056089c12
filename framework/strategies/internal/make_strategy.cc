#include "lockstep/framework/strategies/internal/make_strategy.h"

#include <fmt/format.h>

#include "lockstep/framework/host/internal/group_options.h"
#include "lockstep/framework/internal/require.h"
#include "lockstep/framework/strategies/ddp_strategy.h"
#include "lockstep/framework/strategies/internal/in_process_strategy.h"
#include "lockstep/framework/strategies/internal/mesh/mesh_strategy.h"
#include "lockstep/framework/strategies/internal/replicas.h"

namespace lockstep::internal {
namespace {

/// One class serves every name that differs only in how its processes are started.
template <typename Base>
class Named final : public Base {
 public:
  Named(StrategyKind kind, const StrategyOptions& options)
      : Base(options), kind_(std::move(kind)) {}
  StrategyKind kind() const override { return kind_; }

 private:
  StrategyKind kind_;
};

template <typename T>
std::shared_ptr<Strategy> make(const StrategyKind& kind, const StrategyOptions& options) {
  if constexpr (std::is_same_v<T, SingleDeviceStrategy>) return std::make_shared<T>(options);
  return std::make_shared<Named<T>>(kind, options);
}

using Maker = decltype(&make<DdpStrategy>);

Maker maker_of(std::string_view name) {
  static const std::map<std::string_view, Maker> makers{
      {"single", make<SingleDeviceStrategy>},
      {"ddp", make<DdpStrategy>},
      {"ddp_spawn", make<DdpStrategy>},
      {"dp", make<InProcessStrategy>},
      {"ddp2", make<InProcessStrategy>},
      {"ddp_sharded", make<MeshStrategy>},
      {"ddp_sharded_spawn", make<MeshStrategy>},
      {"zero", make<MeshStrategy>},
      {"deepspeed", make<MeshStrategy>},
      {"pipeline", make<MeshStrategy>},
      {"mesh", make<MeshStrategy>},
  };
  return makers.at(name);
}

void check_options(const StrategyKind& kind, const StrategyOptions& options) {
  const auto only_for = [&](bool given, const char* option, bool fits, const char* owner) {
    if (!given || fits || kind.name == "mesh") return;
    misconfigured("{} is an option of {}, but the strategy is {}.", option, owner, kind.name);
  };
  const bool is_pipeline = kind.replication == Replication::kPipeline;
  only_for(options.stage.has_value(), "stage", kind.zero_stage > 0, "zero and mesh");
  only_for(!options.balance.empty(), "balance", is_pipeline, "pipeline and mesh");
  only_for(options.microbatches.has_value(), "microbatches", is_pipeline, "pipeline and mesh");
  only_for(options.gather_at_end == false, "gather_at_end", is_pipeline || kind.zero_stage > 0,
           "zero, pipeline and mesh");
  for (const auto& [name, size] : {std::pair("replicate", options.replicate),
                                   {"shard", options.shard},
                                   {"tensor", options.tensor},
                                   {"pipeline", options.pipeline}}) {
    constexpr int kMost = 1 << 20;
    only_for(size.has_value(), name, false, "mesh");
    require(size.value_or(1) >= 1 && size <= kMost, name, size.value_or(1), "from 1 to 1048576");
  }
  const int stage = options.stage.value_or(1);
  require(stage >= 1 && stage <= 3, "stage", stage, "1, 2 or 3");
  require(options.microbatches.value_or(1) > 0, "microbatches", options.microbatches.value_or(1),
          "at least 1");
  if (!options.backend.empty()) check_backend(options.backend);
  bucket_bytes(options.bucket_cap_mb);
}

}  // namespace

std::shared_ptr<Strategy> make_strategy(StrategyKind kind, const StrategyOptions& options) {
  check_options(kind, options);
  kind.zero_stage = options.stage.value_or(kind.zero_stage);
  return maker_of(kind.name)(kind, options);
}

}  // namespace lockstep::internal
