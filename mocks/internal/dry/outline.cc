#include "lockstep/mocks/internal/dry/outline.h"

#include <set>

#include <ATen/ATen.h>

#include "lockstep/mocks/gpu/internal/cuda_rules.h"
#include "lockstep/mocks/gpu/internal/replace_tensors.h"
#include "lockstep/mocks/internal/dry/shape_rules.h"

namespace lockstep::test::internal {
namespace {

using gpu_internal::for_each_tensor;
using torch::jit::Stack;
using Names = std::set<std::string_view>;

Stack on_meta(std::span<const c10::IValue> arguments) {
  Stack stack(arguments.begin(), arguments.end());
  for (c10::IValue& each : stack) {
    if (each.isDevice() && each.toDevice().is_cuda()) each = c10::Device(c10::kMeta);
    if (each.isGenerator()) each = {};
    gpu_internal::replace_tensors(each, [](const at::Tensor& tensor) {
      if (!tensor.defined() || !tensor.is_cuda()) return tensor;
      return at::empty_strided(tensor.sizes(), tensor.strides(),
                               at::device(at::kMeta).dtype(tensor.dtype()));
    });
  }
  return stack;
}

/// Puts the results of a functional form into the `out` arguments, if there are any.
Stack through_outs(const c10::FunctionSchema& schema, const Stack& arguments, Stack results) {
  auto result = results.begin();
  for (size_t i = 0; i < arguments.size(); ++i) {
    if (!schema.arguments()[i].is_out()) continue;
    const at::Tensor& out = arguments[i].toTensor();
    const at::Tensor wanted = result->toTensor();
    if (out.sizes() != wanted.sizes())
      out.resize_(wanted.sizes()).as_strided_(wanted.sizes(), wanted.strides());
    *result++ = out;
  }
  return results;
}

bool only_changes_values(const c10::FunctionSchema& schema) {
  return schema.returns().empty() ||
         (schema.name().ends_with('_') && schema.returns().size() == 1 && schema.is_mutable());
}

Stack results_of(const c10::OperatorHandle& op, const Stack& arguments) {
  const c10::FunctionSchema& schema = op.schema();
  if (const ShapeRule rule = shape_rule_for(op.operator_name()))
    return through_outs(schema, arguments, rule(arguments));
  if (!op.hasKernelForDispatchKey(c10::DispatchKey::Meta)) {
    if (only_changes_values(schema))
      return {arguments.begin(), arguments.begin() + std::ssize(schema.returns())};
    if (is_element_wise(op) && schema.returns().size() == 1)
      return through_outs(schema, arguments, {element_wise_result(op, arguments)});
    TORCH_CHECK_NOT_IMPLEMENTED(
        op.hasKernelForDispatchKey(c10::DispatchKey::CompositeExplicitAutograd) ||
            op.hasKernelForDispatchKey(c10::DispatchKey::CompositeExplicitAutogradNonFunctional),
        "It has no shape function.");
  }
  Stack stack = arguments;
  op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::Meta), &stack);
  return stack;
}

double elements(const c10::IValue& value) { return static_cast<double>(value.toTensor().numel()); }

const c10::IValue& named(const c10::FunctionSchema& schema, const Stack& arguments,
                         const char* name) {
  return arguments[schema.argumentIndexWithName(name).value()];
}

KernelWork product(const c10::IValue& factor, double flops) {
  return {KernelWork::Kind::kProduct, static_cast<uint8_t>(factor.toTensor().itemsize()), flops,
          flops};
}

KernelWork attention(const c10::FunctionSchema& schema, const Stack& arguments) {
  const at::Tensor& query = named(schema, arguments, "query").toTensor();
  const at::Tensor& value = named(schema, arguments, "value").toTensor();
  const double forward = 2 * static_cast<double>(query.size(0) * query.size(1) * query.size(2)) *
                         static_cast<double>(value.size(2) * (query.size(3) + value.size(3)));
  const bool is_backward = schema.name().ends_with("backward");
  // The backward pass computes the scores again, and a causal kernel skips half of them.
  const double share = named(schema, arguments, "is_causal").toBool() ? 0.5 : 1;
  return {KernelWork::Kind::kAttention, static_cast<uint8_t>(query.itemsize()),
          forward * share * (is_backward ? 2.5 : 1), forward * (is_backward ? 2 : 1)};
}

KernelWork convolution(const c10::FunctionSchema& schema, const Stack& arguments,
                       const Stack& results) {
  const bool is_backward = schema.name().ends_with("backward");
  const c10::IValue& weight = named(schema, arguments, "weight");
  const c10::IValue& positions = named(schema, arguments, "transposed").toBool()
                                     ? named(schema, arguments, "input")
                                     : (is_backward ? arguments : results).front();
  const int passes =
      is_backward ? int{results[0].toTensor().defined()} + int{results[1].toTensor().defined()} : 1;
  return product(weight, 2 * passes * elements(positions) * elements(weight) /
                             static_cast<double>(weight.toTensor().size(0)));
}

