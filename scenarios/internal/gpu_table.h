// The GPUs that `cluster.gpu` can name: their makers' figures, and how much of those training gets.
#pragma once

#include <span>
#include <string>

#include "lockstep/scenarios/internal/schema.h"

namespace lockstep::test::internal {

/// Fitted by tools/calibration, for each kind of GPU.
struct Efficiency {
  double product = 0;       ///< The share of the peak rate that a large matrix product reaches.
  double attention = 0;     ///< The same for fused attention.
  double memory = 0;        ///< The share of the memory's bandwidth that a kernel reaches.
  double link = 0;          ///< The same for collectives within a node.
  double link_latency = 0;  ///< Of a collective within a node, in seconds.
  double network = 0;       ///< The share of the network's rate that two nodes reach.
  double crowding = 0;      ///< With n nodes, that share falls as (n / 2) to the minus this.
  /// What real jobs with fused kernels reserve, over what they would if all were fused.
  double fused_memory = 0;

  /// With that share of its arithmetic.
  constexpr Efficiency throttled(double share) const {
    Efficiency slower = *this;
    slower.product *= share;
    slower.attention *= share;
    return slower;
  }
};

inline constexpr std::string_view kAmpere = "Ampere";
inline constexpr std::string_view kHopper = "Hopper";
inline constexpr std::string_view kHopperAt500Watts = "Hopper at 500 W";

/// Rates are dense, per second, and per direction.
struct GpuModel {
  std::string name;
  std::string_view kind;
  int64_t memory_bytes = 0;
  double flops_16 = 0;
  double flops_32 = 0;
  double flops_64 = 0;
  double memory_rate = 0;
  double link_rate = 0;
  double network_rate = 0;  ///< For each GPU, in the maker's own server.
  int64_t workspace_bytes = 0;
  bool switch_reduces = false;  ///< Its switches add, which shortens an all-reduce.
  Efficiency efficiency;
};

std::span<const GpuModel> gpu_table();

/// That of a scenario's `cluster`, with its `gpu_memory` and `network`. An H100 if it names none.
GpuModel gpu_of(const Json& cluster);

}  // namespace lockstep::test::internal
