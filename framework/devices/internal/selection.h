// Turns the `devices` and `gpus` options into GPU ids.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "lockstep/framework/devices/devices.h"

namespace lockstep::internal {

inline constexpr int kMaxDevicesPerNode = 65536;

/// What `devices` and `gpus` ask for on each node.
struct DeviceSelection {
  std::optional<int> count;  ///< Unset means all. Only `gpus` can ask for 0.
  std::vector<int> ids;      ///< Empty unless the user named them.
  bool from_gpus = false;    ///< The older option was used, which also chooses the accelerator.
  std::string option = "devices";
  std::string written = "auto";

  /// Such as "devices=[1, 3]", for messages.
  std::string setting() const { return option + "=" + written; }
};

/// Throws MisconfigurationError if both options are given, or one is malformed.
DeviceSelection parse_devices(const Devices& devices, const Devices& gpus);

/// The ids of the selected GPUs, the root first. Throws MisconfigurationError if one is missing.
/// `visible_devices` is the value of CUDA_VISIBLE_DEVICES, for that message.
std::vector<int> select_gpus(const DeviceSelection& selection, int visible_gpus,
                             const std::optional<std::string>& visible_devices = {});

}  // namespace lockstep::internal
