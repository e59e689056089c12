// Runs a function on several connected ranks, for code that uses collectives without the Trainer.
//
//   const auto run = lockstep::test::run_ranks({.world_size = 3}, [](const Communicator& ranks) {
//     const torch::Tensor total = torch::ones({1}, ranks.device());
//     ranks.all_reduce(total);
//     EXPECT_EQ(total.item<int>(), 3);
//   });
//   EXPECT_THAT(run, Completed());
#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <string>

#include "lockstep/framework/collectives/communicator.h"
#include "lockstep/mocks/process/mode.h"
#include "lockstep/mocks/report/report.h"
#include "lockstep/testing/internal/exit_status.h"
#include "lockstep/testing/seed.h"

namespace lockstep::test {

struct RanksOptions {
  RunMode mode = default_mode();
  int world_size = 2;
  /// Under "nccl" each rank has a GPU of its own, and under "gloo" the CPU.
  std::string backend = "gloo";
  /// How long, in wall-clock time, a rank may run without a collective.
  std::chrono::milliseconds watchdog = std::chrono::minutes(1);
  uint64_t seed = default_seed();
};

Report run_ranks(const RanksOptions& options, const std::function<void(const Communicator&)>& body);

/// The same for a body that returns an exit status. With any but 0, its rank has crashed.
template <internal::ReturnsStatus<const Communicator&> Body>
Report run_ranks(const RanksOptions& options, Body body) {
  return run_ranks(options,
                   [&](const Communicator& ranks) { internal::throw_unless_zero(body(ranks)); });
}

}  // namespace lockstep::test
