// The report of a job that was refused before any process started.
#pragma once

#include <string>

#include "lockstep/job_files/job_file.h"
#include "lockstep/mocks/report/report.h"

namespace lockstep::test::internal {

/// A job file's warnings become findings, since they often say why it was refused.
inline Report refused(const MisconfigurationError& error) {
  Report report{.outcome = Outcome::kMisconfigured,
                .message = std::string("misconfigured: ") + error.what()};
  if (const auto* of_file = dynamic_cast<const JobFileError*>(&error)) {
    for (const auto& [code, message] : of_file->warnings()) {
      report.findings.push_back({.code = code, .message = message});
    }
  }
  return report;
}

}  // namespace lockstep::test::internal
