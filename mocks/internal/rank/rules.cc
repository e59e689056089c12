#include "lockstep/mocks/internal/rank/rules.h"

#include <array>

#include <torch/version.h>

namespace lockstep::test::internal {
namespace {

using Op = c10d::ReduceOp::RedOpType;

bool is_bitwise(Op op) { return op == Op::BAND || op == Op::BOR || op == Op::BXOR; }

bool is_exotic_integer(at::ScalarType dtype) {
  return dtype == at::kShort || c10::isBarebonesUnsignedType(dtype);
}

void enforce_nccl(const Call& call, const at::Tensor& tensor) {
  const std::string_view name = to_string(call.operation);
  TORCH_CHECK_VALUE(tensor.is_cuda(), "NCCL takes only CUDA tensors, but ", name, " got one on ",
                    tensor.device(), ".");
  TORCH_CHECK_VALUE(is_transfer(call.operation)
                        ? tensor.is_non_overlapping_and_dense()
                        : tensor.is_contiguous(tensor.suggest_memory_format()),
                    "NCCL takes only contiguous tensors, but ", name, " got strides ",
                    tensor.strides(), " for sizes ", tensor.sizes(), ".");
  const at::ScalarType dtype = tensor.scalar_type();
  TORCH_CHECK_TYPE(!is_exotic_integer(dtype), "NCCL has no ", describe_dtype(dtype), ".");
  TORCH_CHECK_VALUE(call.operation != Operation::kRecv || call.root >= 0,
                    "NCCL cannot receive from any source. Name the sender.");
  TORCH_CHECK_TYPE(!tensor.is_complex() || !(is_transfer(call.operation) ||
                                             call.operation == Operation::kReduceScatter),
                   "NCCL takes no complex tensors in ", name, ". Pass view_as_real of it.");
  if (!call.reduces()) return;
  const Op op = call.reduce_operator;
  TORCH_CHECK_VALUE(!is_bitwise(op), "NCCL cannot reduce by ", to_string(call.reduce_operator),
                    ".");
  TORCH_CHECK_TYPE(op != Op::AVG || dtype != at::kBool, "NCCL cannot reduce bool by AVG.");
  TORCH_CHECK_TYPE(
      op != Op::PREMUL_SUM || dtype != at::kBFloat16,
      "NCCL takes bfloat16 in a PREMUL_SUM, but PyTorch hands it the factor as a float32, which it "
      "misreads: 0.5 gives zeros. Scale the tensor first, or use AVG.");
  TORCH_CHECK_TYPE(
      op != Op::PREMUL_SUM || dtype == at::kHalf || dtype == at::kFloat || dtype == at::kDouble,
      "NCCL reduces only float16, float32 and float64 by PREMUL_SUM.");
}

void enforce_gloo(const Call& call, const at::Tensor& tensor) {
  if (is_transfer(call.operation)) {
    TORCH_CHECK_VALUE(tensor.is_cpu(), "Gloo sends and receives only CPU tensors, but got one on ",
                      tensor.device(), ".");
    TORCH_CHECK_VALUE(tensor.is_contiguous(), "Gloo sends and receives only contiguous tensors.");
    return;
  }
  const at::ScalarType dtype = tensor.scalar_type();
  TORCH_CHECK_TYPE(!is_exotic_integer(dtype), "Gloo has no ", describe_dtype(dtype), ".");
  if (call.operation == Operation::kAllToAll && !call.cut_from_one) {
    constexpr bool kTakesLists = TORCH_VERSION_MINOR >= 12;
    TORCH_CHECK(kTakesLists, "Gloo has no alltoall of lists. Use alltoall_base.");
    TORCH_CHECK_VALUE(tensor.sizes() == call.share().sizes(),
                      "Gloo's alltoall of lists takes tensors of one shape. Use alltoall_base.");
  }
  if (!call.reduces()) return;
  const Op op = call.reduce_operator;
  TORCH_CHECK_VALUE(op != Op::PREMUL_SUM, "Gloo cannot reduce by PREMUL_SUM.");
  const bool integral = at::isIntegralType(dtype, /*includeBool=*/true);
  TORCH_CHECK_TYPE(op != Op::AVG || !integral, "Gloo cannot reduce ", describe_dtype(dtype),
                   " by AVG.");
  TORCH_CHECK_TYPE(!is_bitwise(op) || integral, "Gloo reduces only integers by ",
                   to_string(call.reduce_operator), ".");
}

/// What the backend asks of the side that has a part for each rank.
void enforce_on_whole(Rules rules, const Call& call) {
  if (call.whole().empty()) return;
  const at::Tensor share = call.share();
  const std::string_view name = to_string(call.operation);
  const bool is_all_gather = call.operation == Operation::kAllGather;
  TORCH_CHECK_TYPE(!is_all_gather || !share.is_complex(),
                   "No backend takes complex tensors in all_gather. Pass view_as_real of it.");
  if (!call.flat) {
    TORCH_CHECK_VALUE(!is_all_gather || !call.is_coalesced || rules == Rules::kGloo,
                      "NCCL has no allgather_coalesced. Use allgather_into_tensor_coalesced.");
    TORCH_CHECK_VALUE((rules == Rules::kNccl && call.root < 0) || !call.is_uneven(),
                      "Expected every tensor in the list of ", name, " to be ", share.dtype(),
                      share.sizes(),
                      ". Only NCCL's all_gather and reduce_scatter take unequal parts.");
    return;
  }
  const at::Tensor& whole = call.whole().front();
  TORCH_CHECK_VALUE(
      rules == Rules::kNccl || (share.dim() > 0 && whole.dim() == share.dim() &&
                                whole.sizes().slice(1) == share.sizes().slice(1)),
      "Gloo's flat ", name, " joins the ranks' parts along their first dimension, so a part of ",
      share.sizes(), " does not fit a whole of ", whole.sizes(), ". Pass view(-1) of both.");
}

}  // namespace

void enforce(Rules rules, const Call& call) {
  const at::Tensor share = call.share();
  enforce_on_whole(rules, call);
  for (const auto* side : {&call.inputs, &call.outputs}) {
    for (const at::Tensor& tensor : *side) {
      TORCH_CHECK_VALUE(tensor.layout() == at::kStrided, "The simulator takes only dense tensors.");
      TORCH_CHECK_VALUE(tensor.device() == share.device() && tensor.dtype() == share.dtype(),
                        "The tensors of one collective must share a device and a dtype, but got ",
                        share.dtype(), " on ", share.device(), " and ", tensor.dtype(), " on ",
                        tensor.device(), ".");
      rules == Rules::kNccl ? enforce_nccl(call, tensor) : enforce_gloo(call, tensor);
    }
  }
  TORCH_CHECK_TYPE(!call.reduces() || !share.is_complex() ||
                       c10d::isComplexViewAsRealAllowed(call.reduce_operator),
                   "Complex tensors cannot be reduced by ", to_string(call.reduce_operator), ".");
}

std::string_view to_string(const c10d::ReduceOp& reduce_operator) {
  constexpr std::array<std::string_view, 9> kNames = {"SUM",  "AVG", "PRODUCT", "MIN",       "MAX",
                                                      "BAND", "BOR", "BXOR",    "PREMUL_SUM"};
  return kNames.at(reduce_operator.op_);
}

}  // namespace lockstep::test::internal
