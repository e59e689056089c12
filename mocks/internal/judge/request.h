// One member's call as the judge is told of it, without its tensors.
#pragma once

#include <memory>
#include <vector>

#include "lockstep/mocks/report/internal/call_summary.h"

namespace lockstep::test::internal {

struct Request {
  CallSummary summary;
  int rank = 0;  ///< In the group.
  int tag = 0;
  int physical_gpu = -1;
  std::vector<int64_t> elements_sent;  ///< By rank, in an all-to-all. Empty if not known.
  /// Likewise, and the list of an all-gather or a reduce-scatter whose parts are unequal.
  std::vector<int64_t> elements_expected;

  int64_t id = 0;              ///< Counts the calls of its process.
  int64_t launch = 0;          ///< The first id of the calls that were started together with it.
  std::vector<int64_t> after;  ///< The ids of those that its stream must finish first.
  int coalesced = 0;           ///< How many collectives its batch has.
  bool between_two = false;    ///< It uses the NCCL communicator of a pair, not the group's.
  bool connects = false;       ///< It is the first to use its NCCL communicator.
};

using Requests = std::vector<std::shared_ptr<Request>>;

}  // namespace lockstep::test::internal
