// The socket at which guests reach their supervisor. It is in no file system, and lets in only
// processes of the same user.
#pragma once

#include <sys/types.h>

#include <optional>
#include <string>

#include "lockstep/framework/host/internal/descriptor.h"

namespace lockstep::test::guests {

class Door {
 public:
  struct Arrival {
    int descriptor;
    pid_t pid;
  };

  /// Throws IoError.
  Door();
  /// Returns a descriptor, or throws IoError.
  static int knock(const std::string& name);

  const std::string& name() const { return name_; }
  int descriptor() const { return socket_.get(); }
  /// Does not wait.
  std::optional<Arrival> admit() const;

 private:
  lockstep::internal::Descriptor socket_;
  std::string name_;
};

}  // namespace lockstep::test::guests
