#include "lockstep/scenarios/internal/gpu_table.h"

#include "lockstep/scenarios/internal/fields.h"

namespace lockstep::test::internal {
namespace {

constexpr int64_t kGibibyte = 1 << 30;

// As tools/calibration prints them.
constexpr Efficiency kOfAmpere{0.698, 0.487, 0.818, 0.793, 3.36e-05, 0.831, 0.0562, 1.78};
constexpr Efficiency kOfHopper{0.599, 0.39, 0.756, 0.837, 3.34e-05, 0.646, 0.0868, 1.51};
constexpr double kLeftAt500Watts = 0.831;

// The figures are NVIDIA's, as these give them:
//   A100      glennklockwood.com/garden/processors/A100
//   H100/200  stas00/ml-engineering@744d01e18b, compute/accelerator/README.md and network/README.md
//   HBM2e     pytorch/torchtitan@b5bcd76c66, benchmarks/llama3_h100_202412_torchtitan.md
// PyTorch multiplies float32 without tensor cores unless it is told otherwise. The network is a
// DGX's: 200 Gb/s for each A100, and 400 for each H100.

GpuModel ampere(const char* name, int64_t gibibytes, double memory_rate) {
  return {.name = name,
          .kind = kAmpere,
          .memory_bytes = gibibytes * kGibibyte,
          .flops_16 = 312e12,
          .flops_32 = 19.5e12,
          .flops_64 = 19.5e12,
          .memory_rate = memory_rate,
          .link_rate = 300e9,
          .network_rate = 25e9,
          .workspace_bytes = 8'519'680,
          .efficiency = kOfAmpere};
}

GpuModel hopper(const char* name, int64_t gibibytes, double memory_rate,
                std::string_view kind = kHopper) {
  return {.name = name,
          .kind = kind,
          .memory_bytes = gibibytes * kGibibyte,
          .flops_16 = 989e12,
          .flops_32 = 67e12,
          .flops_64 = 67e12,
          .memory_rate = memory_rate,
          .link_rate = 450e9,
          .network_rate = 50e9,
          .workspace_bytes = 32 << 20,
          .switch_reduces = true,
          .efficiency = kOfHopper.throttled(kind == kHopper ? 1 : kLeftAt500Watts)};
}

}  // namespace

std::span<const GpuModel> gpu_table() {
  static const std::array table{
      ampere("a100-sxm-40gb", 40, 1555e9),
      ampere("a100-sxm-80gb", 80, 2039e9),
      hopper("h100-sxm-80gb", 80, 3350e9),
      hopper("h100-sxm-96gb-hbm2e", 95, 2400e9, kHopperAt500Watts),
      hopper("h200-sxm-141gb", 141, 4800e9),
  };
  return table;
}

GpuModel gpu_of(const Json& cluster) {
  const Json given = cluster.value("gpu", Json("h100-sxm-80gb"));
  const auto name = (given.is_object() ? given["like"] : given).get<std::string>();
  GpuModel gpu = *std::ranges::find(gpu_table(), name, &GpuModel::name);
  if (given.is_object()) {
    gpu.name = given.value("name", "GPU like " + name);
    gpu.flops_16 = given.value("tflops", gpu.flops_16 / 1e12) * 1e12;
    gpu.flops_32 = given.value("float32_tflops", gpu.flops_32 / 1e12) * 1e12;
    take(given, "memory", gpu.memory_bytes);
    take(given, "memory_rate", gpu.memory_rate);
    take(given, "link_rate", gpu.link_rate);
  }
  take(cluster, "gpu_memory", gpu.memory_bytes);
  if (const Json& counts = section(cluster, "gpus_per_node"); cluster.contains("network")) {
    const int gpus = counts.empty() ? 1 : counts.front().get<int>();
    gpu.network_rate = cluster["network"].get<double>() / std::max(gpus, 1);
  }
  return gpu;
}

}  // namespace lockstep::test::internal
