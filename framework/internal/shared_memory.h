// Parameters and buffers that are different tensors over the same elements, as set_data ties them.
// LibTorch converts and moves each tensor by itself, which would part them.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include <torch/nn/module.h>

namespace lockstep::internal {

/// A module's parameters, and then its buffers. Undefined ones are left out.
std::vector<std::pair<std::string, at::Tensor>> named_tensors(const torch::nn::Module& module);

class SharedMemory {
 public:
  explicit SharedMemory(const torch::nn::Module& module);

  /// Makes them share again, on the device and in the dtype that they have now.
  void restore() const;

  /// Throws MisconfigurationError, naming them and `who`, if a parameter shares with a tensor that
  /// it is not `allowed` to.
  void refuse(std::string_view who,
              const std::function<bool(const at::Tensor&, const at::Tensor&)>& allowed = {}) const;

 private:
  struct View {
    std::string name;
    at::Tensor tensor;
    std::vector<int64_t> strides;
    int64_t offset = 0;
    bool is_parameter = false;

    int64_t end() const;
    at::Tensor in(const at::Tensor& memory) const;
    bool overlaps(const View& other) const;
  };

  std::vector<std::vector<View>> groups_;  ///< Each is of one storage.
};

/// Module::to, after which what shared memory still does.
void move_module(torch::nn::Module& module, at::Device device);

}  // namespace lockstep::internal
