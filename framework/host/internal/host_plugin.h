// Lets a library that has been loaded into the program put a host of its own in front of the real
// one. That is how `lockstep simulate` reaches a program that links only the framework.
#pragma once

#include <string_view>

#include "lockstep/framework/collectives/label.h"
#include "lockstep/framework/host/host.h"

namespace lockstep::internal {

/// The library has its own copy of the framework, so it is handed what it needs of the program's.
struct HostPluginRequest {
  std::string_view version;  ///< It stays first, in every release.
  Host* real;
  const Label& (*current_label)();
};

inline constexpr const char* kHostPluginName = "lockstep_host_plugin";
/// The result is never destroyed.
using HostPlugin = Host*(const HostPluginRequest&);

}  // namespace lockstep::internal
