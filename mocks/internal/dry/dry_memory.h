// The storages of a dry run, and the traffic that kernels cause in them.
//
// With fusion, neighbouring element-wise operators form one kernel, which reads each input once.
// What they compute takes no memory, and is not written, unless it outlives that kernel. Even then
// the forward pass keeps only what a tensor was computed from, if that is no larger, as a compiler
// does when it leaves cheap work to the backward pass.
#pragma once

#include <memory>
#include <span>

#include "lockstep/mocks/internal/dry/ledger.h"
#include "lockstep/mocks/internal/dry/tape_recorder.h"

namespace lockstep::test::internal {

/// Storages may outlive their run, so they share this.
class DryMemory : public std::enable_shared_from_this<DryMemory> {
 public:
  /// One kernel's use of one tensor.
  struct Use {
    const at::Tensor* tensor;
    int64_t read_bytes = 0;
    int64_t written_bytes = 0;
  };

  DryMemory(std::shared_ptr<gpu_internal::Process> process, bool fuses)
      : process_(std::move(process)), fuses_(fuses) {}

  /// It points at no memory.
  c10::DataPtr allocate(gpu_internal::Context& gpu, size_t bytes);

  /// For naming the peak.
  void begin_operator(std::string_view name) { operator_name_ = name; }
  /// Puts a kernel on the current stream, or adds it to the fused one that is under way.
  void run(gpu_internal::Context& gpu, const KernelWork& work, bool is_fusable,
           std::span<const Use> uses);
  void end_fusion();
  /// Gives it its memory, if fusion has put that off.
  void materialize(const at::Tensor& tensor);
  void use_blas(gpu_internal::Context& gpu);

  /// What was made while setting up counts as weights, unless it turns out to hold gradients.
  void classify(const at::Tensor& tensor, Holding holding);
  /// A small storage keeps what the host has put there, until a kernel writes to it. This is a CPU
  /// tensor over those values, or an undefined one.
  static at::Tensor values_of(const at::Tensor& tensor);
  /// Without `values`, it has none from now on.
  static void set_values(const at::Tensor& tensor, const at::Tensor& values);

  MemoryLedger ledger;
  TapeRecorder recorder;

 private:
  struct Contents;
  struct Buffer;
  using ContentsPtr = std::shared_ptr<Contents>;
  struct Fusion {
    gpu_internal::Context* gpu = nullptr;
    const gpu_internal::Stream* stream = nullptr;
    std::optional<size_t> kernel;
    int64_t bytes = 0;
    std::vector<std::weak_ptr<Contents>> results;
  };

  static Buffer* buffer_of(const at::Tensor& tensor);
  static void delete_buffer(void* buffer);
  Holding holding_of_phase();
  void charge(Contents& contents);
  void fuse_on(gpu_internal::Context& gpu);
  void count_read(Contents& contents, int64_t bytes);
  void count_write(Contents& contents, int64_t bytes);
  std::vector<ContentsPtr> sources_of(const Contents& contents);

  std::shared_ptr<gpu_internal::Process> process_;
  bool fuses_;
  std::string_view operator_name_;
  uintptr_t next_address_ = uintptr_t{1} << 60U;  ///< Where no process has memory.
  std::optional<Fusion> fusion_;
  int64_t fusions_ = 0;
  int64_t searches_ = 0;
};

}  // namespace lockstep::test::internal
