// The number format of training: what is converted, what runs under autocast, and how the loss is
// scaled. The Trainer's `precision` option takes a name, or an object derived from one of these.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include <torch/nn/module.h>

#include "lockstep/framework/collectives/communicator.h"
#include "lockstep/framework/data/batch.h"
#include "lockstep/framework/plan/plan.h"
#include "lockstep/framework/state/state.h"

namespace lockstep {

/// "32": leaves everything as it is.
class Precision {
 public:
  virtual ~Precision() = default;

  virtual PrecisionKind kind() const { return PrecisionKind::kFloat32; }

  virtual void convert_module(torch::nn::Module& /*module*/) const {}
  virtual Batch convert_batch(const Batch& batch) const { return batch; }
  /// The dtype that the module's steps autocast to, if any.
  virtual std::optional<at::ScalarType> autocast_dtype() const { return std::nullopt; }

  virtual at::Tensor scale_loss(const at::Tensor& loss) const { return loss; }
  /// Undoes the scaling in the gradients. Returns, the same on every rank, whether to step.
  virtual bool unscale_gradients(const std::vector<at::Tensor>& /*parameters*/,
                                 const Communicator& /*ranks*/) {
    return true;
  }
  /// Called after a batch in which optimizers were to step.
  virtual void update_scale() {}

  virtual State state_dict() const { return {}; }
  virtual void load_state_dict(const State& /*state*/) {}
};

/// "64": floating-point parameters, buffers and batches become float64.
class DoublePrecision : public Precision {
 public:
  PrecisionKind kind() const override { return PrecisionKind::kFloat64; }
  void convert_module(torch::nn::Module& module) const override;
  Batch convert_batch(const Batch& batch) const override;
};

/// "bf16-mixed".
class BFloat16MixedPrecision : public Precision {
 public:
  PrecisionKind kind() const override { return PrecisionKind::kBFloat16Mixed; }
  std::optional<at::ScalarType> autocast_dtype() const override { return at::kBFloat16; }
};

struct LossScaling {
  double init_scale = 65536;
  double growth_factor = 2;
  double backoff_factor = 0.5;
  int64_t growth_interval = 2000;
};

/// "16-mixed". An overflow on any rank skips the step and lowers the scale on all of them. Reading
/// that decision waits for the device, once per step.
class Float16MixedPrecision : public Precision {
 public:
  explicit Float16MixedPrecision(LossScaling options = {});

  PrecisionKind kind() const override { return PrecisionKind::kFloat16Mixed; }
  std::optional<at::ScalarType> autocast_dtype() const override { return at::kHalf; }
  at::Tensor scale_loss(const at::Tensor& loss) const override;
  bool unscale_gradients(const std::vector<at::Tensor>& parameters,
                         const Communicator& ranks) override;
  void update_scale() override;
  State state_dict() const override;
  void load_state_dict(const State& state) override;

  double scale() const { return scale_; }

 private:
  LossScaling options_;
  double scale_;
  int64_t steps_without_overflow_ = 0;
  bool overflowed_ = false;
};

std::shared_ptr<Precision> make_precision(PrecisionKind kind);

/// Turns autocast on for a scope, or off if there is no dtype.
class ScopedAutocast {
 public:
  ScopedAutocast(at::DeviceType device, std::optional<at::ScalarType> dtype);
  ScopedAutocast(const ScopedAutocast&) = delete;
  ScopedAutocast& operator=(const ScopedAutocast&) = delete;
  ~ScopedAutocast();

 private:
  at::DeviceType device_;
  bool was_enabled_;
  at::ScalarType previous_dtype_;
  bool cache_was_enabled_;
};

}  // namespace lockstep
