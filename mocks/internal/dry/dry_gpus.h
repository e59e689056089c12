// Runs one process's GPU tensors without values: they have shapes and take memory, and each kernel
// is only noted on a tape.
//
//   DryGpus dry(process, {});
//   const auto product = at::empty({1 << 20, 1 << 20}, at::kCUDA).square();
#pragma once

#include <set>
#include <unordered_map>

#include "lockstep/mocks/gpu/virtual_gpus.h"
#include "lockstep/mocks/internal/dry/dry_memory.h"
#include "lockstep/mocks/internal/dry/outline.h"

namespace lockstep::test::internal {

struct DryOptions {
  bool fuses = false;
  int64_t context_bytes = 0;  ///< What the first use of each GPU takes.
};

class DryGpus final : public gpu_internal::DryRun {
 public:
  /// `process` must have no tensors yet.
  DryGpus(const GpuProcess& process, const DryOptions& options);
  DryGpus(const DryGpus&) = delete;
  DryGpus& operator=(const DryGpus&) = delete;
  ~DryGpus() override { process_.set_dry_run(nullptr); }

  gpu_internal::Process& process() const { return process_; }
  DryMemory& memory() const { return *memory_; }
  /// The places in the program that have read a value, and so got a 0.
  const std::set<std::string>& readers() const { return readers_; }
  /// From now on nothing is copied. For a job's end, where weights would go back to the host.
  void close() { closed_ = true; }

 private:
  using Tensors = c10::SmallVector<at::Tensor, 8>;
  using Signature = std::vector<int64_t>;
  struct Hash {
    size_t operator()(const Signature& signature) const;
  };

  c10::DataPtr allocate(gpu_internal::Context& gpu, size_t bytes) override;
  /// Throws c10::NotImplementedError, with the operator and the place in the program, if it has no
  /// shape function or the shapes depend on values.
  void run(const c10::OperatorHandle& op, torch::jit::Stack& stack) override;
  void copy(const at::Tensor& to, const at::Tensor& from, bool non_blocking) override;
  void on_wait(const gpu_internal::Stream& stream, const gpu_internal::Mark& mark) override;
  void on_synchronize(const gpu_internal::Mark& mark) override;

  void sign(const c10::IValue& value, Tensors& tensors);
  const CallOutline* find_outline(const c10::OperatorHandle& op,
                                  std::span<const c10::IValue> arguments,
                                  gpu_internal::Context& gpu);
  c10::IValue read_number(const c10::OperatorHandle& op, std::span<const c10::IValue> arguments);
  at::Tensor realize(const at::Tensor& result, const CallOutline& outline, const Tensors& tensors,
                     gpu_internal::Context& gpu, Tensors& made);
  void note_reader();

  gpu_internal::Process& process_;
  std::shared_ptr<DryMemory> memory_;
  int64_t context_bytes_;
  Signature signature_;
  /// Only calls that the host need not wait for, which is nearly all.
  std::unordered_map<Signature, CallOutline, Hash> outlines_;
  std::set<std::string> readers_;
  bool closed_ = false;
};

}  // namespace lockstep::test::internal
