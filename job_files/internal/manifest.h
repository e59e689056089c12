// Reads the PyTorchJob in a Kubernetes manifest, which may be YAML with several documents, or JSON.
#pragma once

#include <string>

#include "lockstep/job_files/internal/kubeflow.h"

namespace lockstep::test::launchers {

PyTorchJob read_manifest(const std::string& text);

}  // namespace lockstep::test::launchers
