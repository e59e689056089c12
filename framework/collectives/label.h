// Says what the calling thread's collectives are for and where they were asked for. Backends pair
// collectives by order alone; labels let the harness tell when the wrong two have met.
//
//   const ScopedLabel label("my statistics");
//   group->allreduce(tensors)->wait();
#pragma once

#include <source_location>
#include <string_view>

#include "lockstep/framework/internal/inherited.h"

namespace lockstep {

struct CallSite {
  CallSite() = default;
  CallSite(const std::source_location& location)  // Implicit, to be a default argument.
      : file(location.file_name()), line(static_cast<int>(location.line())) {}
  /// `file_name` must outlive the job.
  CallSite(const char* file_name, int line_number) : file(file_name), line(line_number) {}

  const char* file = "";
  int line = 0;  ///< 0 if unknown.
};

struct Label {
  std::string_view purpose;  ///< Empty for a plain collective.
  CallSite site;
};

/// The innermost ScopedLabel of this thread, or an empty label. A backward pass has that of the
/// thread that started it.
const Label& current_label();

class ScopedLabel {
 public:
  /// `purpose` must outlive the scope.
  explicit ScopedLabel(std::string_view purpose, CallSite site = std::source_location::current());
  ScopedLabel(const ScopedLabel&) = delete;
  ScopedLabel& operator=(const ScopedLabel&) = delete;

 private:
  Label label_;
  internal::Inherited<const Label> scope_;
};

}  // namespace lockstep
