// Names the use of a parameter whose values are on other ranks, which would otherwise show only as
// NaN, far from its cause.
#pragma once

#include "lockstep/framework/strategies/internal/operator_watch.h"
#include "lockstep/framework/strategies/strategy.h"

namespace lockstep::internal {

/// A use that spoils a loss or an evaluation is refused. Any other is warned of, once.
class PlaceholderWatch {
 public:
  /// For the sentence "... uses NAME outside `place`, but `cause`".
  PlaceholderWatch(std::string place, std::string cause);

  void add(const std::string& name, const at::Tensor& placeholder) {
    watch_.add(name, placeholder);
  }

  at::Tensor training_step(const std::function<at::Tensor()>& step);
  Batch evaluation_step(const std::function<Batch()>& step);
  /// Before the backward pass of a loss.
  void check(const at::Tensor& loss);
  /// Of what has been used since the last of these calls.
  void warn();
  void refuse_if_used() const;

 private:
  template <typename Result>
  Result run(const std::function<Result()>& step);

  std::string place_;
  std::string cause_;
  std::string used_;
  bool warned_ = false;
  OperatorWatch watch_;
};

}  // namespace lockstep::internal
