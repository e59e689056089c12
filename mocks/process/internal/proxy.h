// A simulated process that stands for a real one. It does in the simulation whatever the real one
// asks for, so rendezvous, pairing, spawning, time and the verdict are the simulator's own.
#pragma once

#include <chrono>
#include <map>
#include <memory>
#include <set>

#include "lockstep/mocks/process/internal/fork.h"
#include "lockstep/mocks/process/internal/messages.h"
#include "lockstep/mocks/process/mode.h"
#include "lockstep/mocks/sim/internal/group.h"

namespace lockstep::test::internal {

class Proxy;
class Uplink;

/// What the proxies of one attempt share.
class Supervisor {
 public:
  Supervisor(RunMode mode, std::chrono::milliseconds watchdog) : mode_(mode), watchdog_(watchdog) {}
  ~Supervisor();

  /// Forks the calling simulated process, and serves the fork until `program` has ended in it.
  void stand_in_for(const std::function<void()>& program);

 private:
  friend class Proxy;

  /// Wakes the proxies whose processes have spoken, or have been silent for too long.
  void wait_for_processes();

  const RunMode mode_;
  const std::chrono::milliseconds watchdog_;
  Host& real_host_ = current_host();
  /// A process that has ended its program stays until the job has, so that no connection closes
  /// under a slower rank.
  std::map<const Process*, std::unique_ptr<Proxy>> proxies_;
  std::map<Proxy*, std::chrono::steady_clock::time_point> listening_until_;
  std::map<int, std::vector<Process*>> connected_;  ///< By group.
  std::set<std::string> file_names_;                ///< That call sites point to.
};

/// A call that a real process has made, without its tensors.
struct Posting {
  int64_t id = 0;
  CallSummary summary;
  std::string file;  ///< Of the call site, which may lie in the process's own memory.
  int tag = 0;
  int physical_gpu = -1;
  std::chrono::milliseconds timeout{};
  std::vector<int64_t> elements_sent;  ///< By rank, in an all-to-all.
  std::vector<int64_t> elements_expected;
};

inline auto fields(Posting& posting, Wire /*tag*/) {
  auto& [a, b, c, d, e, f, g, h] = posting;
  return std::tie(a, b, c, d, e, f, g, h);
}

/// Its methods are what a real process can ask for, through Uplink.
class Proxy {
 public:
  using Handler = void (*)(Proxy&, std::string_view arguments);

  Proxy(Supervisor& supervisor, Process& process, const std::function<void()>& program);

  Process& process() const { return process_; }
  Host& host() const { return host_; }

  /// Handles messages until the process has finished, and returns what it finished with.
  std::string serve();
  void finish(std::string result) { result_ = std::move(result); }
  /// Throws the process's failure, on whose report it waits to be ended.
  [[noreturn]] void fail(const Thrown& thrown);
  void reply(const std::optional<Thrown>& error, const std::string& value);

  /// Rank 0 gives the port of its store. Returns the group's id and that port.
  std::pair<int, int> join(const ProcessGroupOptions& options, int store_port);
  int subgroup(int parent, const std::vector<int>& ranks, int rank, Rules rules);
  /// Waits until every member has connected, so that none can die while another still needs it to.
  void finish_connecting(int group);
  /// The process is told when the call has met its partners, and may then be made for real.
  void post(const Posting& posting);
  void wait_for(int64_t id, std::optional<std::chrono::milliseconds> timeout);
  /// Lets time pass for a process that polls the call.
  void poll(int64_t id, Time interval);

 private:
  friend class Supervisor;

  struct Membership {
    std::shared_ptr<Group> group;
    int rank = 0;
    std::map<std::vector<int>, int> subgroups_made;
  };

  void listen();
  void note_death();

  Supervisor& supervisor_;
  Process& process_;
  Host& host_ = current_host();
  Fork fork_;
  bool parked_ = false;  ///< Nothing more is expected of the process.
  bool lost_partner_ = false;
  std::optional<std::string> result_;
  int store_port_ = 0;
  std::map<int, Membership> groups_;
  std::map<int64_t, std::shared_ptr<Request>> unpaired_;
};

}  // namespace lockstep::test::internal
