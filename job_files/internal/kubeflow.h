// The pods that Kubernetes' controllers make: Kubeflow's for a PyTorchJob or a TrainJob, and
// JobSet's.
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
  /// Variables that get the pod's index in its job, and its name.
  std::vector<std::string> index_variables;
  std::vector<std::string> name_variables;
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

struct Pod {
  std::string name;
  std::optional<int> gpus;
  Variables env;
  Words command;
  int line = 0;
};

/// The master first.
std::vector<Pod> pods_of(const PyTorchJob& job);

/// Adds those of one indexed Job, named "<job>-0" and so on.
void add_indexed_pods(const std::string& job, const Replicas& replicas, std::vector<Pod>& pods);

/// One pod on each node.
Launch schedule(const std::vector<Pod>& pods, const Cluster& cluster);

/// Replaces $(NAME) as Kubernetes does: an unknown name stays as it is, and $$ is one $.
std::string substitute(std::string_view text, const Variables& env);

}  // namespace lockstep::test::launchers
