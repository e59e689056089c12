// Selective recomputation: the results of the costly operators of one run, handed to the next.
#pragma once

#include <deque>
#include <vector>

#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/util/FunctionRef.h>

namespace lockstep::internal {

class KeptResults {
 public:
  void record(c10::function_ref<void()> run);
  /// Those that share memory with `tensor` will be computed again.
  void forget(const at::Tensor& tensor);
  /// `run` must call the same costly operators in the same order. It uses the results up.
  void replay(c10::function_ref<void()> run);

 private:
  struct Entry {
    c10::OperatorHandle op;
    std::vector<c10::IValue> results;  ///< Empty if they are forgotten.
  };

  static void on_operator(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                          torch::jit::Stack* stack);
  void intercept(c10::function_ref<void()> run);
  void forget_all(const c10::IValue& value);
  void copy_before_writing(const c10::IValue& written);

  std::deque<Entry> entries_;
  int64_t products_ = 0;
  bool replaying_ = false;
};

}  // namespace lockstep::internal
