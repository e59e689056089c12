// The dumps of a job side by side: its groups, and how far each member has got in each.
#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "lockstep/mocks/flight_recorder/internal/dump.h"

namespace lockstep::test::internal::recorder {

struct Member {
  static constexpr int64_t kUnknown = INT64_MAX;

  int rank = 0;
  const Dump* dump = nullptr;    ///< Null if the rank left none for this backend.
  const Track* track = nullptr;  ///< Null if that has no entry of this group.
  std::span<const Entry> collectives;
  /// It has started no later collective. Without entries that is only a bound.
  int64_t reach = kUnknown;

  /// Null if it is not in the ring.
  const Entry* find(int64_t sequence) const;
  std::span<const Entry> transfers() const;
};

struct Communicator {
  int number = 0;  ///< For reports: PyTorch's own name, where that is a number and is free.
  std::string backend;
  std::string name;
  std::string description;
  /// Whether the dumps say who the members are. If not, they are the ranks that are seen to use it.
  bool listed = false;
  bool is_world = false;
  std::vector<Member> members;  ///< In the group's order.
  int64_t least_reach = Member::kUnknown;
  int64_t furthest_reach = 0;
  int64_t passed = 0;  ///< The last collective that every member is proven to have started.
  /// It has, or may have, a member that left no dump at all.
  bool lacks_member = false;

  Rules rules() const { return backend == "gloo" ? Rules::kGloo : Rules::kNccl; }
};

/// One member's entry.
struct Place {
  const Communicator* group = nullptr;
  const Member* member = nullptr;
  const Entry* entry = nullptr;

  explicit operator bool() const { return entry != nullptr; }
  /// Of two calls of one rank.
  bool is_before(const Place& other) const;
  /// The other end of a send or recv. Null if it is not known.
  const Member* peer() const;
  CallSummary summary() const;
};

struct RankView {
  std::vector<const Dump*> dumps;
  bool is_stale = false;     ///< It has none, but for an old one.
  std::vector<Place> seats;  ///< In each group of which it has entries. `entry` is null.
  /// By how much it missed a collective's timeout. Its calls from there on are left out.
  std::chrono::nanoseconds late_by{};

  /// Null if it has made none.
  Place last_call() const;
};

struct Job {
  /// The dumps must outlive it. `stale` ones only show that their ranks exist.
  Job(std::span<const Dump* const> dumps, std::span<const Dump* const> stale);

  /// A rank that comes after the others have given up has not joined, though its dump has the call.
  void leave_out_late_calls();

  std::vector<RankView> ranks;
  std::vector<std::unique_ptr<Communicator>> groups;  ///< By number.

  /// Ranks with calls in a group that has no name, which cannot be told from other groups.
  std::vector<int> ranks_with_unplaced_calls;
};

}  // namespace lockstep::test::internal::recorder
