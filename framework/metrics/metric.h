// A value over all the data of all ranks, however that data is split. To write one:
//
//   class MeanError : public lockstep::MetricOf<MeanError> {
//    public:
//     MeanError() {
//       add_state("total", torch::zeros({}, torch::kDouble), lockstep::Reduce::kSum);
//       add_state("count", torch::zeros({}, torch::kLong), lockstep::Reduce::kSum);
//     }
//
//    private:
//     void accumulate(const lockstep::MetricInputs& inputs) override {
//       const auto [preds, target] = inputs.take<2>();
//       mutable_state("total") += (preds - target).sum();
//       mutable_state("count") += target.numel();
//     }
//     torch::Tensor evaluate() const override { return state("total") / state("count"); }
//   };
#pragma once

#include <memory>
#include <optional>
#include <source_location>

#include "lockstep/framework/metrics/accumulator.h"

namespace lockstep {

class Metric : public Accumulator {
 public:
  /// The value of all updates since the last reset, on all ranks. Every rank must call it, also one
  /// that has seen no data. Updates can go on afterwards.
  at::Tensor compute(CallSite site = std::source_location::current()) {
    at::Tensor value;
    read_reduced([&] { value = evaluate(); }, site);
    return value;
  }

  /// Updates, and returns the value of this rank's batch alone. Starts no collective.
  template <MetricInput... Inputs>
  at::Tensor forward(const Inputs&... inputs) {
    return forward(MetricInputs(inputs...));
  }
  at::Tensor forward(const MetricInputs& inputs) {
    at::Tensor value;
    read_batch(inputs, [&] { value = evaluate(); });
    return value;
  }

  /// A copy with states of its own, as the copy constructor makes.
  std::shared_ptr<Metric> clone() const {
    return std::static_pointer_cast<Metric>(clone(std::nullopt));
  }
  std::shared_ptr<torch::nn::Module> clone(const std::optional<at::Device>& device) const override =
      0;

 private:
  /// The value of the states, which have been reduced, even if there is only one rank.
  virtual at::Tensor evaluate() const = 0;
};

/// The base of a metric named `Derived`, which it can then clone.
template <typename Derived, typename Base = Metric>
class MetricOf : public Base {
 public:
  std::shared_ptr<Derived> clone() const {
    return std::make_shared<Derived>(static_cast<const Derived&>(*this));
  }
  std::shared_ptr<torch::nn::Module> clone(const std::optional<at::Device>& device) const override {
    const std::shared_ptr<Derived> copy = clone();
    if (device) copy->to(*device);
    return copy;
  }

 private:
  friend Derived;

  template <typename... Arguments>
  explicit MetricOf(const Arguments&... arguments) : Base(arguments...) {}
  MetricOf(const MetricOf&) = default;
};

}  // namespace lockstep
