// What all the shells of one job share.
#pragma once

#include <map>
#include <memory>
#include <optional>
#include <string>

#include "lockstep/job_files/internal/refusal.h"
#include "lockstep/job_files/internal/shell/files.h"
#include "lockstep/job_files/internal/shell/scope.h"

namespace lockstep::test::launchers {

using Functions = std::map<std::string, std::shared_ptr<const Statement>>;

struct Surroundings {
  Remarks remarks;
  Budget budget;
  Files files;
  /// From the user. Each also stands in where the script assigns it something unknown.
  Variables given;
  /// The outcomes that this reading assumes, for conditions that cannot be known: line to outcome.
  std::map<int, bool> choices;
  /// From export -f, for the shells that start later.
  Functions exported_functions;

  /// Where the reading stands. A Refusal leaves it as it was at the throw, for whoever catches it.
  struct Position {
    /// The outermost condition of which both branches are being followed.
    std::optional<int> condition;
    /// A sentence that says why a failure here would not be certain.
    std::string doubt;
    int document_line = 0;  ///< Where the last here-document starts.
    std::string tested;     ///< A word with an unset variable, if the last test had one.
    int failed_exit = 0;    ///< The line of an exit with a status other than 0.
  } at;

  /// Before the same job is read again.
  void start_over() {
    remarks.clear();
    files.forget_written();
    exported_functions.clear();
    at = {};
  }
};

}  // namespace lockstep::test::launchers
