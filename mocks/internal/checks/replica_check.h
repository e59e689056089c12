// Which parameters are replicas of which, and replicas that differ after an optimizer step.
#pragma once

#include <map>
#include <memory>

#include "lockstep/mocks/internal/checks/observation.h"

namespace lockstep::test::internal {

class ReplicaCheck {
 public:
  void add(int rank, const StepObservation& observation);

  /// The diagnosis of the first step after which they did.
  const std::optional<std::string>& divergence() const { return divergence_; }

  /// The same on ranks all of whose parameters are replicas, which are data-parallel peers. Unset
  /// until the rank's group has taken a step.
  std::optional<uint64_t> part_of(int rank) const;
  /// Whether the rank's steps come from note_step.
  bool is_hand_written(int rank) const;

 private:
  using LayoutPtr = std::shared_ptr<const ParameterLayout>;

  struct Arrival {
    int rank = 0;
    LayoutPtr layout;
    std::vector<uint64_t> parameters;
    std::vector<uint64_t> gradients;
    bool reduced = false;
  };
  /// One step of one group. Once all have arrived, it is in the order of the ranks.
  using Round = std::vector<Arrival>;

  struct Copy {
    uint32_t arrival = 0;
    uint32_t parameter = 0;
  };
  /// The replicas of one parameter.
  struct Copies {
    std::vector<Copy> all;
    bool started_apart = false;
  };
  /// It holds for as long as the group's layouts do.
  struct Matching {
    std::vector<LayoutPtr> layouts;
    std::vector<Copies> parameters;
  };

  static std::map<uint64_t, Copies> divide(const Round& round, const std::vector<Copy>& namesakes);
  Matching match(const Round& round, int group);
  static std::string describe(const Round& round, const Copies& copies, int64_t step);

  std::map<std::pair<int, int64_t>, Round> rounds_;  ///< By group and step.
  std::map<int, LayoutPtr> layouts_;                 ///< By rank.
  LayoutPtr newest_layout_;                          ///< Ranks with equal ones share one.
  std::map<int, Matching> matchings_;                ///< By group.
  std::map<int, uint64_t> parts_;                    ///< By rank.
  std::optional<std::string> divergence_;
};

}  // namespace lockstep::test::internal
