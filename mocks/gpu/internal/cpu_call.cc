#include "lockstep/mocks/gpu/internal/cpu_call.h"

#include <algorithm>
#include <utility>

#include <ATen/SparseTensorImpl.h>
#include <c10/core/CPUAllocator.h>
#include <fmt/format.h>
#include <torch/version.h>
#if TORCH_VERSION_MINOR < 13  // Which dropped named tensors.
#include <ATen/core/NamedTensor.h>
#endif

#include "lockstep/mocks/gpu/internal/memory.h"

namespace lockstep::test::gpu_internal {
namespace {

void copy_geometry(const c10::TensorImpl& from, c10::TensorImpl& to) {
  if (to.sizes() != from.sizes() || to.strides() != from.strides() ||
      to.storage_offset() != from.storage_offset()) {
    to.set_sizes_and_strides(from.sizes(), from.strides(), from.storage_offset());
  }
  if (to.is_conj() != from.is_conj()) to._set_conj(from.is_conj());
  if (to.is_neg() != from.is_neg()) to._set_neg(from.is_neg());
}

at::SparseTensorImpl& parts_of(const at::Tensor& sparse) {
  return static_cast<at::SparseTensorImpl&>(*sparse.unsafeGetTensorImpl());
}

/// Makes `to` a sparse tensor as `from` is, but of other indices and values.
void assemble(const at::Tensor& to, const at::Tensor& from, const at::Tensor& indices,
              const at::Tensor& values) {
  const at::SparseTensorImpl& model = parts_of(from);
  at::SparseTensorImpl& parts = parts_of(to);
  const bool may_change = parts.allow_tensor_metadata_change();
  parts.set_allow_tensor_metadata_change(true);
  parts.raw_resize_(model.sparse_dim(), model.dense_dim(), model.sizes());
  parts.set_indices_and_values_unsafe(indices, values);
  parts.set_coalesced(model.coalesced());
  parts.set_allow_tensor_metadata_change(may_change);
}

}  // namespace

at::Tensor host_view(const at::Tensor& gpu) {
  const c10::TensorImpl& source = *gpu.unsafeGetTensorImpl();
  // This constructor spares the version counter and the autograd keys.
  at::Tensor cpu = at::detail::make_tensor<c10::TensorImpl>(
      c10::TensorImpl::VIEW, host_storage(source.storage()),
      c10::DispatchKeySet(c10::DispatchKey::CPU) | (source.key_set() & kLazyValueKeys),
      source.dtype());
  cpu.unsafeGetTensorImpl()->set_sizes_and_strides(source.sizes(), source.strides(),
                                                   source.storage_offset());
#if TORCH_VERSION_MINOR < 13
  if (gpu.has_names()) at::internal_set_names_inplace(cpu, gpu.names());
#endif
  return cpu;
}

void check_same_process(std::string_view name, const Context& first, const Context& second) {
  TORCH_CHECK(&first.process() == &second.process(),
              fmt::format("{} was given tensors of two different processes, on {} and {}. Ranks "
                          "cannot share GPU tensors through globals or captured variables.",
                          name, first.describe(), second.describe()));
}

CpuCall::~CpuCall() {
  for (const Loan& loan : loans_) {
    if (loan.access == Access::kResize) stop_growth(loan.gpu.storage());
  }
}

at::Tensor CpuCall::lend(at::Tensor tensor, Access access) {
  if (!tensor.defined()) return tensor;
  if (!tensor.is_cuda()) {
    if (context_ != nullptr) refuse_devices(context_->device(), tensor.device());
    other_device_ = tensor.device();
    return tensor;
  }
  if (tensor.is_sparse()) return lend_sparse(std::move(tensor), access);
  run_on(context_of(tensor.storage()));
  if (access != Access::kView) note(tensor, access != Access::kRead);
  Loan& loan = loan_for(std::move(tensor));
  loan.access = std::max(loan.access, access);
  if (access == Access::kResize) allow_growth(loan.gpu.storage());
  return loan.cpu;
}

/// Sparse kernels resize and replace the parts as they like, so they write to copies.
at::Tensor CpuCall::lend_sparse(at::Tensor tensor, Access access) {
  const bool writes = access == Access::kWrite || access == Access::kResize;
  const auto is_same = [&](const SparseLoan& loan) {
    return loan.gpu.is_same(tensor) && (loan.is_written || !writes);
  };
  if (const auto loan = std::ranges::find_if(sparse_loans_, is_same); loan != sparse_loans_.end())
    return loan->cpu;
  const at::Tensor indices = lend(parts_of(tensor).indices());
  const at::Tensor values =
      lend(parts_of(tensor).values(), writes ? Access::kWrite : Access::kRead);
  at::Tensor cpu = at::detail::make_tensor<at::SparseTensorImpl>(
      c10::DispatchKeySet(c10::DispatchKey::SparseCPU), tensor.dtype());
  assemble(cpu, tensor, writes ? indices.clone() : indices, writes ? values.clone() : values);
  return sparse_loans_.emplace_back(SparseLoan{std::move(tensor), std::move(cpu), writes}).cpu;
}

void CpuCall::adopt_parts(const at::Tensor& cpu, const at::Tensor& gpu) {
  at::Tensor values = parts_of(cpu).values();
  const at::Tensor own = parts_of(gpu).values();
  // Views of the values, as `_values()` gives, must see what is done to them in place.
  if (own.numel() > 0 && own.sizes() == values.sizes() && own.is_non_overlapping_and_dense()) {
    host_view(own).copy_(values);
    values = own;
  } else {
    values = adopt(values);
  }
  assemble(gpu, cpu, adopt(parts_of(cpu).indices()), values);
}

void CpuCall::note(const at::Tensor& gpu, bool writes) const {
  note_access(gpu.storage(), {.region = Region(gpu), .writes = writes, .name = name_});
}

c10::Storage CpuCall::written(c10::Storage gpu) const {
  note_access(
      gpu, {.region = Region(static_cast<int64_t>(gpu.nbytes())), .writes = true, .name = name_});
  return gpu;
}

CpuCall::Loan& CpuCall::loan_for(at::Tensor tensor) {
  // Kernels notice an output that is also an input by identity. The bound keeps long lists linear.
  constexpr size_t kSearched = 16;
  for (size_t i = 0; i < std::min(loans_.size(), kSearched); ++i) {
    if (loans_[i].gpu.is_same(tensor)) return loans_[i];
  }
  at::Tensor cpu = host_view(tensor);
  const c10::StorageImpl* host = cpu.storage().unsafeGetStorageImpl();
  return loans_.emplace_back(Loan{std::move(tensor), std::move(cpu), host, Access::kRead});
}

void CpuCall::run_on(Context& context) {
  if (context_ == &context) return;
  if (other_device_) refuse_devices(*other_device_, context.device());
  if (context_ != nullptr) {
    check_same_process(name_, *context_, context);
    refuse_devices(context_->device(), context.device());
  }
  context_ = &context;
}

Context& CpuCall::context() const {
  // Only a generator can bring a call here without naming a GPU.
  TORCH_CHECK(context_ != nullptr,
              "Expected a 'cpu' device type for generator but found 'cuda' (in ", name_, ")");
  return *context_;
}

void CpuCall::refuse_devices(c10::Device first, c10::Device second) const {
  C10_THROW_ERROR(Error, fmt::format("Expected all tensors to be on the same device, but found at "
                                     "least two devices, {} and {}! (in {})",
                                     first.str(), second.str(), name_));
}

void CpuCall::write_back() {
  for (Loan& loan : loans_) {
    if (loan.access == Access::kRead) continue;
    const bool resizes = loan.access == Access::kResize;
    if (resizes) {
      charge_growth(loan.gpu.storage());
      stop_growth(loan.gpu.storage());
      loan.access = Access::kWrite;
    }
    c10::TensorImpl& gpu = *loan.gpu.unsafeGetTensorImpl();
    if (loan.cpu.storage().unsafeGetStorageImpl() != loan.host) {
      gpu.set_storage_keep_dtype(gpu_storage_for(loan.cpu));
      loan.host = loan.cpu.storage().unsafeGetStorageImpl();
    }
    copy_geometry(*loan.cpu.unsafeGetTensorImpl(), gpu);
    if (resizes) note(loan.gpu, /*writes=*/true);
  }
  for (const SparseLoan& loan : sparse_loans_) {
    if (loan.is_written) adopt_parts(loan.cpu, loan.gpu);
  }
}

const CpuCall::Loan* CpuCall::loan_behind(const at::Tensor& cpu) const {
  const auto* loan = std::ranges::find(loans_, cpu.storage().unsafeGetStorageImpl(), &Loan::host);
  return loan == loans_.end() ? nullptr : loan;
}

/// Copies only memory that something else on the CPU can still reach.
c10::Storage CpuCall::gpu_storage_for(const at::Tensor& cpu) const {
  if (const Loan* loan = loan_behind(cpu)) return loan->gpu.storage();
  const c10::Storage& host = cpu.storage();
  if (cpu.use_count() == 1 && host.use_count() == 1) return written(adopt_storage(host, context()));
  return written(adopt_storage({c10::Storage::use_byte_size_t(), host.nbytes(),
                                c10::GetCPUAllocator()->clone(host.data(), host.nbytes())},
                               context()));
}

at::Tensor CpuCall::adopt(at::Tensor result) {
  if (!result.defined()) return result;
  for (const Loan& loan : loans_) {
    if (loan.cpu.is_same(result)) return loan.gpu;
  }
  if (result.is_sparse()) {
    for (const SparseLoan& loan : sparse_loans_) {
      if (loan.cpu.is_same(result)) return loan.gpu;
    }
    const ScopedBinding binding(context());
    const at::Tensor gpu = at::detail::make_tensor<at::SparseTensorImpl>(
        c10::DispatchKeySet(c10::DispatchKey::SparseCUDA), result.dtype());
    adopt_parts(result, gpu);
    return gpu;
  }
  TORCH_CHECK_NOT_IMPLEMENTED(
      result.is_cpu() && result.layout() == c10::kStrided && !result.is_quantized() &&
          !result.is_nested(),
      name_,
      " cannot run on a virtual GPU, which holds only dense and sparse COO tensors: its result "
      "would be a ",
      result.toString());

  c10::Storage storage = gpu_storage_for(result);
  c10::TensorImpl& impl = *result.unsafeGetTensorImpl();
  if (result.use_count() > 1 || impl.autograd_meta() != nullptr ||
      !impl.allow_tensor_metadata_change() || loan_behind(result) != nullptr) {
    return tensor_over(std::move(storage), result);
  }
  impl.set_storage_keep_dtype(std::move(storage));
  impl._change_backend_component_keys(context().device());
  return result;
}

}  // namespace lockstep::test::gpu_internal
