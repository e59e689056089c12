#include "lockstep/framework/strategies/internal/make_strategy.h"

#include <fmt/format.h>

#include "lockstep/framework/host/internal/group_options.h"
#include "lockstep/framework/internal/require.h"
#include "lockstep/framework/strategies/ddp_strategy.h"
#include "lockstep/framework/strategies/internal/in_process_strategy.h"
#include "lockstep/framework/strategies/internal/pipeline_strategy.h"
#include "lockstep/framework/strategies/internal/replicas.h"
#include "lockstep/framework/strategies/internal/zero_strategy.h"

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

void check_options(const StrategyKind& kind, const StrategyOptions& options) {
  const auto only_for = [&](bool given, bool applies, const char* option, const char* others) {
    if (!given || applies) return;
    throw MisconfigurationError(
        fmt::format("{} is an option of {}, but the strategy is {}.", option, others, kind.name));
  };
  const bool pipeline = kind.replication == Replication::kPipeline;
  only_for(options.stage.has_value(), kind.zero_stage > 0, "stage", "zero");
  only_for(!options.balance.empty(), pipeline, "balance", "pipeline");
  only_for(options.microbatches.has_value(), pipeline, "microbatches", "pipeline");
  require(kind.zero_stage >= 0 && kind.zero_stage <= 3 && options.stage != 0, "stage",
          kind.zero_stage, "1, 2 or 3");
  require(options.microbatches.value_or(1) > 0, "microbatches", options.microbatches.value_or(1),
          "at least 1");
  if (!options.backend.empty()) check_backend(options.backend);
  bucket_bytes(options.bucket_cap_mb);
}

}  // namespace

std::shared_ptr<Strategy> make_strategy(StrategyKind kind, const StrategyOptions& options) {
  if (kind.zero_stage > 0) kind.zero_stage = options.stage.value_or(kind.zero_stage);
  check_options(kind, options);
  switch (kind.replication) {
    case Replication::kNone:
      return std::make_shared<SingleDeviceStrategy>(options);
    case Replication::kInProcess:
    case Replication::kInProcessAndDdp:
      return std::make_shared<Named<InProcessStrategy>>(kind, options);
    case Replication::kPipeline:
      return std::make_shared<Named<PipelineStrategy>>(kind, options);
    default:
      if (kind.zero_stage > 0) return std::make_shared<Named<ZeroStrategy>>(kind, options);
      return std::make_shared<Named<DdpStrategy>>(kind, options);
  }
}

}  // namespace lockstep::internal
