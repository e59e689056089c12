// Makes LibTorch's Gloo backend. Only gloo.cc sees its header, which needs gloo_declarations/.
#pragma once

#include <chrono>
#include <optional>
#include <string>

#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <torch/csrc/distributed/c10d/Store.hpp>

namespace lockstep::internal {

struct BackendOptions {
  c10::intrusive_ptr<c10d::Store> store;
  int rank = 0;
  int size = 1;
  std::chrono::milliseconds timeout;
  std::optional<std::string> interface;  ///< Network interfaces, separated by commas.
  bool loopback_only = false;
};

c10::intrusive_ptr<c10d::Backend> make_gloo_backend(const BackendOptions& options);

}  // namespace lockstep::internal
