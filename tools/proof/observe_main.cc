// Prints what a GPU does, as a JSON object to a line: values, errors, bytes, and which calls make
// the host wait. The proof links this once with virtual GPUs and once with real ones, and compares.

#include <iostream>

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/DeviceAccelerator.h>
#include <c10/core/Event.h>
#include <nlohmann/json.hpp>
#include <torch/torch.h>

#include "lockstep/framework/precision/precision.h"
#include "lockstep/mocks/gpu/internal/registration.h"
#include "lockstep/mocks/gpu/virtual_gpus.h"

namespace lockstep::test {
namespace {

namespace nn = torch::nn;
using at::Tensor;
using Json = nlohmann::ordered_json;

const at::Device kGpu(at::kCUDA, 0);

/// The same on any GPU, since the CPU draws it.
Tensor drawn(at::IntArrayRef shape, at::ScalarType dtype = at::kDouble, uint64_t seed = 0) {
  return at::randn(shape, at::detail::createCPUGenerator(seed), at::kDouble).to(kGpu, dtype);
}

void print(const std::string& name, const std::function<Json()>& observe) {
  Json line{{"name", name}};
  try {
    line.update(observe());
  } catch (const c10::Error& error) {
    line["threw"] = error.what_without_backtrace();
  }
  std::cout << line << '\n' << std::flush;
}

void values(const std::string& name, double tolerance, const std::function<Tensor()>& compute) {
  print("values: " + name, [&] {
    const Tensor flat = compute().detach().cpu().to(at::kDouble).flatten().contiguous();
    const std::span numbers(flat.const_data_ptr<double>(), flat.numel());
    return Json{{"seen", std::vector(numbers.begin(), numbers.end())}, {"tolerance", tolerance}};
  });
}

/// The parameters after three steps.
template <typename Optimizer = torch::optim::SGD, typename Module, typename Forward>
Tensor trained(Module module, const Forward& forward) {
  module->to(kGpu, at::kDouble);
  uint64_t seed = 0;
  for (const Tensor& each : module->parameters())
    each.detach().copy_(0.3 * drawn(each.sizes(), at::kDouble, ++seed));
  Optimizer optimizer(module->parameters(), 0.05);
  for (int step = 0; step < 3; ++step) {
    optimizer.zero_grad();
    (forward(module) - 1).square().mean().backward();
    optimizer.step();
  }
  return nn::utils::parameters_to_vector(module->parameters());
}

Tensor attention(at::ScalarType dtype) {
  const Tensor x = drawn({1, 2, 16, 32}, dtype).requires_grad_();
  const Tensor y = at::scaled_dot_product_attention(x, x, x, {}, 0, /*is_causal=*/true);
  y.sum().backward();
  return at::cat({y, x.grad()});
}

void observe_values() {
  values("an MLP under Adam", 1e-7, [] {
    return trained<torch::optim::Adam>(
        nn::Sequential(nn::Linear(8, 8), nn::GELU(), nn::LayerNorm(std::vector<int64_t>{8})),
        [](auto& net) { return net->forward(drawn({4, 8})); });
  });
  values("a convolution with batch norm", 1e-9, [] {
    return trained(nn::Sequential(nn::Conv2d(2, 4, 3), nn::BatchNorm2d(4), nn::MaxPool2d(2)),
                   [](auto& net) { return net->forward(drawn({3, 2, 8, 8})); });
  });
  values("an LSTM", 1e-9, [] {
    return trained(nn::LSTM(4, 6), [](auto& net) { return std::get<0>(net(drawn({5, 2, 4}))); });
  });
  values("a transformer layer", 1e-9, [] {
    return trained(nn::TransformerEncoderLayer(
                       nn::TransformerEncoderLayerOptions(8, 2).dim_feedforward(16).dropout(0)),
                   [](auto& net) { return net(drawn({5, 2, 8})); });
  });
  values("an embedding with cross entropy", 1e-9, [] {
    const Tensor ids = at::tensor({0, 3, 3, 1}, at::kLong).to(kGpu);
    return trained(nn::Embedding(4, 4),
                   [&](auto& net) { return at::cross_entropy_loss(net(ids), ids); });
  });
  values("fused attention in float32", 1e-3, [] { return attention(at::kFloat); });
  values("fused attention in bfloat16", 0.1, [] { return attention(at::kBFloat16); });
  values("a product in float32", 1e-4,
         [] { return drawn({8, 64}, at::kFloat).mm(drawn({64, 8}, at::kFloat)); });
  values("the sizes of autocast's dtypes", 0, [] {
    const ScopedAutocast autocast(at::kCUDA, at::kHalf);
    const Tensor product = drawn({4, 4}, at::kFloat).mm(drawn({4, 4}, at::kFloat));
    return at::tensor({product.element_size(), product.softmax(0).element_size(),
                       product.sum().element_size(), product.relu().element_size()});
  });
  values("sorting and scanning", 1e-12, [] { return std::get<0>(drawn({64}).sort()).cumsum(0); });
}

void error(const std::string& name, const std::function<void()>& action) {
  print("errors: " + name, [&]() -> Json {
    try {
      action();
    } catch (const c10::OutOfMemoryError&) {
      return {{"seen", "out of memory"}};
    } catch (const c10::Error& thrown) {
      return {{"seen", "throws"}, {"note", thrown.msg().substr(0, thrown.msg().find('\n'))}};
    }
    return {{"seen", "accepted"}};
  });
}

void observe_errors() {
  const Tensor x = drawn({2, 2});
  const Tensor on_cpu = x.cpu();
  const Tensor index = at::tensor({0, 1}, at::kLong);
  error("adding a CPU tensor", [&] { x + on_cpu; });
  error("adding a CPU scalar", [&] { x + on_cpu.sum(); });
  error("adding to a CPU scalar in place", [&] { on_cpu.sum().add_(x.sum()); });
  error("a product with a CPU tensor", [&] { x.mm(on_cpu); });
  error("concatenating a CPU tensor", [&] { at::cat({x, on_cpu}); });
  error("indexing with CPU indices", [&] { x.index({index}); });
  error("indexing a CPU tensor with GPU indices", [&] { on_cpu.index({index.to(kGpu)}); });
  error("index_select with CPU indices", [&] { x.index_select(0, index); });
  error("a product of two dtypes", [&] { x.mm(x.to(at::kFloat)); });
  error("a histogram", [&] { at::histogram(x.flatten(), 2); });
  error("the CPU's generator", [] { at::rand({1}, at::detail::createCPUGenerator(), kGpu); });
  error("pinning a GPU tensor", [&] { x.pin_memory(); });
  error("a pebibyte", [] { at::empty({int64_t{1} << 50}, at::dtype(at::kByte).device(kGpu)); });
  error("a GPU that does not exist", [] { at::ones({1}, at::Device(at::kCUDA, 63)); });
}

// Virtual GPUs do not round a request up to a block, so it is the requests that must agree.
void bytes(const std::string& name, const std::function<Tensor()>& make) {
  print("bytes: " + name, [&] {
    make();  // The libraries take their workspaces.
    const auto before = at::accelerator::getDeviceStats(0);
    const Tensor kept = make();
    const auto after = at::accelerator::getDeviceStats(0);
    const int64_t blocks = after.allocated_bytes[0].current - before.allocated_bytes[0].current;
    return Json{{"seen", after.requested_bytes[0].current - before.requested_bytes[0].current},
                {"note", std::to_string(blocks) + " in whole blocks"}};
  });
}

void observe_bytes() {
  const Tensor x = drawn({64, 256}, at::kFloat).requires_grad_();
  const Tensor heads = drawn({2, 4, 128, 64}, at::kBFloat16).requires_grad_();
  bytes("ten floats", [] { return at::empty({10}, kGpu); });
  bytes("an empty tensor", [] { return at::empty({0}, kGpu); });
  bytes("a view", [&] { return x.t().narrow(0, 0, 2); });
  bytes("a copy in float16", [&] { return x.to(at::kHalf); });
  bytes("what an MLP keeps for backward", [&] { return x.mm(x.t()).relu().mm(x).sum(); });
  bytes("what dropout keeps", [&] { return at::dropout(x, 0.5, /*train=*/true); });
  bytes("what layer norm keeps", [&] { return at::layer_norm(x, {256}); });
  bytes("what attention keeps",
        [&] { return at::scaled_dot_product_attention(heads, heads, heads); });
  bytes("a gradient", [&] { return torch::autograd::grad({x.square().sum()}, {x})[0]; });
}

/// Says whether an action makes the host wait for the GPU.
using WaitMeter = std::function<bool(const std::function<void()>&)>;

// The GPU gets a tenth of a second's work or more. Only a host that has waited finds that done.
bool waits_for_real(const std::function<void()>& action) {
  action();  // Loading a kernel and growing the allocator's pool may wait.
  const Tensor large = at::ones({8192, 8192}, kGpu);
  Tensor product = large.mm(large);
  torch::cuda::synchronize();
  for (int i = 0; i < 8; ++i) at::mm_out(product, large, large);
  c10::Event done(at::kCUDA);
  done.record(at::accelerator::getCurrentStream(0));
  action();
  const bool waited = done.query();
  torch::cuda::synchronize();
  return waited;
}

void observe_waits(const WaitMeter& meter) {
  const auto waits = [&](const std::string& name, const std::function<void()>& action) {
    print("waits: " + name, [&] { return Json{{"seen", meter(action) ? "waits" : "goes on"}}; });
  };
  const Tensor x = drawn({16}, at::kFloat);
  const Tensor mask = x > 0;
  const Tensor counts = mask.to(at::kLong);
  const Tensor pageable = x.cpu();
  const Tensor pinned = pageable.pin_memory();
  const Tensor weight = x.clone().requires_grad_();
  waits("arithmetic", [&] { (x * 2 + 1).sum(); });
  waits("a backward pass", [&] { weight.square().sum().backward(); });
  waits("item", [&] { x.sum().item(); });
  waits("equal", [&] { static_cast<void>(x.equal(x.clone())); });
  waits("a copy to the CPU", [&] { x.cpu(); });
  waits("a copy from the CPU", [&] { pageable.to(kGpu); });
  waits("a copy within the GPU", [&] { x.clone(); });
  waits("a non-blocking copy to pinned memory", [&] { pinned.copy_(x, /*non_blocking=*/true); });
  waits("a non-blocking copy from pinned memory", [&] { pinned.to(kGpu, /*non_blocking=*/true); });
  waits("nonzero", [&] { x.nonzero(); });
  waits("indexing with a mask", [&] { x.index({mask}); });
  waits("indexing with indices", [&] { x.index({counts}); });
  waits("masked_fill", [&] { x.masked_fill(mask, 0); });
  waits("unique", [&] { at::_unique2(counts); });
  waits("repeat_interleave", [&] { x.repeat_interleave(counts); });
  waits("synchronize", [] { torch::cuda::synchronize(); });
}

void observe(const char* kind, const WaitMeter& meter) {
  std::cout << Json{{"gpu", kind}} << '\n';
  observe_values();
  observe_bytes();
  observe_waits(meter);
  observe_errors();
}

void observe_virtual_gpu() {
  const auto process = std::make_shared<GpuProcess>(
      std::make_shared<GpuNode>(GpuNodeOptions{.gpus = 1}), GpuProcessOptions{});
  const ScopedGpuProcess scope(process);
  observe("virtual", [&](const std::function<void()>& action) {
    const int64_t before = process->host_synchronizations();
    action();
    return process->host_synchronizations() > before;
  });
}

}  // namespace
}  // namespace lockstep::test

int main() {
  using namespace lockstep::test;
  if (gpu_internal::register_virtual_gpus()) {
    observe_virtual_gpu();
  } else if (torch::cuda::is_available()) {
    observe("real", waits_for_real);
  } else {
    std::cout << Json{{"gpu", "none"}} << '\n';
  }
}
