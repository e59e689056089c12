// How `lockstep check` stands in for a program that it cannot see: with which launch and options
// its own Trainer is tried, and what a failure of that would prove.
#pragma once

#include <optional>
#include <string>

#include "lockstep/job_files/job_file.h"
#include "lockstep/tools/check_command.h"

namespace lockstep::tools {

struct Trial {
  test::Launch launch;  ///< Its warnings include what was assumed.
  bool on_cpu = false;
  std::optional<std::string> devices;
  std::optional<int> num_nodes;
  std::string undecided;  ///< If not empty, no trial can tell, and this says why.
  std::string doubt;      ///< If not empty, a failure is not certain, and this says why.
};

Trial plan_trial(const CheckArguments& arguments, const test::JobFile& job);

bool runs_in_pods(const test::JobFile& job);

}  // namespace lockstep::tools
