// Notices the operators that a thread runs on chosen memory. A user's code holds plain tensors, so
// only the dispatcher can tell that it has used one whose values are on other ranks.
#pragma once

#include <functional>
#include <string>
#include <unordered_map>

#include <ATen/core/Tensor.h>
#include <ATen/record_function.h>

namespace lockstep::internal {

/// It must end on the thread on which it began, and its listeners must not throw.
class OperatorWatch {
 public:
  /// Making a view, or asking for a shape, is none of these.
  enum class Use { kRead, kReadEachElement, kChangeInPlace };
  /// Called before the operator runs. Those that it runs itself are not watched.
  using OnUse = std::function<void(const std::string& name, const at::Tensor& tensor, Use use)>;

  explicit OperatorWatch(OnUse on_use, std::function<void()> on_collective = {});
  OperatorWatch(const OperatorWatch&) = delete;
  OperatorWatch& operator=(const OperatorWatch&) = delete;
  ~OperatorWatch();

  /// Watches all of the tensor's storage, and keeps it alive.
  void add(const std::string& name, const at::Tensor& tensor);

 private:
  static std::unique_ptr<at::ObserverContext> on_operator(const at::RecordFunction& call);
  /// Undefined unless the argument is, or holds, a watched tensor.
  at::Tensor watched_in(const c10::IValue& argument) const;
  void look_at(const at::RecordFunction& call) const;

  OnUse on_use_;
  std::function<void()> on_collective_;
  std::unordered_map<const void*, std::pair<std::string, c10::Storage>> watched_;
};

}  // namespace lockstep::internal
