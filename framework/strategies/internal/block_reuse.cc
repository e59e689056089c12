#include "lockstep/framework/strategies/internal/block_reuse.h"

#include <sys/mman.h>

#include <atomic>
#include <csignal>
#include <list>
#include <mutex>
#include <unordered_map>

#include <c10/core/CPUAllocator.h>

namespace lockstep::internal {
namespace {

/// Also holds signals back, since the simulator's watchdog parks a thread for good with one.
class Lock {
 public:
  explicit Lock(std::mutex& mutex) : mutex_(mutex) {
    sigset_t all;
    ::sigfillset(&all);
    ::pthread_sigmask(SIG_BLOCK, &all, &blocked_before_);
    mutex_.lock();
  }
  Lock(const Lock&) = delete;
  Lock& operator=(const Lock&) = delete;
  ~Lock() {
    mutex_.unlock();
    ::pthread_sigmask(SIG_SETMASK, &blocked_before_, nullptr);
  }

 private:
  std::mutex& mutex_;
  sigset_t blocked_before_{};
};

/// Stands in front of LibTorch's allocator for good, since storages keep a pointer to theirs.
class ReusingAllocator final : public c10::Allocator {
 public:
  static ReusingAllocator& instance() {
    static auto* const allocator = new ReusingAllocator;
    return *allocator;
  }

  void enter() {
    const Lock lock(mutex_);
    ++scopes_;
    // An allocator that the program has chosen stays.
    if (c10::GetCPUAllocator() == plain_) c10::SetCPUAllocator(this);
  }

  void leave() {
    const Lock lock(mutex_);
    if (--scopes_ > 0) return;
    keep_at_most(0);
    peak_bytes_ = used_bytes_;
  }

  c10::DataPtr allocate(size_t bytes) override {
    void* data = bytes >= kLargeBytes && scopes_ > 0 ? take(bytes) : nullptr;
    if (data == nullptr) return plain_->allocate(bytes);
    c10::profiledCPUMemoryReporter().New(data, bytes);
    return {data, data, &release, c10::kCPU};
  }

  c10::DeleterFnPtr raw_deleter() const override { return &release; }

  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }

 private:
  static constexpr size_t kLargeBytes = 1 << 20;

  struct Block {
    void* data;
    size_t bytes;
  };

  static void release(void* data) {
    if (!instance().give_back(data)) instance().plain_->raw_deallocate(data);
  }

  void* take(size_t bytes) {
    const Lock lock(mutex_);
    const size_t peak = std::max(peak_bytes_, used_bytes_ + bytes);
    const size_t room = peak + peak / 4 - used_bytes_ - bytes;
    const auto nearest = std::ranges::min_element(kept_, {}, [&](const Block& block) {
      return std::max(block.bytes, bytes) - std::min(block.bytes, bytes);
    });
    // Where sizes vary, as with sequences, a block that would have to go is resized instead.
    Block old{};
    if (nearest != kept_.end() && (nearest->bytes == bytes || kept_bytes_ > room)) {
      old = *nearest;
      kept_bytes_ -= old.bytes;
      kept_.erase(nearest);
    }
    keep_at_most(room);
    void* data = resized(old, bytes);
    if (data == nullptr) return nullptr;
    used_bytes_ += used_[data] = bytes;
    peak_bytes_ = peak;
    return data;
  }

  static void* resized(Block old, size_t bytes) {
    if (old.bytes == bytes) return old.data;
    void* data = old.data != nullptr ? ::mremap(old.data, old.bytes, bytes, MREMAP_MAYMOVE)
                                     : ::mmap(nullptr, bytes, PROT_READ | PROT_WRITE,
                                              MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (data != MAP_FAILED) return data;
    if (old.data != nullptr) ::munmap(old.data, old.bytes);
    return nullptr;
  }

  bool give_back(void* data) {
    const Lock lock(mutex_);
    const auto used = used_.extract(data);
    if (used.empty()) return false;
    c10::profiledCPUMemoryReporter().Delete(data);
    used_bytes_ -= used.mapped();
    kept_bytes_ += kept_.emplace_front(Block{data, used.mapped()}).bytes;
    if (scopes_ == 0) keep_at_most(0);
    return true;
  }

  void keep_at_most(size_t bytes) {
    for (; kept_bytes_ > bytes; kept_.pop_back()) {
      ::munmap(kept_.back().data, kept_.back().bytes);
      kept_bytes_ -= kept_.back().bytes;
    }
  }

  c10::Allocator* plain_ = c10::GetDefaultCPUAllocator();
  std::atomic<int> scopes_ = 0;
  std::mutex mutex_;
  std::unordered_map<void*, size_t> used_;
  std::list<Block> kept_;  ///< The latest first.
  size_t used_bytes_ = 0;
  size_t kept_bytes_ = 0;
  size_t peak_bytes_ = 0;
};

}  // namespace

ScopedBlockReuse::ScopedBlockReuse() { ReusingAllocator::instance().enter(); }

ScopedBlockReuse::~ScopedBlockReuse() { ReusingAllocator::instance().leave(); }

}  // namespace lockstep::internal
