// Keeps what one process does, for the timeline.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "lockstep/mocks/report/internal/process_record.h"
#include "lockstep/mocks/report/timeline.h"

namespace lockstep::test::internal {

class SimulatedProcess;
struct Pending;
struct World;

class LaneRecorder {
 public:
  explicit LaneRecorder(const SimulatedProcess& process) : process_(process) {}

  void on_post(std::shared_ptr<const Pending> call);
  void on_complete(const Pending& call);
  void on_sleep();
  void on_wake();
  void mark(std::string text);
  void sample_memory();

  /// `end` closes whatever is still open.
  Lane lane(Moment end) const;

 private:
  struct Entry {
    std::shared_ptr<const Pending> call;  ///< Null for a stall.
    int64_t step = -1;
    Moment begin{};
    std::optional<Moment> end;
  };

  Moment stamp();
  void close(const Pending* call);

  const SimulatedProcess& process_;
  std::vector<Entry> entries_;
  std::vector<Mark> marks_;
  std::vector<MemorySample> memory_;
};

/// With a lane for each of `records`.
Timeline make_timeline(const World& world, const Records& records);

}  // namespace lockstep::test::internal
