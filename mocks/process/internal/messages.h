// All that a real process can say to its stand-in. One that names a `Reply` is answered.
//
// A frame up is an id, whether an update of the record follows, that update, and a Message. A frame
// down is an Answer.
#pragma once

#include "lockstep/framework/host/internal/thrown.h"
#include "lockstep/mocks/internal/judge/group.h"
#include "lockstep/mocks/internal/rank/posted_call.h"
#include "lockstep/mocks/internal/rank/rank.h"
#include "lockstep/mocks/process/internal/fork.h"

template <>
inline constexpr bool lockstep::internal::kTravelsAsIs<c10::Device> = true;
template <>
inline auto lockstep::internal::fields(CallSite& value) {
  return std::tie(value.file, value.line);
}

namespace lockstep::test::internal {

using lockstep::internal::Thrown;

namespace message {

// clang-format off
struct Publish {};  ///< Only brings the record up to date.
struct Finish { std::string result; };
struct Fail { Thrown thrown; };
struct Die { std::string reason; };

// What a Host does where more than one process is concerned.
struct FreePort { using Reply = int; };
struct SkippedTime { using Reply = std::chrono::nanoseconds; };
struct Sleep { using Reply = void; std::chrono::nanoseconds duration; };
struct Relaunch { Variables env; std::vector<Child> children; };
struct SpawnWorkers { using Reply = std::string; Variables env; std::vector<Child> workers; std::string input; };
/// A worker has replayed the program up to its call. The reply is for take_over_record.
struct ReachCall { using Reply = std::string; };
struct RunCommand { using Reply = int; std::vector<std::string> arguments; };
struct CatchSignal { int signal; bool caught; };
struct TakeSignal { using Reply = int; };

/// Rank 0 gives the port of its store. The reply is the group's id and that port.
struct Join { using Reply = std::pair<int, int>; ProcessGroupOptions options; int store_port; };
struct NewGroup { using Reply = int; int parent; std::vector<int> ranks; int rank; Rules rules; };
/// Answered once every member has connected, so that none can die while another still needs it to.
struct Connected { using Reply = void; int group; };
/// Answered, with a recv's source, once the call has met its partners and may be made for real.
struct Post { using Reply = int; Request request; std::chrono::milliseconds timeout; };
/// `call` is the id of a posted request.
struct Wait { using Reply = void; int64_t call; Waiting how; };
/// Lets time pass for a process that polls.
struct Poll { using Reply = void; int64_t call; };
/// Never answered if a rank's death has broken the connection: that is the cause.
struct LostConnection { using Reply = void; };
/// A pool's worker hands in its result, and gets its next task.
struct AwaitTask { using Reply = std::string; int rank; std::string result; };
// clang-format on

/// New ones go at the end, since the position is what travels.
using Message =
    std::variant<Publish, Finish, Fail, Die, Observation, Assertion, FreePort, SkippedTime, Sleep,
                 Relaunch, SpawnWorkers, ReachCall, RunCommand, CatchSignal, TakeSignal, Join,
                 NewGroup, Connected, Post, Wait, Poll, LostConnection, AwaitTask>;

struct Answer {
  int64_t id = 0;
  std::optional<Thrown> error;
  std::string reply;
};

}  // namespace message

/// The part of its record that a real process writes itself. Output, warnings and weights are moved
/// out, so that each travels once.
std::string take_record_update(Rank& rank);
/// Removes such an update from the front of `in`.
void apply_record_update(std::string_view& in, ProcessRecord& record);

/// The other way, for a worker whose record goes on from that of the spawned call before.
std::string hand_over_record(ProcessRecord& record);
void take_over_record(std::string_view in, ProcessRecord& record);

}  // namespace lockstep::test::internal