KernelWork arithmetic_of(const c10::OperatorHandle& op, const Stack& arguments,
                         const Stack& results) {
  const c10::FunctionSchema& schema = op.schema();
  const std::string_view name = plain_name_of(op.operator_name());
  if (name.starts_with("_scaled_dot_product")) return attention(schema, arguments);
  if (name == "convolution" || name == "_convolution" || name == "convolution_backward")
    return convolution(schema, arguments, results);
  if (!gpu_internal::uses_blas(schema)) return {};
  const size_t left = name.find("add") == std::string_view::npos ? 0 : 1;
  const at::Tensor& right = arguments[left + 1].toTensor();
  const auto columns = static_cast<double>(right.dim() > 1 ? right.size(-1) : 1);
  return product(arguments[left], 2 * elements(arguments[left]) * columns);
}

bool is_fusable(const c10::OperatorHandle& op) {
  static const Names kAlongRows{"_log_softmax",
                                "_log_softmax_backward_data",
                                "_softmax",
                                "_softmax_backward_data",
                                "_assert_async",
                                "_fused_rms_norm",
                                "_fused_rms_norm_backward",
                                "max",
                                "all",
                                "amax",
                                "any",
                                "arange",
                                "bernoulli",
                                "cat",
                                "fill",
                                "gather",
                                "linalg_vector_norm",
                                "masked_fill",
                                "mean",
                                "mse_loss",
                                "mse_loss_backward",
                                "native_dropout",
                                "native_layer_norm",
                                "native_layer_norm_backward",
                                "nll_loss_backward",
                                "nll_loss_forward",
                                "norm",
                                "scatter",
                                "scatter_add",
                                "sum",
                                "tril",
                                "triu",
                                "var",
                                "var_mean",
                                "zero"};
  return is_element_wise(op) || kAlongRows.contains(plain_name_of(op.operator_name()));
}

/// Some operators read or write only the places that an index picks, and some only write.
void count_traffic(const c10::OperatorHandle& op, const Stack& arguments, CallOutline& outline) {
  static const Names kPicking{"gather", "index", "index_select", "nll_loss_forward"};
  static const Names kOverwriting{"bernoulli", "fill", "normal", "random", "uniform", "zero"};
  const c10::FunctionSchema& schema = op.schema();
  const std::string_view name = plain_name_of(op.operator_name());
  int64_t result_bytes = 0;
  for (const c10::IValue& result : outline.results)
    for_each_tensor(result, [&](const at::Tensor& each) { result_bytes += distinct_bytes(each); });

  for (size_t i = 0; i < arguments.size(); ++i) {
    const c10::AliasInfo* alias = schema.arguments()[i].alias_info();
    const bool is_written = alias != nullptr && alias->isWrite();
    const bool is_read = !schema.arguments()[i].is_out() &&
                         (is_written ? !kOverwriting.contains(name) : alias == nullptr) &&
                         !(name == "nll_loss_backward" && i == 1);
    for_each_tensor(arguments[i], [&](const at::Tensor& each) {
      int64_t bytes = distinct_bytes(each);
      if (i == 0 && kPicking.contains(name)) bytes = std::min(bytes, result_bytes);
      if (i == 0 && name.starts_with("scatter") && is_written && arguments[2].isTensor())
        bytes = std::min(bytes, arguments[2].toTensor().numel() * each.element_size());
      outline.tensors.push_back({each, is_read ? bytes : 0, is_written ? bytes : 0, is_written});
    });
  }
}

}  // namespace

int64_t distinct_bytes(const at::Tensor& tensor) {
  if (!tensor.defined() || tensor.numel() == 0) return 0;
  auto bytes = static_cast<int64_t>(tensor.itemsize());
  for (int64_t dim = 0; dim < tensor.dim(); ++dim)
    bytes *= tensor.stride(dim) == 0 ? 1 : tensor.size(dim);
  return bytes;
}

CallOutline outline_of(const c10::OperatorHandle& op, std::span<const c10::IValue> arguments) {
  const c10::impl::ForceDispatchKeyGuard plain(
      c10::default_included_set,
      c10::autograd_dispatch_keyset_with_ADInplaceOrView | c10::autocast_dispatch_keyset);
  const Stack stand_ins = on_meta(arguments);
  CallOutline outline{.results = results_of(op, stand_ins),
                      .is_fusable = is_fusable(op),
                      .uses_blas = gpu_internal::uses_blas(op.schema())};
  outline.work = arithmetic_of(op, stand_ins, outline.results);
  count_traffic(op, stand_ins, outline);
  return outline;
}

}  // namespace lockstep::test::internal
