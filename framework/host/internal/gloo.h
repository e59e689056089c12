// Makes LibTorch's Gloo backend. Only gloo.cc sees its header, which needs gloo_declarations/.
#pragma once

#include <chrono>
#include <functional>
#include <optional>
#include <string>
#include <vector>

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
  /// For the Flight Recorder: the group's name, and its members' ranks in the whole job.
  std::string name;
  std::vector<uint64_t> members;
};

c10::intrusive_ptr<c10d::Backend> make_gloo_backend(const BackendOptions& options);

/// If `work` is one of Gloo's collectives and fails, `callback` runs on one of Gloo's threads.
void on_gloo_failure(c10d::Work& work, std::function<void()> callback);

}  // namespace lockstep::internal
