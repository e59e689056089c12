#include "lockstep/scenarios/internal/estimate/durations.h"

#include <algorithm>
#include <cmath>

namespace lockstep::test::internal {
namespace {

constexpr double kLaunchSeconds = 4e-6;
/// The share of a kernel's shorter part, arithmetic or traffic, that the longer does not hide.
constexpr double kUnhiddenShare = 0.5;
constexpr double kHostRate = 25e9;  // PCIe 4.0, 16 lanes.
/// For each doubling of the nodes.
constexpr double kNetworkLatency = 25e-6;
/// An all-reduce in the switches, against a ring's.
constexpr double kSwitchGain = 1.3;
/// Clusters that are larger still are built so that they are not more crowded.
constexpr int kMostCrowdedNodes = 64;

}  // namespace

double seconds_of(const KernelWork& work, const GpuModel& gpu) {
  using Kind = KernelWork::Kind;
  const Efficiency& share = gpu.efficiency;
  if (work.kind == Kind::kHostCopy) return kLaunchSeconds + work.bytes / kHostRate;
  const double peak = work.element_bytes <= 2   ? gpu.flops_16
                      : work.element_bytes == 4 ? gpu.flops_32
                                                : gpu.flops_64;
  const double arithmetic =
      work.flops / (peak * (work.kind == Kind::kAttention ? share.attention : share.product));
  const double traffic = work.bytes / (gpu.memory_rate * share.memory);
  return kLaunchSeconds + std::max(arithmetic, traffic) +
         kUnhiddenShare * std::min(arithmetic, traffic);
}

// Data moves within the nodes and between them at once, so the slower of the two decides.
double seconds_of(const TapedCollective& collective, const GpuModel& gpu) {
  using Pattern = TapedCollective::Pattern;
  if (collective.ranks == 1) return 0;
  const Efficiency& share = gpu.efficiency;
  const double ranks = collective.ranks;
  const double nodes = collective.nodes;
  const bool reduces = collective.pattern == Pattern::kReduce;
  const auto moved_among = [&](double parties) {
    if (collective.pattern == Pattern::kTransfer) return collective.bytes;
    return collective.bytes * (parties - 1) / parties * (reduces ? 2 : 1);
  };
  double transfer = 0;
  if (ranks > nodes) {
    const double gain = reduces && gpu.switch_reduces && ranks > 2 * nodes ? kSwitchGain : 1;
    transfer = moved_among(ranks) / (gpu.link_rate * share.link * gain);
  }
  if (nodes > 1) {
    // Each GPU has its own way out of the node. An all-reduce adds up within a node first.
    const double crowded =
        std::pow(std::min(collective.nodes, kMostCrowdedNodes) / 2.0, -share.crowding);
    const double rate = ranks / nodes * gpu.network_rate * share.network * crowded;
    transfer = std::max(transfer, moved_among(reduces ? nodes : ranks) / rate);
  }
  const double latency = share.link_latency + kNetworkLatency * std::log2(nodes);
  // Middling sizes reach neither limit.
  return latency + transfer + std::sqrt(latency * transfer);
}

}  // namespace lockstep::test::internal
