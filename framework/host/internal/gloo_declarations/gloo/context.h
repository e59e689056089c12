// LibTorch contains Gloo but ships none of its headers, five of which ProcessGroupGloo.hpp
// includes. This folder declares just what that header names. None of it is called from here.
#pragma once

#include <chrono>

namespace gloo {

class Context {
 public:
  void setTimeout(std::chrono::milliseconds timeout);
};

}  // namespace gloo
