// The kind of hardware that a job runs on. The Trainer's `accelerator` option takes a name, or an
// object derived from one of these.
#pragma once

#include <c10/core/Device.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include "lockstep/framework/plan/plan.h"

namespace lockstep {

/// The device on which this process keeps its module.
inline c10::Device root_device_of(const Plan& plan) {
  if (plan.own_gpus.empty()) return c10::kCPU;
  return {c10::kCUDA, static_cast<c10::DeviceIndex>(plan.own_gpus.front())};
}

class Accelerator {
 public:
  virtual ~Accelerator() = default;

  virtual AcceleratorKind kind() const = 0;
  /// Prepares this process's root device, before anything else can touch a device.
  virtual void setup_device(c10::Device /*device*/) {}
};

class CpuAccelerator : public Accelerator {
 public:
  AcceleratorKind kind() const override { return AcceleratorKind::kCpu; }
};

class GpuAccelerator : public Accelerator {
 public:
  AcceleratorKind kind() const override { return AcceleratorKind::kGpu; }
  /// Makes it the current device, so that "cuda" without a number cannot mean another rank's GPU.
  void setup_device(c10::Device device) override {
    c10::impl::getDeviceGuardImpl(device.type())->setDevice(device);
  }
};

}  // namespace lockstep
