// What a host needs to run one call of a program in worker processes.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "lockstep/framework/host/variables.h"

namespace lockstep {

/// Another copy of this program, to be started with the same arguments.
struct Child {
  int rank = 0;         ///< How errors name it.
  Variables variables;  ///< Set on top of this process's environment.
};

/// Neither threads nor a process that has touched CUDA can fork. So a worker runs the program again
/// from its start, silently and in the caller's environment, until it reaches this call. There it
/// takes its variables, works and exits. Earlier spawned calls return their recorded results.
struct Spawn {
  std::vector<Child> workers;
  /// Called in the caller.
  std::function<std::string()> input;
  /// Called in each worker, with that input.
  std::function<std::string(const std::string&)> work;
};

}  // namespace lockstep
