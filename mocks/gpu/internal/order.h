// The order that CUDA gives to one process's work: a stream runs its own in turn, events tie
// streams together, and synchronizing ties them to the host. Nothing else is ordered.
//
// Kernels compute their values at once, whatever their place in that order. Only a collective must
// leave its values for later, since it needs other ranks.
#pragma once

#include <cstdint>
#include <list>
#include <map>
#include <memory>
#include <mutex>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include <c10/core/Stream.h>
#include <c10/util/SmallVector.h>

namespace lockstep::test::gpu_internal {

struct Stream;

/// A vector clock: for some streams, all their work up to a tick.
class Mark {
 public:
  using Ticks = c10::SmallVector<std::pair<Stream*, int64_t>, 3>;

  bool covers(const Stream& stream, int64_t tick) const;
  void add(Stream& stream, int64_t tick);
  void add(const Mark& other);
  const Ticks& ticks() const { return ticks_; }

 private:
  Ticks ticks_;
};

/// Work on a stream whose values come later.
class Deferred {
 public:
  virtual ~Deferred() = default;

  /// Whether hold() has nothing left to do.
  virtual bool settled() const = 0;
  /// Returns once the values are there, or throws what went wrong.
  virtual void hold() = 0;
  /// Lets the other ranks run for a moment.
  virtual void poll() = 0;
  /// "all_reduce at train.cc:41".
  virtual std::string describe() const = 0;

  int64_t id = 0;  ///< Grows in the order of starting.
  int64_t tick = 0;
  Mark end;  ///< It, and all that it comes after.
  /// The program can learn that it has finished in a way that cannot be seen here.
  bool may_end_unseen = false;
};

using DeferredPtr = std::shared_ptr<Deferred>;

struct Stream {
  c10::DeviceIndex device = -1;  ///< -1 for a thread of the host.
  bool is_backends = false;      ///< The program cannot put work of its own there.
  int64_t tick = 0;              ///< Of its latest work.
  int64_t finished = 0;          ///< Up to here, the host knows that its work is done.
  int64_t awaited = 0;           ///< Up to here, the host or a stream of the program waits for it.
  Mark after;                    ///< What its next work waits for, on other streams.
  std::list<DeferredPtr> deferred;

  /// Whether this stream's next work comes after that of `other` at `other_tick`.
  bool follows(const Stream& other, int64_t other_tick) const {
    return &other == this || other_tick <= other.finished || after.covers(other, other_tick);
  }
};

/// Is told of each order that is given, before it takes effect.
class OrderWatch {
 public:
  virtual ~OrderWatch() = default;
  virtual void on_wait(const Stream& stream, const Mark& mark) = 0;
  virtual void on_synchronize(const Mark& mark) = 0;
};

/// Any thread may call these. Streams live as long as this does.
class Order {
 public:
  /// One of the program's.
  Stream& stream(c10::DeviceIndex device, c10::StreamId id);
  /// A stream for a communicator.
  Stream& new_backend_stream(c10::DeviceIndex device);
  /// For work on a thread of the host, which is ordered with no other such work.
  Stream& idle_host_stream();

  /// All that the stream holds now.
  Mark mark(Stream& stream);
  /// All that any stream of the GPU holds now.
  Mark mark_device(c10::DeviceIndex device);
  /// Puts the stream's later work after `mark`.
  void wait(Stream& stream, const Mark& mark);
  /// Puts work on the stream, all at one tick, and returns its end.
  Mark defer(Stream& stream, std::span<const DeferredPtr> work);

  /// Holds the host until `mark` is reached. Whatever it does afterwards comes after that.
  void synchronize(const Mark& mark);
  /// Holds nothing. If it says that `mark` is reached, it is as good as synchronize().
  bool query(const Mark& mark);
  /// Holds the host until the values are there, as a real one would not, and so orders nothing.
  void hold(const Mark& mark);
  /// Whether the host knows that `mark` is reached.
  bool is_finished(const Mark& mark);

  /// The ids of the unsettled work in `mark` that the rest of it comes before.
  std::vector<int64_t> last_unsettled(const Mark& mark);
  /// The deferred work that nothing waits for, oldest first.
  std::vector<DeferredPtr> never_awaited();
  /// Holds the host until all work is done.
  void drain();
  /// Takes all work as done. For a process that has ended, whose tensors may live on.
  void abandon();

  void watch_with(OrderWatch* watch) { watch_ = watch; }

  /// Guards the streams and what is known of accesses.
  std::unique_lock<std::mutex> lock() { return std::unique_lock(mutex_); }

 private:
  std::vector<DeferredPtr> unsettled(const Mark& mark);
  Mark mark_all();

  OrderWatch* watch_ = nullptr;
  std::mutex mutex_;
  std::list<Stream> streams_;
  std::map<std::pair<c10::DeviceIndex, c10::StreamId>, Stream*> of_program_;
};

}  // namespace lockstep::test::gpu_internal
