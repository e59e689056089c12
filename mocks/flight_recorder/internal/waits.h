// Which call each rank waits in and for whom, and where that chain ends.
#pragma once

#include <optional>
#include <vector>

#include "lockstep/mocks/flight_recorder/internal/job.h"

namespace lockstep::test::internal::recorder {

/// The call that holds up the others.
struct Root {
  /// From the cause that dumps show most surely.
  enum class Kind {
    kAbsent,     ///< `ranks` have not started it, and wait for nothing themselves.
    kSilent,     ///< `ranks` left no dump.
    kAllJoined,  ///< Nobody keeps it from running.
    kCircle,     ///< Its partners wait elsewhere, and so on round.
  };
  Kind kind = Kind::kCircle;
  Place call;
  std::vector<int> ranks;
  /// For a circle in which each rank has started the call that is waited for, behind another.
  std::vector<std::pair<Place, Place>> crossing;
  /// It may have been no more than under way when the dumps were written.
  bool in_flight = false;
};

class Waits {
 public:
  explicit Waits(const Job& job);

  /// The rank's oldest call that has not finished. Null if it has none.
  const Place& waiting_in(int rank) const { return heads_[rank]; }
  /// Whether the rank made this call while an earlier one waited for a partner that never came.
  bool follows_a_hang(const Place& place) const;
  /// The send or recv that pairs with this one. Null if its rank has not started it.
  static Place counterpart(const Place& transfer);

  /// Nothing if no rank waits.
  std::optional<Root> find_root() const;

 private:
  struct Blockers;

  void look_at(const RankView& view, int rank);
  std::vector<Place> launched_with(const Place& head) const;
  void add_blocker(const Place& call, const Member& member, const Place& own, bool has_started,
                   Blockers& blockers) const;
  Blockers blockers_of(const Place& call) const;
  std::vector<std::pair<Place, Place>> find_crossing(Place start) const;
  bool is_in_flight() const;

  const Job& job_;
  std::vector<Place> heads_;     ///< By rank.
  std::vector<Place> forsaken_;  ///< By rank: its first collective that some member never started.
};

}  // namespace lockstep::test::internal::recorder
