#include "lockstep/mocks/gpu/internal/cuda_rules.h"

#include <algorithm>
#include <initializer_list>
#include <string_view>

#include <ATen/core/Tensor.h>

namespace lockstep::test::gpu_internal {
namespace {

using Arguments = std::span<const c10::IValue>;

/// Names cover their in-place form and all overloads.
bool is_one_of(const c10::FunctionSchema& schema, std::initializer_list<std::string_view> names) {
  constexpr std::string_view kNamespace = "aten::";
  std::string_view name = schema.name();
  if (!name.starts_with(kNamespace)) return false;
  name.remove_prefix(kNamespace.size());
  if (name.ends_with('_')) name.remove_suffix(1);
  return std::ranges::find(names, name) != names.end();
}

bool always(Arguments /*arguments*/) { return true; }

/// A mask becomes indices through `nonzero`.
bool indexes_with_mask(Arguments arguments) {
  return std::ranges::any_of(arguments[1].toListRef(), [](const c10::IValue& index) {
    if (!index.isTensor() || !index.toTensor().defined()) return false;
    const at::Tensor& tensor = index.toTensor();
    return tensor.is_cuda() && (tensor.dtype() == at::kBool || tensor.dtype() == at::kByte);
  });
}

/// Assigning one CPU value through a mask is a `masked_fill_`, which needs no indices.
bool assigns_through_mask(Arguments arguments) {
  const at::Tensor& values = arguments[2].toTensor();
  const bool accumulate = arguments[3].toBool();
  return indexes_with_mask(arguments) && (accumulate || !values.is_cpu());
}

bool lacks_output_size(Arguments arguments) { return arguments[1].isNone(); }

}  // namespace

bool exists_on_cuda(const c10::FunctionSchema& schema) {
  return !is_one_of(schema, {"histogram", "_histogramdd_bin_edges", "_histogramdd_from_bin_cts",
                             "_histogramdd_from_bin_tensors", "from_file"});
}

bool accepts_cpu_scalars(const c10::FunctionSchema& schema) {
  // Schemas do not say which kernels do. These refuse, and are the ones that training code meets.
  return !is_one_of(schema, {"_amp_foreach_non_finite_check_and_unscale", "_amp_update_scale",
                             "addbmm", "addmm", "addmv", "baddbmm", "gather", "index_add",
                             "index_select", "nll_loss_forward", "scatter", "scatter_add"});
}

bool accepts_cpu_tensors(const c10::FunctionSchema& schema, const c10::Argument& argument) {
  if (is_one_of(schema, {"index", "_index_put_impl"})) return argument.name() == "indices";
  if (is_one_of(schema, {"_ctc_loss", "_ctc_loss_backward"})) {
    return argument.name().ends_with("_lengths");
  }
  return false;
}

bool uses_blas(const c10::FunctionSchema& schema) {
  return is_one_of(schema, {"mm", "bmm", "addmm", "addbmm", "baddbmm", "addmv", "dot", "vdot",
                            "_addmm_activation"});
}

SynchronizationRule synchronization_rule(const c10::OperatorHandle& op) {
  const c10::FunctionSchema& schema = op.schema();
  if (is_one_of(schema, {"index"})) return indexes_with_mask;
  if (is_one_of(schema, {"_index_put_impl"})) return assigns_through_mask;
  if (is_one_of(schema, {"repeat_interleave"})) return lacks_output_size;
  const bool reads_values =
      op.hasTag(at::Tag::data_dependent_output) || op.hasTag(at::Tag::dynamic_output_shape) ||
      is_one_of(schema, {"_unique", "_unique2", "unique_consecutive", "unique_dim",
                         "unique_dim_consecutive", "masked_select", "nonzero"});
  return reads_values ? always : nullptr;
}

}  // namespace lockstep::test::gpu_internal
