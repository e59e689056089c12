// Keeps the CPU's large blocks for reuse, as CUDA's allocator does.
//
// Each step takes and frees the gradients' memory, and sharding a unit's worth several times for
// each unit. glibc cannot put an aligned block into the hole that one of its size has left, so its
// heap would grow with every step, and up to a third of the time would go on page faults.
#pragma once

namespace lockstep::internal {

/// While any of these lives, on any thread. What is kept and what is in use stay within 1.25 times
/// the most that has been in use, and what is kept goes back with the last.
class ScopedBlockReuse {
 public:
  ScopedBlockReuse();
  ScopedBlockReuse(const ScopedBlockReuse&) = delete;
  ScopedBlockReuse& operator=(const ScopedBlockReuse&) = delete;
  ~ScopedBlockReuse();
};

}  // namespace lockstep::internal
