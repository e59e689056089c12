#include "lockstep/mocks/internal/rank/layout.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

namespace lockstep::test::internal {
namespace {

at::Tensor adjacent_elements(const at::Tensor& tensor) {
  return tensor.detach().as_strided({tensor.numel()}, {1});
}

}  // namespace

std::optional<Warning> view_as_backend_does(Rules rules, const CallSummary& summary, Call& call) {
  const at::Tensor share = call.share();
  const bool as_memory =
      rules == Rules::kNccl || (call.is_in_place() && !call.is_coalesced && share.is_cpu());
  if (!as_memory || !share.defined()) return std::nullopt;

  std::optional<Warning> warning;
  if (!share.is_non_overlapping_and_dense()) {
    const std::string site = describe_site(summary);
    const std::string cause = fmt::format(
        "Gloo takes the tensor of {}{} for {} adjacent elements, but its sizes [{}] have strides "
        "[{}].",
        to_string(call.operation), site.empty() ? "" : " at " + site, share.numel(),
        fmt::join(share.sizes(), ","), fmt::join(share.strides(), ","));
    TORCH_CHECK_VALUE(
        (share.storage_offset() + share.numel()) * share.itemsize() <= share.storage().nbytes(),
        cause, " It would write past the tensor's memory. Pass a contiguous copy.");
    warning = {"strided_collective",
               cause +
                   " It gives wrong values and overwrites the elements in between. Pass a "
                   "contiguous copy, and copy the result back."};
  }
  for (auto* side : {&call.inputs, &call.outputs}) {
    for (at::Tensor& tensor : *side) {
      if (!tensor.is_contiguous()) tensor = adjacent_elements(tensor);
    }
  }
  return warning;
}

}  // namespace lockstep::test::internal
