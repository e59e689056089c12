// What each rank did and when. The simulator records it only for RunOptions::timeline.
#pragma once

#include <chrono>
#include <cstdint>
#include <string>
#include <vector>

namespace lockstep::test {

/// Virtual time since the start of an attempt.
using Moment = std::chrono::nanoseconds;

/// A collective from posting to completion, or a stall.
struct Span {
  std::string name;  ///< Such as "all_reduce", or "stall".
  std::string purpose;
  std::string arguments;  ///< Such as "float32[66]".
  std::string site;       ///< Such as "train.cc:41".
  int group = 0;
  int64_t sequence = 0;  ///< Counts the group's collectives from 1. 0 for anything else.
  int64_t step = -1;     ///< Optimizer steps taken so far. -1 outside a Trainer's loop.
  Moment begin{};
  Moment end{};  ///< That of the attempt, unless it completed.
  bool completed = false;
};

/// Something that takes no time, such as the arrival of a signal.
struct Mark {
  Moment time{};
  int64_t step = -1;
  std::string text;
};

struct MemorySample {
  Moment time{};
  int64_t step = -1;
  int64_t bytes = 0;  ///< In the process's tensors, on all its GPUs.
};

/// One process. Each list is in order of time.
struct Lane {
  int rank = 0;
  int node = 0;           ///< An index into Timeline::nodes.
  std::vector<int> gpus;  ///< The physical ones that it drives.
  std::vector<Span> spans;
  std::vector<Mark> marks;
  std::vector<MemorySample> memory;  ///< Taken at each collective, batch and optimizer step.
  int64_t last_step = -1;
  std::string state;   ///< At the end: "finished", "failed", "waiting", "stalled" or "cut off".
  std::string detail;  ///< Why, if more is known.
};

struct Timeline {
  struct Node {
    std::string name;
    int gpus = 0;
  };
  /// Empty for a real job's dumps, which know neither nodes nor steps.
  std::vector<Node> nodes;
  std::vector<Lane> lanes;  ///< In rank order.
  Moment end{};
};

}  // namespace lockstep::test
