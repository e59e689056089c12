// Links nothing but LibTorch, and takes a gradient on its last GPU.

#include <torch/torch.h>

int main() {
  const torch::Device last(torch::kCUDA,
                           static_cast<c10::DeviceIndex>(torch::cuda::device_count() - 1));
  const torch::Tensor weights = torch::ones({1024}, last).requires_grad_();
  (3 * weights).sum().backward();
  return weights.grad().is_cuda() && weights.grad().sum().item<int>() == 3 * 1024 ? 0 : 1;
}
