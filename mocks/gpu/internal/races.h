// Finds two accesses to the same memory, at least one of them a write, that nothing puts in order.
// It goes by the order alone, so a race shows on the first run and under any schedule.
#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "lockstep/mocks/gpu/internal/order.h"
#include "lockstep/mocks/gpu/internal/region.h"

namespace lockstep::test::gpu_internal {

/// Where a thread was. Both are empty if that is unknown.
struct Stack {
  std::vector<void*> addresses;  ///< To return to, innermost first.
  std::string place;             ///< In the program, if an interpreter runs that.
  bool operator==(const Stack&) const = default;
};

struct Access {
  Region region;
  bool writes = false;
  std::string_view name;     ///< Of the operator. It must outlive the process.
  Stream* stream = nullptr;  ///< Null for the host.
  DeferredPtr call;          ///< If it is a collective's.
  int64_t tick = 0;
  bool was_freed = false;              ///< It was to a tensor that had this memory before.
  std::shared_ptr<const Stack> stack;  ///< Null where taking it would have cost too much.
};

/// The accesses to one storage that later ones may conflict with.
using History = c10::SmallVector<Access, 2>;

struct Race {
  struct Side {
    std::string name;
    bool writes = false;
    bool is_collective = false;
    bool on_host = false;
    Stack stack;  ///< Empty for a collective, whose name has its place, and where it is unknown.
    bool operator==(const Side&) const = default;
  };
  Side earlier;
  Side later;
  bool reuses_memory = false;
  bool operator==(const Race&) const = default;
};

/// One process's. Any thread may call these.
class Races {
 public:
  explicit Races(Order& order) : order_(order) {}

  /// Checks an access and remembers it. If a kernel needs the values of a collective that it comes
  /// after, this holds the host until they are there.
  void note(History& history, Access access);
  /// The collectives that have yet to write their values to `region`.
  Mark unwritten(const History& history, const Region& region);
  /// Drops what the host knows to be done, and says whether anything is left.
  bool is_busy(History& history);

  /// The allocator may give a freed block to the next tensor of its `home` stream at once, unless
  /// it has been told of other streams to wait for.
  void note_free(History& history, int64_t bytes, Stream& home, std::span<Stream* const> recorded);
  void note_allocation(History& history, int64_t bytes, Stream& home);

  /// A kernel's place takes longer to find than a small kernel runs, so it is noted only for the
  /// next so many accesses, and for all once the program has a second stream.
  void note_places_of_next(int64_t accesses) { places_left_ = accesses; }
  void note_all_places() { notes_all_places_ = true; }

  /// The races found since the last call. Each pair of places comes once.
  std::vector<Race> take_new();

 private:
  struct FreedBlock {
    Stream* home;
    int64_t bytes;
    Access access;
  };

  void report(std::vector<Race> races, const Access& later);

  Order& order_;
  std::atomic<bool> notes_all_places_ = false;
  std::atomic<int64_t> places_left_ = 0;
  std::vector<FreedBlock> freed_;
  std::atomic<bool> has_freed_ = false;
  std::vector<Race> found_;
  std::atomic<size_t> count_found_ = 0;
  size_t count_taken_ = 0;
};

/// The calling thread's. It may run an interpreter's code, so no lock must be held.
std::shared_ptr<const Stack> take_stack();
/// Set in a process whose program is interpreted, and so has no place on the machine's stack.
inline std::atomic<std::string (*)()> interpreters_place = nullptr;

}  // namespace lockstep::test::gpu_internal
