// What an entry's profiling_name, such as "nccl:send 0->1", stands for.
#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "lockstep/mocks/report/internal/call_summary.h"

namespace lockstep::test::internal::recorder {

struct CallName {
  std::string backend;
  std::optional<Operation> operation;  ///< Unset if it is not known, or closes a batch.
  int peer = -1;
  bool closes_batch = false;
};

CallName parse_call_name(std::string_view name);

}  // namespace lockstep::test::internal::recorder
