#include "lockstep/mocks/sim/internal/process_globals.h"

#include <unistd.h>

#include <cstdlib>
#include <iostream>

#include <ATen/CPUGeneratorImpl.h>

namespace lockstep::test::internal {
namespace {

std::vector<char*> copy_of_environ() {
  std::vector<char*> entries;
  for (char** entry = environ; entry != nullptr && *entry != nullptr; ++entry) {
    entries.push_back(*entry);
  }
  entries.push_back(nullptr);
  return entries;
}

}  // namespace

ProcessGlobals::ProcessGlobals(const Variables& env, uint64_t seed, std::streambuf* output)
    : engine_(seed), other_output_(output) {
  std::vector<size_t> starts;
  for (const auto& [name, value] : env) {
    starts.push_back(env_text_.size());
    env_text_.append(name).append("=").append(value).push_back('\0');
  }
  for (const size_t start : starts) env_entries_.push_back(env_text_.data() + start);
  env_entries_.push_back(nullptr);
}

void ProcessGlobals::swap() {
  if (real_env_ == nullptr) {
    real_env_ = std::exchange(environ, env_entries_.data());
  } else {
    if (environ != env_entries_.data()) env_entries_ = copy_of_environ();
    environ = std::exchange(real_env_, nullptr);
  }

  auto& generator = *at::detail::getDefaultCPUGenerator().get<at::CPUGeneratorImpl>();
  generator.set_engine(std::exchange(engine_, generator.engine()));
  generator.set_next_float_normal_sample(
      std::exchange(next_float_normal_, generator.next_float_normal_sample()));
  generator.set_next_double_normal_sample(
      std::exchange(next_double_normal_, generator.next_double_normal_sample()));

  other_output_ = std::cout.rdbuf(other_output_);
}

void ProcessGlobals::replace_env(const Variables& env) {
  for (const auto& [name, value] : current_variables()) ::unsetenv(name.c_str());
  for (const auto& [name, value] : env) ::setenv(name.c_str(), value.c_str(), /*overwrite=*/1);
}

void protect_real_environment() {
  static auto* const entries = new std::vector<char*>;  // environ is read until the very end.
  if (environ != nullptr && environ == entries->data()) return;
  *entries = copy_of_environ();
  environ = entries->data();
}

}  // namespace lockstep::test::internal
