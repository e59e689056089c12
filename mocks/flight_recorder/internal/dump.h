// What one Flight Recorder dump says: the last calls of one rank, by process group.
#pragma once

#include <chrono>
#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "lockstep/mocks/report/internal/call_summary.h"

namespace lockstep::test::internal::recorder {

/// By the clock of the rank's own machine.
using Time = std::chrono::sys_time<std::chrono::nanoseconds>;

/// A call's arguments and line. Entries that repeat them share one.
struct Call {
  Operation operation = Operation::kBarrier;
  c10::ScalarType dtype = c10::ScalarType::Undefined;
  int peer = -1;                  ///< Of a send or recv, as a rank of the group.
  std::vector<int64_t> shape;     ///< Of this rank's share. Several tensors count as one flat one.
  int64_t elements = 0;           ///< Of that shape.
  int64_t elements_received = 0;  ///< In an all-to-all or an all-gather.
  /// The elements of each part, where the parts may differ but every rank must list the same.
  std::vector<int64_t> parts;
  const char* file = "";  ///< The user's own. Empty, with line 0, if no frame shows it.
  int line = 0;
  std::chrono::nanoseconds timeout{};

  bool operator==(const Call&) const = default;
};

enum class Progress : uint8_t {
  kOpen,
  kEnded,  ///< It is over, but may have failed. Gloo says no more than that.
  kCompleted,
};

/// A call, or a coalesced batch of collectives.
struct Entry {
  const Call* call = nullptr;
  Time created;
  int64_t sequence = 0;  ///< Of a collective in its group.
  int launch = 0;        ///< Rises through the dump. The transfers of one batch share it.
  Progress progress = Progress::kOpen;
};

/// The global ranks of a group, in the group's order.
struct Roster {
  std::vector<int> ranks;
  std::vector<int> sorted;
  size_t digest = 0;
};

/// The entries of one process group, oldest first.
struct Track {
  std::string backend;
  std::string name;
  std::string description;
  int64_t id = 0;  ///< Counts the groups that this process has made.
  std::vector<Entry> collectives;
  std::vector<Entry> transfers;
};

struct Dump {
  std::string file;
  int rank = 0;
  Time written;  ///< The file's time. A copy may have a later one.

  std::vector<Track> tracks;
  /// By the group's name. Gloo files its newest group under no name at all.
  std::map<std::string, const Roster*, std::less<>> rosters;
  std::map<int64_t, int64_t> last_enqueued;  ///< By Track::id, even where the entries are gone.
  bool whole = true;                         ///< No entry has been dropped from the ring.
  bool names_library = false;                ///< It gives NCCL's version.
  bool has_frames = false;
  Time newest;                             ///< The last moment that any entry mentions.
  std::vector<std::string> unknown_calls;  ///< Names of entries that were left out.

  std::shared_ptr<const void> storage;  ///< Keeps the calls and the rosters alive.
};

/// The most ranks that a job can have.
inline constexpr int kMostRanks = 1 << 20;

}  // namespace lockstep::test::internal::recorder
