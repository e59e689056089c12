// Runs CPU code on behalf of one operator call on a virtual GPU.
//
//   CpuCall call("aten::relu");
//   return call.adopt(call.lend(self).relu());
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include <ATen/core/Tensor.h>
#include <c10/core/impl/LocalDispatchKeySet.h>
#include <c10/util/SmallVector.h>

#include "lockstep/mocks/gpu/internal/process.h"

namespace lockstep::test::gpu_internal {

/// Lends the arguments to the CPU, checks that their devices agree, and adopts the results. While
/// it lives, operators on this thread bypass autograd and autocast, which have seen the call
/// already.
class CpuCall {
 public:
  enum class Access {
    kView,  ///< Only its sizes and its address matter.
    kRead,
    kWrite,
    kResize,  ///< Written to and perhaps enlarged, as an `out=` argument is.
  };

  /// `name` is the operator's, for errors and findings, and must outlive the process.
  explicit CpuCall(std::string_view name) : name_(name) {}
  CpuCall(const CpuCall&) = delete;
  CpuCall& operator=(const CpuCall&) = delete;
  ~CpuCall();

  /// A CPU tensor over the same memory, once its values are there. Throws if the call has seen
  /// another device.
  at::Tensor lend(at::Tensor tensor, Access access = Access::kRead);
  /// An undefined tensor stands for an absent one.
  at::Tensor lend_optional(const std::optional<at::Tensor>& tensor) {
    return tensor ? lend(*tensor) : at::Tensor();
  }

  /// Chooses the GPU of a call that has no GPU argument. Throws if the call has seen another.
  void run_on(Context& context);
  Context& context() const;

  /// Gives the written arguments the sizes and storage that the CPU code gave their loans.
  void write_back();

  /// The GPU tensor for a result: an argument, a view of one, or the result's own memory.
  at::Tensor adopt(at::Tensor result);

 private:
  struct Loan {
    at::Tensor gpu;
    at::Tensor cpu;
    const c10::StorageImpl* host;  ///< What `cpu` was over when it was lent.
    Access access;
  };

  struct SparseLoan {
    at::Tensor gpu;
    at::Tensor cpu;
    bool is_written;
  };

  at::Tensor lend_sparse(at::Tensor tensor, Access access);
  void adopt_parts(const at::Tensor& cpu, const at::Tensor& gpu);
  void note(const at::Tensor& gpu, bool writes) const;
  c10::Storage written(c10::Storage gpu) const;
  Loan& loan_for(at::Tensor tensor);
  const Loan* loan_behind(const at::Tensor& cpu) const;
  c10::Storage gpu_storage_for(const at::Tensor& cpu) const;
  [[noreturn]] void refuse_devices(c10::Device first, c10::Device second) const;

  std::string_view name_;
  c10::impl::ExcludeDispatchKeyGuard bypass_{c10::autograd_dispatch_keyset_with_ADInplaceOrView |
                                             c10::autocast_dispatch_keyset};
  Unwatched unwatched_;
  Context* context_ = nullptr;
  std::optional<c10::Device> other_device_;  ///< Of an argument that is not on a GPU.
  c10::SmallVector<Loan, 8> loans_;
  std::vector<SparseLoan> sparse_loans_;
};

/// A cheap CPU tensor over a GPU tensor's memory, for use below autograd only.
at::Tensor host_view(const at::Tensor& gpu);

/// Throws unless one process owns both, since no process can read another's GPU memory.
void check_same_process(std::string_view name, const Context& first, const Context& second);

}  // namespace lockstep::test::gpu_internal
