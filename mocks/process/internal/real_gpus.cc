#include "lockstep/mocks/process/internal/real_gpus.h"

#include <cstdlib>

#include <ATen/DeviceAccelerator.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/AutogradState.h>
#include <fmt/format.h>
#include <fmt/ranges.h>
#include <torch/cuda.h>

#include "lockstep/framework/errors.h"
#include "lockstep/framework/internal/text.h"

namespace lockstep::test::internal {
namespace {

constexpr const char* kVisibleDevices = "CUDA_VISIBLE_DEVICES";

// Read before any simulated process has swapped the environment.
const std::string kMachinesGpus = std::getenv(kVisibleDevices) ? std::getenv(kVisibleDevices) : "";

std::string name_on_machine(int gpu) {
  if (kMachinesGpus.empty()) return std::to_string(gpu);
  return std::string(lockstep::internal::split(kMachinesGpus, ',').at(gpu));
}

}  // namespace

void claim_real_gpus(Rank& process, int first) {
  std::vector<std::string> names(process.gpus().device_count());
  for (int i = 0; i < std::ssize(names); ++i) {
    names[i] = name_on_machine(first + process.gpus().physical(i));
  }
  // CUDA reads the variable once. After that the program sees its launcher's value again.
  const std::optional<std::string> own = current_host().env(kVisibleDevices);
  ::setenv(kVisibleDevices, fmt::format("{}", fmt::join(names, ",")).c_str(), /*overwrite=*/1);
  const c10::DeviceIndex found = torch::cuda::device_count();
  own ? ::setenv(kVisibleDevices, own->c_str(), /*overwrite=*/1) : ::unsetenv(kVisibleDevices);
  if (found != std::ssize(names)) {
    throw MisconfigurationError(
        fmt::format("CUDA shows this process {} GPUs instead of {}. A process that has used CUDA "
                    "cannot start a run in gpu mode: use CUDA only inside the run.",
                    found, names.size()));
  }
  ::setenv("NCCL_SOCKET_IFNAME", "lo", /*overwrite=*/1);
  c10::AutogradState::get_tls_state().set_multithreading_enabled(true);
}

void note_real_gpus(Rank& process) {
  ProcessRecord& record = process.record;
  int64_t held = 0;
  const auto count = static_cast<c10::DeviceIndex>(process.gpus().device_count());
  for (c10::DeviceIndex gpu = 0; gpu < count; ++gpu) {
    if (gpu >= torch::cuda::device_count() || !at::detail::getCUDAHooks().hasPrimaryContext(gpu)) {
      continue;
    }
    process.gpus().touch(gpu);
    if (!at::getDeviceAllocator(at::kCUDA)->initialized()) continue;
    const auto bytes = at::accelerator::getDeviceStats(gpu).allocated_bytes.front();
    record.peak_gpu_bytes = std::max(record.peak_gpu_bytes, bytes.peak);
    held += bytes.current;
  }
  record.gpu_bytes_at_exit = held;
}

}  // namespace lockstep::test::internal
