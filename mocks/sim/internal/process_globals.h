// The globals that each real process has to itself, and that threads would otherwise share: the
// environment, LibTorch's default generator, and the destination of std::cout.
#pragma once

#include <cstdint>
#include <optional>
#include <streambuf>
#include <string>
#include <vector>

#include <ATen/core/MT19937RNGEngine.h>

#include "lockstep/framework/host/internal/child_process.h"

namespace lockstep::test::internal {

using lockstep::internal::current_variables;

class ProcessGlobals {
 public:
  /// `output` takes what is written to std::cout, and must outlive this.
  ProcessGlobals(const Variables& env, uint64_t seed, std::streambuf* output);

  /// Exchanges these with the globals in force. Calling it again changes them back.
  void swap();

  static void replace_env(const Variables& env);

 private:
  std::string env_text_;
  std::vector<char*> env_entries_;
  char** real_env_ = nullptr;  ///< Set while swapped in.
  at::mt19937 engine_;
  std::optional<float> next_float_normal_;
  std::optional<double> next_double_normal_;
  std::streambuf* other_output_;
};

/// Keeps the real environment whole while simulated processes call setenv, which reallocates the
/// last array that it made, whoever is using it.
void protect_real_environment();

}  // namespace lockstep::test::internal
