// The pods that Kubeflow's training operator (v1) makes for a PyTorchJob.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "lockstep/job_files/internal/options.h"
#include "lockstep/job_files/launch.h"

namespace lockstep::test::launchers {

struct Replicas {
  int count = 0;
  std::optional<int> gpus;  ///< Unset means all of the node's.
  int port = 23456;
  Variables env;
  Words command;  ///< Empty for the image's own. $(NAME) is not yet replaced.
  int line = 0;
};

struct PyTorchJob {
  std::string name = "job";
  Replicas master;
  Replicas workers;
  std::string nproc_per_node = "auto";
  /// The PET_ variables that an elasticPolicy states. The operator supplies the others.
  std::optional<Variables> elastic;
};

/// One pod on each node, the master first.
Launch create_pods(const PyTorchJob& job, const Cluster& cluster);

/// Replaces $(NAME) as Kubernetes does: an unknown name stays as it is, and $$ is one $.
std::string substitute(std::string_view text, const Variables& env);

}  // namespace lockstep::test::launchers
