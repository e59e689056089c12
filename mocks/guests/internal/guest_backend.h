// A guest's "nccl" and "gloo": the simulator's rules, with the values relayed through it.
#pragma once

#include "lockstep/mocks/guests/internal/guest.h"
#include "lockstep/mocks/internal/rank/recording_backend.h"

namespace lockstep::test::guests {

class GuestBackend final : public internal::RecordingBackend {
 public:
  struct Identity {
    int number = 0;  ///< As a diagnosis gives it. All members have the same.
    internal::Rules rules = internal::Rules::kGloo;
    int rank = 0;
    int size = 1;
    std::chrono::milliseconds timeout{};
  };

  /// Waits for all ranks.
  static c10::intrusive_ptr<GuestBackend> join(const ProcessGroupOptions& options,
                                               std::chrono::milliseconds timeout);
  /// Waits for none. `ranks` are of this group, and empty means all.
  c10::intrusive_ptr<GuestBackend> part(const std::vector<int>& ranks,
                                        const Identity& identity) const;
  Ptr subgroup(const std::vector<int>& ranks, int rank, internal::Rules rules) override;

  GuestBackend(Guest& guest, int key, const Identity& identity);

  /// The judge's id of it if it is a job's first group, and otherwise -1.
  int world_id() const { return world_id_; }

  WorkPtr endCoalescing() override;
  void monitoredBarrier(const c10d::BarrierOptions& options, bool wait_for_all) override;
  void setSequenceNumberForGroup() override {}
  uint64_t getSequenceNumberForGroup() override { return collectives_; }
  c10d::ErrorType getError() override { return c10d::ErrorType::SUCCESS; }
  void shutdown() override;
  void abort() override { shutdown(); }

  /// Set where the program has a copy of the framework, with labels of its own.
  static inline const Label& (*programs_label)() = nullptr;
  /// Is shown each tensor that a collective changes in place.
  static inline void (*on_change)(const at::Tensor& tensor) = nullptr;
  /// Set once a rank may stand in for its backward pass on purpose.
  static inline bool ignores_passes = false;

 private:
  WorkPtr start(std::span<internal::Call> calls) override;
  internal::Rank& caller() override;
  internal::PostedCalls post(std::span<Described> calls,
                             std::chrono::milliseconds timeout) override;

  Guest& guest_;
  const int key_;
  int world_id_ = -1;
  uint64_t collectives_ = 0;
  std::vector<std::weak_ptr<internal::PostedCall>> posted_;
};

}  // namespace lockstep::test::guests
