// All that a guest, a process of an unmodified program, can say to the supervisor of its command.
// One that names a `Reply` is answered, and a guest has one such question open at a time.
//
// A guest's first frame is a Hello. Each later one is an update of its record, and a Message.
#pragma once

#include "lockstep/mocks/guests/internal/faults.h"
#include "lockstep/mocks/process/internal/messages.h"

namespace lockstep::test::guests {

// How a process finds its supervisor. The Python package reads these too.
inline constexpr const char* kSupervisorVariable = "LOCKSTEP_SUPERVISOR";
inline constexpr const char* kTorchVariable = "LOCKSTEP_TORCH_VERSION";
inline constexpr const char* kHostsVariable = "LOCKSTEP_HOSTS";
inline constexpr const char* kNodeVariable = "LOCKSTEP_NODE";
inline constexpr const char* kSeedVariable = "LOCKSTEP_GUEST_SEED";
/// The physical GPUs that a process may use, with commas between them.
inline constexpr const char* kGpusVariable = "LOCKSTEP_GPUS";
/// 1 if there are faults, which a rank must then ask for at each step.
inline constexpr const char* kFaultsVariable = "LOCKSTEP_FAULTS";

namespace message {

using internal::Failure, internal::Thrown;

struct Welcome {
  std::string host;
  int gpus = 0;
  int64_t gpu_memory_bytes = 0;
  uint64_t seed = 0;
  bool checks = true;
  std::string ledger;  ///< The path of its file.
  int account = 0;
  bool caching_allocator = false;
  int64_t workspace_bytes = 0;
};

/// A call's tensors, as flat values.
struct Payload {
  std::vector<std::string> inputs;
  std::vector<int64_t> output_bytes;
  bool flat = false;
  c10d::ReduceOp::RedOpType reduce_operator = c10d::ReduceOp::SUM;
  double factor = 1;
};

struct Done {
  int64_t call = 0;
  std::optional<Thrown> error;
  int source = -1;
  std::vector<std::string> outputs;
};

struct News {
  std::vector<Done> done;
  std::vector<int64_t> connected;  ///< Calls whose communicators have been made.
};

// clang-format off
struct Hello { int node; };

struct Publish {};  ///< Only brings the record up to date, and ends a Collect that is open.
struct Finish {};
/// Answered once the other ranks have stopped, so that no launcher cuts them off at random.
struct Fail { using Reply = void; Failure failure; bool by_signal; };
/// It only watches processes that it has started, and will start no more for now.
struct Watch { bool watching; };
/// The port on loopback of the store that the program knows by this address and port.
struct OpenStore { using Reply = int; std::string address; int port; bool serves; };
/// The guest chooses the `key` by which it names a group. The reply is the group's id.
struct Join { using Reply = int; int key; ProcessGroupOptions options; };
struct NewGroup { using Reply = void; int key; int parent; std::vector<int> ranks; int rank; internal::Rules rules; };
struct Leave {};
struct Post { int key; internal::Request request; Payload payload; std::chrono::milliseconds timeout; };
/// With `blocks`, the whole process waits, in `call`, until there is news of any of its calls.
struct Collect { using Reply = News; int64_t call; internal::Waiting how; bool blocks; };
struct ExcuseDivergence {};
struct TakeFaults { using Reply = std::vector<Fault>; };
/// The report on all that has happened since the last one, as JSON and for a person.
struct TakeReport { using Reply = std::pair<std::string, std::string>; };
// clang-format on

using Message =
    std::variant<Publish, Finish, Fail, Watch, OpenStore, Join, NewGroup, Leave, Post, Collect,
                 internal::Observation, ExcuseDivergence, TakeFaults, TakeReport>;

using internal::message::Answer;

}  // namespace message
}  // namespace lockstep::test::guests
