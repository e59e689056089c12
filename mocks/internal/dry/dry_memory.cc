#include "lockstep/mocks/internal/dry/dry_memory.h"

#include <ATen/ATen.h>
#include <c10/core/CPUAllocator.h>

#include "lockstep/mocks/gpu/internal/memory.h"

namespace lockstep::test::internal {

using gpu_internal::Context;

/// What a storage holds at one time: either in memory, or still to be computed from its sources.
struct DryMemory::Contents {
  Contents(std::shared_ptr<DryMemory> owner, Context& on, int64_t size, Holding kind)
      : memory(std::move(owner)), gpu(on), bytes(size), holding(kind) {}
  Contents(const Contents&) = delete;
  Contents& operator=(const Contents&) = delete;
  ~Contents() {
    if (!charge) return;
    gpu.refund(*charge);
    memory->ledger.close(line);
  }

  std::shared_ptr<DryMemory> memory;
  Context& gpu;
  int64_t bytes;
  Holding holding;
  std::optional<gpu_internal::Charge> charge;
  MemoryLedger::Line line = 0;

  std::vector<ContentsPtr> sources;
  bool in_a_storage = true;
  bool is_of_forward = false;
  int64_t unwritten_bytes = 0;  ///< That have been computed, and are not in memory.
  int64_t search = 0;           ///< The last that has come here.

  // What one fused kernel has moved so far.
  int64_t fusion = 0;
  int64_t read_bytes = 0;
  int64_t written_bytes = 0;

