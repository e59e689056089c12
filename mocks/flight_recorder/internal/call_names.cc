#include "lockstep/mocks/flight_recorder/internal/call_names.h"

#include <array>
#include <utility>

#include "lockstep/framework/internal/text.h"

namespace lockstep::test::internal::recorder {

CallName parse_call_name(std::string_view name) {
  // A name is searched for these in turn, without its underscores.
  constexpr auto kWords = std::to_array<std::pair<std::string_view, Operation>>({
      {"barrier", Operation::kBarrier},
      // NCCL gathers and scatters unequal parts with a batch of these, one for each rank.
      {"broadcastoop", Operation::kAllGather},
      {"reduceoop", Operation::kReduceScatter},
      {"allreduce", Operation::kAllReduce},
      {"reducescatter", Operation::kReduceScatter},
      {"allgather", Operation::kAllGather},
      {"alltoall", Operation::kAllToAll},
      {"broadcast", Operation::kBroadcast},
      {"gather", Operation::kGather},
      {"scatter", Operation::kScatter},
      {"reduce", Operation::kReduce},
      {"send", Operation::kSend},
      {"recv", Operation::kRecv},
  });
  CallName parsed;
  if (const size_t colon = name.find(':'); colon != std::string_view::npos) {
    parsed.backend = name.substr(0, colon);
    name.remove_prefix(colon + 1);
  }
  // "allreduce_coalesced", in lower case, is a call of its own.
  parsed.closes_batch = name == "coalesced" || (name.ends_with("_coalesced") &&
                                                name.front() >= 'A' && name.front() <= 'Z');
  if (parsed.closes_batch) return parsed;

  std::string letters(name);
  std::erase(letters, '_');
  for (const auto& [word, operation] : kWords) {
    if (letters.find(word) == std::string::npos) continue;
    if (is_transfer(operation)) {
      const std::string_view peer = name.substr(name.find_last_of("->") + 1);
      parsed.peer = lockstep::internal::parse_integer(peer).value_or(-1);
      if (parsed.peer < 0) break;
    }
    parsed.operation = operation;
    break;
  }
  return parsed;
}

}  // namespace lockstep::test::internal::recorder
