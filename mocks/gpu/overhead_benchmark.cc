// What a virtual GPU costs next to the CPU, on one core.

#include <memory>

#include <benchmark/benchmark.h>
#include <torch/torch.h>

#include "lockstep/mocks/gpu/virtual_gpus.h"

namespace lockstep::test {
namespace {

std::shared_ptr<GpuProcess> start_process() {
  static const auto node = std::make_shared<GpuNode>(GpuNodeOptions{.gpus = 8});
  return std::make_shared<GpuProcess>(node, GpuProcessOptions{});
}

template <typename Model>
void sgd_steps(benchmark::State& state, c10::Device device, Model model, at::IntArrayRef shape) {
  const ScopedGpuProcess scope(start_process());
  torch::set_num_threads(1);
  model->to(device);
  torch::optim::SGD optimizer(model->parameters(), 1e-3);
  const torch::Tensor input = torch::randn(shape, device);
  for ([[maybe_unused]] const auto step : state) {
    optimizer.zero_grad();
    model->forward(input).square().mean().backward();
    optimizer.step();
  }
}

void linear_step(benchmark::State& state, c10::DeviceType device) {
  sgd_steps(state, device, torch::nn::Linear(32, 2), {8, 32});
}

void transformer_step(benchmark::State& state, c10::DeviceType device) {
  const auto options = torch::nn::TransformerEncoderLayerOptions(256, 4).dim_feedforward(1024);
  sgd_steps(state, device, torch::nn::TransformerEncoderLayer(options), {32, 8, 256});
}

void start_and_seed_process(benchmark::State& state) {
  for ([[maybe_unused]] const auto step : state) {
    const ScopedGpuProcess scope(start_process());
    torch::manual_seed(1);
  }
}

BENCHMARK_CAPTURE(linear_step, cpu, c10::kCPU)->Unit(benchmark::kMicrosecond);
BENCHMARK_CAPTURE(linear_step, virtual_gpu, c10::kCUDA)->Unit(benchmark::kMicrosecond);
BENCHMARK_CAPTURE(transformer_step, cpu, c10::kCPU)->Unit(benchmark::kMillisecond);
BENCHMARK_CAPTURE(transformer_step, virtual_gpu, c10::kCUDA)->Unit(benchmark::kMillisecond);
BENCHMARK(start_and_seed_process)->Unit(benchmark::kMicrosecond);

}  // namespace
}  // namespace lockstep::test

BENCHMARK_MAIN();