  void enter(int64_t number) {
    if (std::exchange(fusion, number) != number) read_bytes = written_bytes = 0;
  }
};

struct DryMemory::Buffer {
  ContentsPtr contents;
  c10::Storage values;
};

DryMemory::Buffer* DryMemory::buffer_of(const at::Tensor& tensor) {
  if (!tensor.defined() || !tensor.has_storage()) return nullptr;
  return tensor.storage().data_ptr().cast_context<Buffer>(&delete_buffer);
}

void DryMemory::delete_buffer(void* buffer) {
  const std::unique_ptr<Buffer> owned(static_cast<Buffer*>(buffer));
  owned->contents->in_a_storage = false;
}

Holding DryMemory::holding_of_phase() {
  const StepPhase phase = recorder.phase();
  return phase == StepPhase::kSetup       ? Holding::kWeights
         : phase == StepPhase::kOptimizer ? Holding::kBuffers
                                          : Holding::kActivations;
}

c10::DataPtr DryMemory::allocate(Context& gpu, size_t bytes) {
  constexpr size_t kMostBytes = size_t{64} << 50;  // So that no sum of bytes overflows.
  TORCH_CHECK(bytes + gpu.allocated_bytes() <= kMostBytes,
              "A GPU would need over 64 PiB, which is more than an estimate counts.");
  auto contents = std::make_shared<Contents>(shared_from_this(), gpu, bytes, holding_of_phase());
  if (!fuses_) charge(*contents);
  // NOLINTNEXTLINE(performance-no-int-to-ptr): LibTorch tells storages apart by their addresses.
  void* address = bytes > 0 ? reinterpret_cast<void*>(next_address_) : nullptr;
  next_address_ += (bytes / 512 + 1) * 512;
  return {address, new Buffer{std::move(contents)}, &delete_buffer, gpu.device()};
}

void DryMemory::charge(Contents& contents) {
  contents.charge = contents.gpu.charge(contents.bytes, contents.gpu.current_stream());
  contents.line = ledger.open(contents.gpu, contents.charge->bytes, contents.holding);
  ledger.note_peak(contents.gpu, recorder.phase(), operator_name_);
  contents.sources.clear();
}

void DryMemory::use_blas(Context& gpu) {
  gpu.use_blas();
  ledger.note_peak(gpu, recorder.phase(), operator_name_);
}

void DryMemory::run(Context& gpu, const KernelWork& work, bool is_fusable,
                    std::span<const Use> uses) {
  if (!fuses_ || !is_fusable) {
    // Its inputs are finished before its results take memory.
    for (const bool is_input : {true, false}) {
      for (const Use& use : uses) {
        if ((use.read_bytes > 0) == is_input) materialize(*use.tensor);
      }
      end_fusion();
    }
    recorder.add(gpu.current_stream(),
                 {.name = operator_name_, .work = work, .allocated_bytes = gpu.allocated_bytes()});
    return;
  }
  fuse_on(gpu);
  std::vector<ContentsPtr> inputs;
  for (const Use& use : uses) {
    const Buffer* buffer = buffer_of(*use.tensor);
    if (buffer == nullptr || use.read_bytes == 0) continue;
    count_read(*inputs.emplace_back(buffer->contents), use.read_bytes);
  }
  for (const Use& use : uses) {
    Buffer* buffer = buffer_of(*use.tensor);
    if (buffer == nullptr || use.written_bytes == 0) continue;
    Contents& old = *buffer->contents;
    if (old.charge) {
      count_write(old, use.written_bytes);
      continue;
    }
    // Others may have been computed from the old contents, which therefore stay as they are.
    const auto next = std::make_shared<Contents>(old.memory, old.gpu, old.bytes, old.holding);
    next->sources = inputs;
    if (use.written_bytes < old.bytes) next->sources.push_back(buffer->contents);
    next->unwritten_bytes = std::min(old.unwritten_bytes + use.written_bytes, old.bytes);
    next->is_of_forward = c10::GradMode::is_enabled();
    next->enter(fusions_);
    old.in_a_storage = false;
    fusion_->results.emplace_back(buffer->contents = next);
  }
}

void DryMemory::fuse_on(Context& gpu) {
  gpu_internal::Stream& stream = gpu.current_stream();
  if (fusion_ && fusion_->stream == &stream) return;
  end_fusion();
  ++fusions_;
  fusion_ = Fusion{&gpu, &stream, recorder.add(stream, TapedKernel{.name = "fused"})};
}

void DryMemory::count_read(Contents& contents, int64_t bytes) {
  const bool is_at_hand = contents.fusion == fusions_;
  contents.enter(fusions_);
  if (contents.charge) {
    bytes = std::min(bytes, contents.bytes - contents.read_bytes);
    contents.read_bytes += bytes;
    fusion_->bytes += bytes;
  } else if (!is_at_hand) {
    for (const ContentsPtr& source : contents.sources) count_read(*source, source->bytes);
  }
}

void DryMemory::count_write(Contents& contents, int64_t bytes) {
  contents.enter(fusions_);
  bytes = std::min(bytes, contents.bytes - contents.written_bytes);
  contents.written_bytes += bytes;
  fusion_->bytes += bytes;
}

std::vector<DryMemory::ContentsPtr> DryMemory::sources_of(const Contents& contents) {
  ++searches_;
  std::vector<ContentsPtr> found;
  for (std::vector<const Contents*> open{&contents}; !open.empty();) {
    const Contents* next = open.back();
    open.pop_back();
    for (const ContentsPtr& source : next->sources) {
      if (std::exchange(source->search, searches_) == searches_) continue;
      source->charge ? found.push_back(source) : open.push_back(source.get());
    }
  }
  return found;
}

void DryMemory::materialize(const at::Tensor& tensor) {
  const Buffer* buffer = buffer_of(tensor);
  if (buffer == nullptr || buffer->contents->charge) return;
  Contents& contents = *buffer->contents;
  if (contents.unwritten_bytes == 0) return charge(contents);
  fuse_on(contents.gpu);
  count_read(contents, contents.bytes);
  count_write(contents, contents.unwritten_bytes);
  contents.is_of_forward = false;
  // After those before it, which it would otherwise free the sources of too early.
  fusion_->results.emplace_back(buffer->contents);
  contents.unwritten_bytes = 0;
}

void DryMemory::end_fusion() {
  if (!fusion_) return;
  for (const std::weak_ptr<Contents>& each : fusion_->results) {
    const ContentsPtr result = each.lock();
    if (!result || !result->in_a_storage || result->charge) continue;
    if (result->is_of_forward) {
      result->sources = sources_of(*result);
      int64_t kept = 0;
      for (const ContentsPtr& source : result->sources) kept += source->bytes;
      // The margin is for scales and statistics.
      if (kept <= result->bytes + result->bytes / 4) continue;
    }
    count_write(*result, result->unwritten_bytes);
    charge(*result);
  }
  if (fusion_->kernel) {
    TapedKernel& kernel = recorder.kernel(*fusion_->kernel);
    kernel.work.bytes = static_cast<double>(fusion_->bytes);
    kernel.allocated_bytes = fusion_->gpu->allocated_bytes();
  }
  fusion_.reset();
}

void DryMemory::classify(const at::Tensor& tensor, Holding holding) {
  const Buffer* buffer = buffer_of(tensor);
  if (buffer == nullptr) return;
  if (buffer->contents->holding == Holding::kWeights && holding != Holding::kGradients) return;
  buffer->contents->holding = holding;
  if (buffer->contents->charge) ledger.reclassify(buffer->contents->line, holding);
}

at::Tensor DryMemory::values_of(const at::Tensor& tensor) {
  if (!tensor.is_cuda()) return tensor;
  const Buffer* buffer = buffer_of(tensor);
  if (buffer == nullptr || !buffer->values) return {};
  return gpu_internal::tensor_over(buffer->values, tensor);
}

void DryMemory::set_values(const at::Tensor& tensor, const at::Tensor& values) {
  constexpr size_t kMostBytes = 64 << 10;
  Buffer* buffer = buffer_of(tensor);
  if (buffer == nullptr) return;
  const size_t bytes = tensor.storage().nbytes();
  if (!values.defined() || bytes > kMostBytes) return void(buffer->values = {});
  if (!buffer->values) {
    if (tensor.nbytes() != bytes || !tensor.is_non_overlapping_and_dense()) return;
    buffer->values = c10::Storage(c10::Storage::use_byte_size_t(), bytes, c10::GetCPUAllocator());
  }
  const at::NoGradGuard no_grad;
  values_of(tensor).copy_(values);
}

}  // namespace lockstep::test::internal
