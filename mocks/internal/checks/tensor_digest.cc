#include "lockstep/mocks/internal/checks/tensor_digest.h"

#include <cmath>
#include <cstring>
#include <limits>
#include <span>

#include <ATen/ATen.h>
#include <ATen/record_function.h>

#include "lockstep/framework/strategies/internal/placeholder.h"
#include "lockstep/mocks/gpu/virtual_gpus.h"

namespace lockstep::test::internal {
namespace {

/// A look by the checks is no access of the program's, and must not count as a race.
using NoAccess = at::DisableRecordFunctionGuard;

// Without an early exit, so that it is vectorized.
template <typename T>
bool all_finite(const at::Tensor& host) {
  int others = 0;
  for (const T value : std::span(static_cast<const T*>(host.const_data_ptr()), host.numel()))
    others |= static_cast<int>(!(std::abs(value) <= std::numeric_limits<T>::max()));
  return others == 0;
}

}  // namespace

bool is_readable(const at::Tensor& tensor) {
  if (!tensor.defined() || tensor.layout() != at::kStrided || tensor.is_meta()) return false;
  if (tensor.unsafeGetTensorImpl()->is_python_dispatch()) return false;  // It wraps others.
  // Hand-made sharding frees a parameter's memory, and keeps its shape.
  return tensor.numel() == 0 || (tensor.has_storage() && tensor.storage().nbytes() > 0);
}

bool has_values(const at::Tensor& tensor) {
  return is_readable(tensor) && !lockstep::internal::is_placeholder(tensor);
}

at::Tensor on_host(const at::Tensor& tensor) {
  if (tensor.is_contiguous()) return tensor.is_cpu() ? tensor : cpu_alias(tensor);  // No operator.
  const NoAccess only_looks;
  return cpu_alias(tensor).contiguous();
}

bool is_finite(const at::Tensor& host) {
  if (host.scalar_type() == at::kFloat) return all_finite<float>(host);
  if (host.scalar_type() == at::kDouble) return all_finite<double>(host);
  const NoAccess only_looks;
  return !host.is_floating_point() || all_finite<float>(host.detach().to(at::kFloat));
}

bool is_zero(const at::Tensor& host) {
  const NoAccess only_looks;
  return !host.detach().any().item<bool>();
}

bool is_uniform(const at::Tensor& host) {
  const std::string_view bytes = bytes_of(host);
  return bytes.empty() || bytes.starts_with(bytes.substr(host.itemsize()));
}

// A word at a time, since every parameter goes through this at every step.
uint64_t digest_of(std::string_view bytes, uint64_t digest) {
  for (size_t at = 0; at < bytes.size(); at += sizeof digest) {
    uint64_t word = 0;
    if (bytes.size() - at >= sizeof word) {
      std::memcpy(&word, &bytes[at], sizeof word);
    } else {
      bytes.copy(reinterpret_cast<char*>(&word), sizeof word, at);
    }
    digest = mix(digest, word);
  }
  return digest;
}

}  // namespace lockstep::test::internal
