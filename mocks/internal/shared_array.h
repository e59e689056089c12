// Atomic numbers that a process shares with its later forks.
#pragma once

#include <sys/mman.h>

#include <algorithm>
#include <atomic>
#include <memory>
#include <new>

namespace lockstep::test::internal {

template <typename T>
using SharedArray = std::shared_ptr<std::atomic<T>[]>;

template <typename T>
SharedArray<T> make_shared_array(size_t count, T value) {
  static_assert(std::atomic<T>::is_always_lock_free, "A lock would not be shared.");
  const size_t bytes = std::max<size_t>(count, 1) * sizeof(std::atomic<T>);
  void* memory = ::mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  if (memory == MAP_FAILED) throw std::bad_alloc();
  auto* const first = static_cast<std::atomic<T>*>(memory);
  std::uninitialized_fill_n(first, count, value);
  return {first, [bytes](std::atomic<T>* array) { ::munmap(array, bytes); }};
}

}  // namespace lockstep::test::internal
