#include "lockstep/mocks/gpu/internal/memory.h"

#include <sys/mman.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <functional>
#include <iterator>
#include <map>
#include <memory>
#include <mutex>
#include <utility>

#include <c10/core/CPUAllocator.h>
#include <c10/core/CachingDeviceAllocator.h>
#include <c10/util/error.h>

namespace lockstep::test::gpu_internal {
namespace {

/// The context of a GPU storage's DataPtr: a charge, and the bytes that it pays for.
struct Allocation {
  Allocation(Context& owner, int64_t charged_bytes)
      : process(owner.process().shared_from_this()),
        context(owner),
        bytes(charged_bytes),
        home(owner.current_stream()) {
    context.touch();
    charge = context.charge(bytes, home);
    process->races().note_allocation(history, bytes, home);
  }
  Allocation(const Allocation&) = delete;
  Allocation& operator=(const Allocation&) = delete;
  ~Allocation() {
    context.refund(charge);
    process->races().note_free(history, bytes, home, recorded);
  }

  std::shared_ptr<Process> process;  ///< Keeps `context` alive.
  Context& context;
  int64_t bytes;
  Charge charge;
  c10::Storage host;
  Stream& home;                   ///< On which it was allocated.
  std::vector<Stream*> recorded;  ///< By record_stream.
  History history;
};

void free_allocation(void* allocation) { delete static_cast<Allocation*>(allocation); }

/// Null for memory that the program itself declared to be on a GPU, as at::from_blob can.
Allocation* allocation_of(const c10::Storage& gpu) {
  return gpu.data_ptr().cast_context<Allocation>(&free_allocation);
}

c10::DataPtr data_ptr_of(Allocation* allocation) {
  return {allocation->host.mutable_data(), allocation, &free_allocation,
          allocation->context.device()};
}

void follow_host_storage(const c10::Storage& gpu) {
  gpu.set_data_ptr_noswap(
      data_ptr_of(static_cast<Allocation*>(gpu.mutable_data_ptr().release_context())));
}

/// Large blocks reserve no host memory, so that a test can fill an 80 GiB GPU on a small machine as
/// long as it writes to little of it. All start as zeros, so that a run that reads them repeats.
c10::DataPtr allocate_on_host(size_t bytes) {
  constexpr size_t kLargeBytes = size_t{4} << 20;
  if (bytes < kLargeBytes) {
    c10::DataPtr block = c10::GetCPUAllocator()->allocate(bytes);
    if (bytes > 0) std::memset(block.get(), 0, bytes);
    return block;
  }
  void* data = mmap(nullptr, bytes, PROT_READ | PROT_WRITE,
                    MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  TORCH_CHECK(data != MAP_FAILED, "The host cannot map ", bytes,
              " bytes for a virtual GPU: ", c10::utils::str_error(errno));
  return c10::InefficientStdFunctionContext::makeDataPtr(
      data, [bytes](void* block) { munmap(block, bytes); }, c10::kCPU);
}

class DeviceAllocator final : public c10::DeviceAllocator {
 public:
  c10::DataPtr allocate(size_t bytes) override {
    Context& context = visible_context();
    if (DryRun* dry = context.process().dry_run()) return dry->allocate(context, bytes);
    auto allocation = std::make_unique<Allocation>(context, static_cast<int64_t>(bytes));
    allocation->host = c10::Storage(c10::Storage::use_byte_size_t(), bytes, allocate_on_host(bytes),
                                    c10::GetCPUAllocator(), /*resizable=*/false);
    return data_ptr_of(allocation.release());
  }

  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }

  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(c10::DeviceIndex index) override {
    const Context& context = visible_context(index);
    const c10::CachingAllocator::Stat bytes = {.current = context.allocated_bytes(),
                                               .peak = context.recent_peak_bytes()};
    constexpr auto kAll = static_cast<size_t>(c10::CachingAllocator::StatType::AGGREGATE);
    c10::CachingDeviceAllocator::DeviceStats stats;
    stats.allocated_bytes[kAll] = stats.reserved_bytes[kAll] = bytes;
    if (context.process().node().allocator().caching)
      stats.reserved_bytes[kAll] = {context.reserved_bytes(), context.peak_reserved_bytes()};
    stats.active_bytes[kAll] = stats.requested_bytes[kAll] = bytes;
    return stats;
  }

  std::pair<size_t, size_t> getMemoryInfo(c10::DeviceIndex index) override {
    const Context& context = visible_context(index);
    return {context.free_bytes(), context.process().node().memory_bytes()};
  }

  void resetPeakStats(c10::DeviceIndex index) override {
    visible_context(index).reset_recent_peak();
  }

  void recordStream(const c10::DataPtr& data, c10::Stream stream) override {
    record_stream(data, stream);
  }

  void emptyCache(c10::MempoolId_t /*pool*/) override {
    const Process* process = current_process();
    if (process == nullptr) return;
    for (const auto& context : process->known_contexts()) context->empty_cache();
  }

  bool initialized() override { return true; }
  void resetAccumulatedStats(c10::DeviceIndex /*index*/) override {}
};

/// Ordinary host memory that remembers being pinned.
class PinnedAllocator final : public c10::Allocator {
 public:
  static PinnedAllocator& instance() {
    static auto* const allocator = new PinnedAllocator;  // Static tensors are freed after exit.
    return *allocator;
  }

