// What a process's tensors cost it on one GPU.

#include <c10/core/Allocator.h>
#include <c10/util/Exception.h>
#include <fmt/format.h>
#include <torch/csrc/autograd/graph_task.h>

#include "lockstep/mocks/gpu/internal/process.h"

namespace lockstep::test::gpu_internal {
namespace {

void raise_to(std::atomic<int64_t>& peak, int64_t value) {
  int64_t known = peak.load(std::memory_order_relaxed);
  while (known < value && !peak.compare_exchange_weak(known, value)) {
  }
}

int64_t share_of(const Node& node, double fraction) {
  return static_cast<int64_t>(fraction * static_cast<double>(node.memory_bytes()));
}

}  // namespace

bool Context::has_room_for(int64_t bytes) const {
  return bytes <= free_bytes() &&
         bytes <= share_of(process_.node(), memory_fraction_) - reserved_bytes_;
}

void Context::reserve(int64_t bytes, int64_t asked_for) {
  using c10::CachingAllocator::format_size;
  Node& node = process_.node();
  const auto held = [&] {
    if (reserved_bytes_ == allocated_bytes_) return format_size(reserved_bytes_);
    return fmt::format("{} ({} of it in tensors)", format_size(reserved_bytes_),
                       format_size(allocated_bytes_));
  };
  if (process_.dry_run() != nullptr) {
    raise_to(peak_taken_bytes_, outside_bytes_ + reserved_bytes_ + bytes);
  } else {
    const int64_t allowed = share_of(node, memory_fraction_);
    TORCH_CHECK_WITH(
        OutOfMemoryError,
        memory_fraction_ >= 1 || bytes <= std::max<int64_t>(allowed - reserved_bytes_, 0),
        fmt::format("CUDA out of memory. Tried to allocate {} on {}. This process holds {}, and "
                    "set_per_process_memory_fraction allows it {}.",
                    format_size(asked_for), describe(), held(), format_size(allowed)));
    TORCH_CHECK_WITH(
        OutOfMemoryError, node.try_take(physical_, bytes),
        fmt::format("CUDA out of memory. Tried to allocate {} on {}. Of its {}, this process holds "
                    "{}, other processes hold {}, and {} is free.",
                    format_size(asked_for), describe(), format_size(node.memory_bytes()), held(),
                    format_size(node.used_bytes(physical_) - reserved_bytes_),
                    format_size(free_bytes())));
  }
  raise_to(peak_reserved_bytes_, reserved_bytes_ += bytes);
}

void Context::unreserve(int64_t bytes) {
  reserved_bytes_ -= bytes;
  if (process_.dry_run() == nullptr) process_.node().give_back(physical_, bytes);
}

Charge Context::take_block(int64_t bytes, const Stream& stream) {
  if (bytes == 0) return {};
  const std::scoped_lock lock(cache_mutex_);
  if (const std::optional<Charge> cached = cache_.take(bytes, &stream)) return *cached;
  const int64_t segment = BlockCache::segment_for(bytes);
  if (!has_room_for(segment)) empty_cache();
  reserve(segment, bytes);
  cache_.add_segment_for(bytes, &stream);
  return *cache_.take(bytes, &stream);
}

Charge Context::charge(int64_t bytes, const Stream& stream) {
  Charge taken{bytes};
  if (process_.node().allocator().caching) {
    taken = take_block(bytes, stream);
  } else {
    reserve(bytes, bytes);
  }
  const int64_t held = allocated_bytes_ += taken.bytes;
  raise_to(peak_bytes_, held);
  raise_to(recent_peak_bytes_, held);
  return taken;
}

void Context::grow(Charge& held, int64_t bytes, const Stream& stream) {
  if (process_.node().allocator().caching)
    return refund(std::exchange(held, charge(bytes, stream)));
  held.bytes += charge(bytes - held.bytes, stream).bytes;
}

void Context::refund(const Charge& held) {
  if (held.bytes == 0) return;
  allocated_bytes_ -= held.bytes;
  if (!process_.node().allocator().caching) return unreserve(held.bytes);
  const std::scoped_lock lock(cache_mutex_);
  cache_.give_back(held);
}

// cuBLAS has a handle for each thread, and a real GPU's backward passes have a thread of their own.
void Context::use_blas() {
  const GpuAllocator& allocator = process_.node().allocator();
  if (!allocator.caching) return;
  const Stream& stream = current_stream();
  const std::pair user(&stream, torch::autograd::get_current_graph_task_id() >= 0);
  const std::scoped_lock lock(cache_mutex_);
  if (workspaces_.contains(user)) return;
  charge(allocator.workspace_bytes, stream);
  workspaces_.insert(user);
}

void Context::empty_cache() {
  const std::scoped_lock lock(cache_mutex_);
  unreserve(cache_.drop_free_segments());
}

void Context::take_outside(int64_t bytes) {
  if (!has_room_for(bytes)) empty_cache();
  outside_bytes_ += bytes;
  raise_to(peak_taken_bytes_, outside_bytes_ + reserved_bytes_);
}

int64_t Context::free_bytes() const {
  const Node& node = process_.node();
  return node.memory_bytes() - (process_.dry_run() != nullptr ? outside_bytes_ + reserved_bytes_
                                                              : node.used_bytes(physical_));
}

}  // namespace lockstep::test::gpu_internal
