// What the tests of virtual GPUs share.
#pragma once

#include <memory>
#include <string>

#include <ATen/ATen.h>
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "lockstep/mocks/gpu/virtual_gpus.h"

namespace lockstep::test {

inline const c10::Device kCpu(c10::kCPU);
/// Not the current device, so that a tensor that lands on the default one shows.
inline const c10::Device kGpu(c10::kCUDA, 3);

/// Runs a test in a process that sees four GPUs, and checks that it frees all their memory.
class OnFourGpus : public ::testing::Test {
 protected:
  void TearDown() override { EXPECT_EQ(process->allocated_bytes(), 0); }

  const std::shared_ptr<GpuProcess> process = std::make_shared<GpuProcess>(
      std::make_shared<GpuNode>(GpuNodeOptions{.gpus = 4}), GpuProcessOptions{});
  const ScopedGpuProcess scope{process};
};

template <typename Exception = c10::Error>
auto ThrowsWith(const std::string& text) {
  return ::testing::ThrowsMessage<Exception>(::testing::HasSubstr(text));
}

/// Passes if `actual` is on kGpu with the dtype, shape and values of `expected`, a CPU tensor.
inline ::testing::AssertionResult MatchesCpu(const at::Tensor& actual, const at::Tensor& expected,
                                             double tolerance = 0) {
  if (actual.device() != kGpu) return ::testing::AssertionFailure() << "on " << actual.device();
  if (actual.dtype() == expected.dtype() && actual.sizes() == expected.sizes() &&
      at::allclose(actual.cpu(), expected, tolerance, tolerance, /*equal_nan=*/true)) {
    return ::testing::AssertionSuccess();
  }
  return ::testing::AssertionFailure() << "got\n"
                                       << actual.cpu() << "\nbut the CPU has\n"
                                       << expected;
}

}  // namespace lockstep::test
