// The cluster environments that Lockstep detects. Give one to the Trainer to overrule detection.
// In all of them, MASTER_PORT overrules the port that they would choose. Those that can run
// inside a Slurm job requeue that job.
#pragma once

#include <string>
#include <vector>

#include "lockstep/framework/cluster/cluster_environment.h"

namespace lockstep {

/// No launcher, or one that only sets variables. The program starts once on each node, with
/// NODE_RANK and MASTER_ADDR if there are several. LOCAL_RANK, or RANK with WORLD_SIZE, means that
/// every process was started by hand.
class LocalEnvironment : public ClusterEnvironment {
 public:
  std::string name() const override { return "local"; }
  ClusterFacts read(const Machine& machine) const override;
  std::vector<std::string> requeue_command(const Machine& machine) const override;
};

/// Tasks that srun started. They meet on the step's first host, at a port made from the job id.
class SlurmEnvironment : public ClusterEnvironment {
 public:
  static bool detect(const Machine& machine);
  std::string name() const override { return "slurm"; }
  ClusterFacts read(const Machine& machine) const override;
  std::string how_to_get_processes(int per_node) const override;
  std::string how_to_get_nodes(int nodes) const override;
  std::vector<std::string> requeue_command(const Machine& machine) const override;
};

/// Workers of torchrun, also known as TorchElastic.
class TorchrunEnvironment : public ClusterEnvironment {
 public:
  static bool detect(const Machine& machine);
  std::string name() const override { return "torchrun"; }
  ClusterFacts read(const Machine& machine) const override;
  std::string how_to_get_processes(int per_node) const override;
  std::string how_to_get_nodes(int nodes) const override;
  std::vector<std::string> requeue_command(const Machine& machine) const override;
};

/// Workers of DeepSpeed's launcher.
class DeepSpeedEnvironment : public ClusterEnvironment {
 public:
  static bool detect(const Machine& machine);
  std::string name() const override { return "deepspeed"; }
  ClusterFacts read(const Machine& machine) const override;
  std::string how_to_get_processes(int per_node) const override;
  std::vector<std::string> requeue_command(const Machine& machine) const override;
};

/// The pods of a PyTorchJob, each of which runs the program once.
class KubeflowEnvironment : public ClusterEnvironment {
 public:
  static bool detect(const Machine& machine);
  std::string name() const override { return "kubeflow"; }
  ClusterFacts read(const Machine& machine) const override;
  std::string how_to_get_processes(int per_node) const override;
  std::string how_to_get_nodes(int nodes) const override;
};

/// Ranks of mpirun: Open MPI's, MPICH's, Intel's or Cray's. Only its variables are read: the
/// program need not link MPI.
class MpiEnvironment : public ClusterEnvironment {
 public:
  static bool detect(const Machine& machine);
  std::string name() const override { return "mpi"; }
  ClusterFacts read(const Machine& machine) const override;
  std::string how_to_get_processes(int per_node) const override;
  std::vector<std::string> requeue_command(const Machine& machine) const override;
};

/// Tasks that jsrun started in an LSF job. They meet on the first compute host of the rank file.
class LsfEnvironment : public ClusterEnvironment {
 public:
  static bool detect(const Machine& machine);
  std::string name() const override { return "lsf"; }
  ClusterFacts read(const Machine& machine) const override;
  std::string how_to_get_processes(int per_node) const override;
};

}  // namespace lockstep
