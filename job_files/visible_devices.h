// How CUDA reads CUDA_VISIBLE_DEVICES, and the UUIDs of virtual GPUs. Needs no LibTorch.
//
//   const std::vector<int> accessible = {0, 1, 2, 3};
//   visible_gpus("2,1", accessible);        // {2, 1}
//   visible_gpus(gpu_uuid(3), accessible);  // {3}
#pragma once

#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace lockstep::test {

/// The UUID of a physical GPU, the same on every node. GPU 0 is
/// "GPU-aaaaaaaa-0000-0000-0000-000000000001". The first and last groups count up from there, so
/// the first eight digits are enough to name a GPU.
std::string gpu_uuid(int physical);

/// The physical GPUs behind cuda:0, cuda:1 and so on, given the value of CUDA_VISIBLE_DEVICES.
/// Numbers in it are positions in `accessible`, the GPUs that the driver shows to the process. As
/// with CUDA, no value is an error: the list ends at its first invalid entry, and a repeat empties
/// it.
std::vector<int> visible_gpus(std::optional<std::string_view> value,
                              std::span<const int> accessible);

}  // namespace lockstep::test
