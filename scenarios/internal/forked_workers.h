// Answers requests on several cores. A process can hold only one simulation, so each worker is a
// forked process, which also keeps a job that crashes from taking the caller with it.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <thread>
#include <vector>

#include "lockstep/mocks/process/internal/fork.h"
#include "lockstep/testing/scratch_folder.h"

namespace lockstep::test::internal {

inline int usable_cores() {
  return std::max(static_cast<int>(std::thread::hardware_concurrency()), 1);
}

struct Reply {
  std::string text;  ///< If the worker died, how.
  bool died = false;
};

class ForkedWorkers {
 public:
  using Serve = std::function<std::string(const std::string&)>;

  ForkedWorkers(int count, Serve serve);

  /// Makes requests 0 to `count` - 1, and shows the replies to `wanted` in that order until it
  /// returns true. Throws IoError if no process can be started.
  void search(int64_t count, const std::function<std::string(int64_t)>& request,
              const std::function<bool(int64_t, const Reply&)>& wanted);

 private:
  struct Worker {
    std::unique_ptr<Fork> process;
    std::optional<int64_t> task;
  };

  void serve_until_closed(Channel& owner);
  Worker& next_to_reply();
  static Reply collect(Worker& worker);

  Serve serve_;
  /// The workers' temporary directory, so that one that dies leaves nothing behind.
  ScratchFolder scratch_;
  std::vector<Worker> workers_;
};

}  // namespace lockstep::test::internal
