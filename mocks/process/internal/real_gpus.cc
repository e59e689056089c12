#include "lockstep/mocks/process/internal/real_gpus.h"

#include <cstdlib>
#include <regex>

#include <ATen/DeviceAccelerator.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/AutogradState.h>
#include <fmt/format.h>
#include <fmt/ranges.h>
#include <torch/cuda.h>

#include "lockstep/framework/errors.h"
#include "lockstep/framework/host/internal/child_process.h"
#include "lockstep/framework/host/internal/nccl.h"
#include "lockstep/framework/host/internal/shared_gpu.h"
#include "lockstep/framework/internal/text.h"

namespace lockstep::test::internal {
namespace {

constexpr const char* kVisibleDevices = "CUDA_VISIBLE_DEVICES";
constexpr const char* kNcclInterface = "NCCL_SOCKET_IFNAME";

std::string name_on_machine(int gpu, const RealGpus& gpus) {
  const auto listed = gpus.settings.find(kVisibleDevices);
  if (listed == gpus.settings.end()) return std::to_string(gpu);
  return std::string(lockstep::internal::split(listed->second, ',').at(gpu));
}

// The made-up cluster's own variables come first, but its network does not exist.
void pass_on(Variables settings) {
  settings.erase(kVisibleDevices);
  settings.emplace(kNcclInterface, "lo");
  for (const auto& [name, value] : settings)
    ::setenv(name.c_str(), value.c_str(), /*overwrite=*/name == kNcclInterface ? 1 : 0);
}

std::vector<c10::DeviceIndex> gpus_with_context() {
  std::vector<c10::DeviceIndex> found;
  for (c10::DeviceIndex gpu = 0; gpu < torch::cuda::device_count(); ++gpu) {
    if (at::detail::getCUDAHooks().hasPrimaryContext(gpu)) found.push_back(gpu);
  }
  return found;
}

c10::CachingAllocator::Stat allocated_on(c10::DeviceIndex gpu) {
  if (!at::getDeviceAllocator(at::kCUDA)->initialized()) return {};
  return at::accelerator::getDeviceStats(gpu).allocated_bytes.front();
}

}  // namespace

RealGpus RealGpus::of_this_machine(bool shared) {
  static const std::regex kOfGpus("(CUBLAS|CUDA_|CUDNN_|NCCL_|NVIDIA_|PYTORCH_|TORCH_).*");
  Variables settings = lockstep::internal::current_variables();
  std::erase_if(settings, [](const auto& each) { return !std::regex_match(each.first, kOfGpus); });
  return {.shared = shared, .settings = std::move(settings)};
}

void claim_real_gpus(Rank& process, const RealGpus& gpus) {
  pass_on(gpus.settings);
  const int count = process.gpus().device_count();
  // A process cannot list one GPU twice.
  std::vector<std::string> names(gpus.shared ? std::min(count, 1) : count);
  for (int i = 0; i < std::ssize(names); ++i) {
    names[i] = name_on_machine(gpus.shared ? 0 : gpus.first + process.gpus().physical(i), gpus);
  }
  if (gpus.shared)
    ::setenv(lockstep::internal::kShareGpu, std::to_string(count).c_str(), /*overwrite=*/1);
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
  c10::AutogradState::get_tls_state().set_multithreading_enabled(true);
}

void note_real_gpus(Rank& process) {
  for (const c10::DeviceIndex gpu : gpus_with_context()) {
    if (gpu < process.gpus().device_count()) process.gpus().touch(gpu);
    process.record.peak_gpu_bytes = std::max(process.record.peak_gpu_bytes, allocated_on(gpu).peak);
  }
}

int64_t real_gpu_bytes() {
  lockstep::internal::free_cublas_workspaces();
  int64_t held = 0;
  for (const c10::DeviceIndex gpu : gpus_with_context()) held += allocated_on(gpu).current;
  return held;
}

}  // namespace lockstep::test::internal
