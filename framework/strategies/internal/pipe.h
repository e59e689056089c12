// Moves tensors between the stages of one pipeline, whose receivers know nothing of them
// beforehand.
#pragma once

#include "lockstep/framework/collectives/communicator.h"

namespace lockstep::internal {

/// A tensor may be undefined. It arrives as a leaf on the receiver's device, and requires a
/// gradient if the original does.
class Pipe {
 public:
  Pipe() = default;
  explicit Pipe(Communicator stages) : stages_(std::move(stages)) {}

  const Communicator& stages() const { return stages_; }

  void send(const at::Tensor& tensor, int to, std::string_view purpose, CallSite site) const;
  at::Tensor receive(int from, std::string_view purpose, CallSite site) const;
  /// Only the root's `tensor` is read.
  at::Tensor broadcast(const at::Tensor& tensor, int root, std::string_view purpose,
                       CallSite site) const;

 private:
  Communicator stages_;
};

}  // namespace lockstep::internal
