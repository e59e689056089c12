// Host memory that a stream is using: the pinned side of a non-blocking copy, or the CPU tensors of
// a collective. While there is any, the CPU operators of the process are checked against it.
#pragma once

#include <atomic>
#include <mutex>
#include <unordered_map>

#include <ATen/core/Tensor.h>
#include <ATen/record_function.h>

#include "lockstep/mocks/gpu/internal/races.h"

namespace lockstep::test::gpu_internal {

/// One process's.
class HostWatch {
 public:
  explicit HostWatch(Races& races) : races_(races) {}
  HostWatch(const HostWatch&) = delete;
  HostWatch& operator=(const HostWatch&) = delete;
  ~HostWatch() { pause(true); }

  /// An access by the host, or by a stream, which starts the watch.
  void note(const at::Tensor& tensor, Access access);
  /// Ends the watch if the host has seen all such work finish.
  void update();
  /// LibTorch has one switch for all threads, so a process that is not running turns it off.
  void pause(bool paused);

 private:
  struct Watched {
    c10::weak_intrusive_ptr<c10::StorageImpl> storage;  ///< Keeps its address from being reused.
    History history;
    int users = 0;  ///< Threads that are noting an access, which may wait, and so hold no lock.
  };

  static std::unique_ptr<at::ObserverContext> on_operator(const at::RecordFunction& function);
  void check(const at::RecordFunction& function);
  bool is_watched(const at::Tensor& tensor);
  void switch_as_needed();

  Races& races_;
  std::mutex mutex_;
  std::unordered_map<const c10::StorageImpl*, Watched> watched_;
  std::atomic<bool> has_work_ = false;
  std::atomic<bool> paused_ = false;
  std::atomic<bool> switched_on_ = false;
};

/// For the harness's own operators, which are not the program's accesses.
class Unwatched {
 public:
  Unwatched();
  Unwatched(const Unwatched&) = delete;
  Unwatched& operator=(const Unwatched&) = delete;
  ~Unwatched();
};

}  // namespace lockstep::test::gpu_internal
