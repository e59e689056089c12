// How the checks read a tensor, wherever it lies, without running an operator on a GPU.
#pragma once

#include <bit>
#include <cstdint>
#include <string>
#include <string_view>

#include <ATen/core/Tensor.h>
#include <torch/ordered_dict.h>

namespace lockstep::test::internal {

using Parameters = torch::OrderedDict<std::string, at::Tensor>;

bool is_readable(const at::Tensor& tensor);
/// It is readable, and does not stand in for values that other ranks hold.
bool has_values(const at::Tensor& tensor);

/// The values of a readable tensor, contiguous and on the CPU. The functions below take only such.
at::Tensor on_host(const at::Tensor& tensor);

inline std::string_view bytes_of(const at::Tensor& host) {
  return {static_cast<const char*>(host.const_data_ptr()), host.nbytes()};
}
bool is_finite(const at::Tensor& host);
bool is_zero(const at::Tensor& host);
/// Whether all its elements are the same.
bool is_uniform(const at::Tensor& host);

inline uint64_t mix(uint64_t digest, uint64_t word) {
  return std::rotl((digest ^ word) * 0x9e3779b97f4a7c15U, 29) + 1;
}
uint64_t digest_of(std::string_view bytes, uint64_t digest = 0);

}  // namespace lockstep::test::internal
