// Reads the job in a Kubernetes manifest, which may be YAML with several documents, or JSON.
#pragma once

#include <string>
#include <vector>

#include "lockstep/job_files/internal/kubeflow.h"
#include "lockstep/job_files/internal/shell/surroundings.h"

namespace lockstep::test::launchers {

/// The first word of a container's command, where it has none of its own.
inline constexpr const char* kEntryPoint = "the image's entry point";

struct Manifest {
  std::string kind;  ///< PyTorchJob, TrainJob or JobSet.
  std::vector<Pod> pods;
  /// A sentence that says why a failure would not be certain.
  std::string doubt;
};

/// $NAME and ${NAME} are first replaced by the variables that the user gave, as envsubst does. The
/// files of the manifest's ConfigMaps are written to `world`.
Manifest read_manifest(const std::string& text, Surroundings& world);

}  // namespace lockstep::test::launchers
