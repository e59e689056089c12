// What the processes of one simulated attempt share.
#pragma once

#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "lockstep/mocks/gpu/virtual_gpus.h"
#include "lockstep/mocks/internal/checks/checks.h"
#include "lockstep/mocks/launchers/launch.h"
#include "lockstep/mocks/report/internal/diagnosis.h"
#include "lockstep/mocks/sim/internal/assertions.h"
#include "lockstep/mocks/sim/internal/rendezvous.h"
#include "lockstep/mocks/sim/internal/scheduler.h"

namespace lockstep::test::internal {

class Process;

struct World {
  const Cluster& cluster;
  const Launch& launch;
  const std::function<void()>& program;
  const uint64_t seed;
  const std::filesystem::path working_directory;
  const bool keeps_history;
  Scheduler scheduler;
  Rendezvous rendezvous;
  std::vector<std::shared_ptr<GpuNode>> gpus;  ///< By node.
  std::vector<std::unique_ptr<Process>> processes;
  int groups_made = 0;
  Time last_stamp{};  ///< Of the latest entry in any history.
  std::vector<std::vector<std::string>> commands;
  std::optional<Checks> checks;
  std::vector<Assertion> assertions;                ///< That have failed.
  std::pair<std::string, at::Tensor> made_for_all;  ///< The last of Host::same_on_every_rank.

  // The root cause. At most one of the two is set, by whichever came first.
  const ProcessRecord* first_failure = nullptr;
  std::optional<Mismatch> mismatch;

  bool has_cause() const { return first_failure != nullptr || mismatch.has_value(); }
};

}  // namespace lockstep::test::internal
