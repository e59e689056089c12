// Answers requests on several cores. A process can hold only one simulation, so each worker is a
// forked process, which also keeps a job that crashes from taking the caller with it.
#pragma once

#include <sys/types.h>

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "lockstep/testing/scratch_folder.h"

namespace lockstep::test::internal {

struct Reply {
  std::string text;  ///< If the worker died, how.
  bool died = false;
};

class ForkedWorkers {
 public:
  /// Neither requests nor replies may hold a zero byte.
  using Serve = std::function<std::string(const std::string&)>;

  ForkedWorkers(int count, Serve serve);
  ForkedWorkers(const ForkedWorkers&) = delete;
  ForkedWorkers& operator=(const ForkedWorkers&) = delete;
  ~ForkedWorkers();

  /// Makes requests 0 to `count` - 1, and shows the replies to `wanted` in that order until it
  /// returns true. Throws Error if no process can be started.
  void search(int64_t count, const std::function<std::string(int64_t)>& request,
              const std::function<bool(int64_t, const Reply&)>& wanted);

 private:
  struct Worker {
    pid_t pid = -1;
    int socket = -1;
    std::optional<int64_t> task;
  };

  void start(Worker& worker);
  [[noreturn]] void serve_until_closed(int socket);
  Worker& next_to_reply();
  static Reply collect(Worker& worker);
  /// Returns the wait status.
  static int stop(Worker& worker);

  Serve serve_;
  std::vector<Worker> workers_;
  /// The workers' temporary directory, so that one that dies leaves nothing behind.
  ScratchFolder scratch_;
};

}  // namespace lockstep::test::internal