  c10::DataPtr allocate(size_t bytes) override {
    c10::DataPtr block = allocate_on_host(bytes);
    void* data = block.get();
    if (data == nullptr) return block;
    const std::scoped_lock lock(mutex_);
    blocks_.emplace(data, Block{std::move(block), static_cast<const char*>(data) + bytes});
    return {data, data, &release, c10::kCPU};
  }

  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }

  bool contains(const void* data) {
    const std::scoped_lock lock(mutex_);
    const auto next = blocks_.upper_bound(data);
    return next != blocks_.begin() && std::less<>()(data, std::prev(next)->second.end);
  }

 private:
  struct Block {
    c10::DataPtr owner;
    const void* end;
  };

  static void release(void* data) {
    const std::scoped_lock lock(instance().mutex_);
    instance().blocks_.erase(data);
  }

  std::mutex mutex_;
  std::map<const void*, Block> blocks_;
};

}  // namespace

c10::Allocator* device_allocator() {
  static auto* const allocator = new DeviceAllocator;
  return allocator;
}

c10::Allocator* pinned_allocator() { return &PinnedAllocator::instance(); }

bool is_pinned(const void* data) { return PinnedAllocator::instance().contains(data); }

Context& context_of(const c10::Storage& gpu) {
  if (const Allocation* allocation = allocation_of(gpu)) return allocation->context;
  Context& context = visible_context(gpu.device().index());
  context.touch();
  return context;
}

void note_access(const c10::Storage& gpu, Access access) {
  Allocation* allocation = allocation_of(gpu);
  if (allocation == nullptr) return;
  if (access.stream == nullptr) access.stream = &allocation->context.current_stream();
  allocation->process->races().note(allocation->history, std::move(access));
}

Mark unwritten(const at::Tensor& gpu) {
  const Allocation* allocation = allocation_of(gpu.storage());
  if (allocation == nullptr) return {};
  return allocation->process->races().unwritten(allocation->history, Region(gpu));
}

void record_stream(const c10::DataPtr& data, Stream& stream) {
  auto* allocation = data.cast_context<Allocation>(&free_allocation);
  if (allocation == nullptr) return;
  const auto lock = allocation->process->order().lock();
  if (std::ranges::count(allocation->recorded, &stream) == 0)
    allocation->recorded.push_back(&stream);
}

void record_stream(const c10::DataPtr& data, c10::Stream stream) {
  if (const auto* allocation = data.cast_context<Allocation>(&free_allocation))
    record_stream(data, allocation->process->order().stream(stream.device_index(), stream.id()));
}

c10::Storage host_storage(const c10::Storage& gpu) {
  if (const Allocation* allocation = allocation_of(gpu)) return allocation->host;
  return {c10::Storage::use_byte_size_t(), gpu.nbytes(),
          c10::InefficientStdFunctionContext::makeDataPtr(
              gpu.mutable_data(), [owner = gpu](void* /*data*/) {}, c10::kCPU)};
}

c10::Storage adopt_storage(c10::Storage host, Context& context) {
  const size_t bytes = host.nbytes();
  // at::_efficientzerotensor has a size but no memory.
  auto allocation = std::make_unique<Allocation>(context, host.data() ? bytes : 0);
  host.unsafeGetStorageImpl()->set_allocator(c10::GetCPUAllocator());
  host.unsafeGetStorageImpl()->set_resizable(false);
  allocation->host = std::move(host);
  return {c10::Storage::use_byte_size_t(), bytes, data_ptr_of(allocation.release()),
          device_allocator(), /*resizable=*/true};
}

bool move_to_host_storage(const c10::Storage& gpu, c10::Storage host) {
  Allocation* allocation = allocation_of(gpu);
  if (allocation == nullptr) return false;
  Process& process = *allocation->process;
  const Region all(static_cast<int64_t>(gpu.nbytes()));
  process.order().hold(process.races().unwritten(allocation->history, all));
  std::memcpy(host.mutable_data(), gpu.data(), gpu.nbytes());
  allocation->host = std::move(host);
  follow_host_storage(gpu);
  return true;
}

void allow_growth(const c10::Storage& gpu) {
  if (const Allocation* allocation = allocation_of(gpu)) {
    allocation->host.unsafeGetStorageImpl()->set_resizable(gpu.resizable());
  }
}

void stop_growth(const c10::Storage& gpu) {
  Allocation* allocation = allocation_of(gpu);
  if (allocation == nullptr) return;
  allocation->host.unsafeGetStorageImpl()->set_resizable(false);
  if (allocation->host.data() == gpu.data()) return;
  allocation->host.set_nbytes(static_cast<size_t>(allocation->bytes));
  follow_host_storage(gpu);
}

void charge_growth(const c10::Storage& gpu) {
  Allocation* allocation = allocation_of(gpu);
  if (allocation == nullptr) return;
  const auto bytes = static_cast<int64_t>(allocation->host.nbytes());
  if (bytes <= allocation->bytes) return;
  allocation->context.grow(allocation->charge, bytes, allocation->home);
  allocation->bytes = bytes;
  gpu.set_nbytes(static_cast<size_t>(bytes));
}

at::Tensor tensor_over(c10::Storage storage, const at::Tensor& like) {
  const c10::DispatchKeySet backend(storage.device_type() == c10::kCPU ? c10::DispatchKey::CPU
                                                                       : c10::DispatchKey::CUDA);
  at::Tensor tensor = at::detail::make_tensor<c10::TensorImpl>(
      std::move(storage), backend | (like.key_set() & kLazyValueKeys), like.dtype());
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(like.sizes(), like.strides(),
                                                      like.storage_offset());
  return tensor;
}

}  // namespace lockstep::test::gpu_internal
