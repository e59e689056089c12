// Stage 3 of ZeRO: the layers of a Sequential exist whole only while they run, forward or backward.
#pragma once

#include <deque>
#include <map>

#include "lockstep/framework/module/internal/layer_runner.h"
#include "lockstep/framework/strategies/internal/placeholder.h"
#include "lockstep/framework/strategies/internal/shards.h"

namespace lockstep::internal {

class GatheredLayers final : private LayerRunner {
 public:
  /// Shards the layers of every outermost Sequential in `module`, apart from parameters that are
  /// also used elsewhere. Throws MisconfigurationError if there is nothing to shard.
  GatheredLayers(torch::nn::Module& module, const Communicator& ranks, Originals& originals);
  GatheredLayers(const GatheredLayers&) = delete;
  GatheredLayers& operator=(const GatheredLayers&) = delete;
  ~GatheredLayers() override;

  std::deque<ShardedParameters>& units() { return units_; }

  /// While `uneven`, ranks may run different layers, or none. They then agree on each collective
  /// before they make it, and serve those that they do not need themselves.
  void set_uneven(bool uneven) { uneven_ = uneven; }
  void set_site(CallSite site) { site_ = site; }

  /// Ends a backward pass, or an evaluation: reduces what is left, and serves the other ranks until
  /// they have come here too.
  void finish();

 private:
  enum class Need { kGather, kReduce };
  using Layer = std::vector<int>;  ///< Its units: one for each dtype.

  at::Tensor run(Sequential& net, at::Tensor input) override;
  void begin_backward(const Layer& layer);
  void end_backward();
  void obtain(int unit, Need need);
  /// Returns the request that all ranks have now served, or 0 if none had one.
  int negotiate(int request);
  void serve(int request, bool own);

  Communicator ranks_;
  /// Keeps the nets alive. If the final gather fails, the module may go before the strategy does.
  std::vector<std::shared_ptr<torch::nn::Module>> held_;
  std::deque<ShardedParameters> units_;
  std::map<Sequential*, std::vector<Layer>> nets_;
  const Layer* in_backward_ = nullptr;
  bool uneven_ = false;
  CallSite site_;
  /// Hooks hold this weakly, since a graph may outlive the strategy.
  std::shared_ptr<GatheredLayers*> self_ = std::make_shared<GatheredLayers*>(this);
};

}  // namespace lockstep::internal
