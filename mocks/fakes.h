// Scoped changes to what the framework sees of the machine. Each holds for the calling thread, or
// the calling rank of a run, and is undone when its scope ends, also by an exception.
//
//   const ScopedEnv slurm({{"SLURM_NTASKS", "2"}, {"MASTER_PORT", std::nullopt}});
//   const ScopedGpuCount gpus(16);
//   EXPECT_THROW(Trainer({.gpus = {1, 19}}), MisconfigurationError);
#pragma once

#include <map>

#include "lockstep/framework/host/forwarding_host.h"

namespace lockstep::test {

/// Sets variables, and unsets those without a value. What the framework sets meanwhile is undone
/// too. The process's real environment, and so getenv, is left alone.
class ScopedEnv final : private ForwardingHost {
 public:
  using Changes = std::map<std::string, std::optional<std::string>>;
  explicit ScopedEnv(Changes changes) : changes_(std::move(changes)) {}

 private:
  std::optional<std::string> env(const std::string& name) const override {
    const auto found = changes_.find(name);
    return found != changes_.end() ? found->second : target().env(name);
  }
  void set_env(const std::string& name, const std::string& value) override {
    changes_[name] = value;
  }

  Changes changes_;
  ScopedHost scope_{*this};
};

/// Only the count is faked. For GPUs that hold tensors, use test::run.
class ScopedGpuCount final : private ForwardingHost {
 public:
  explicit ScopedGpuCount(int count) : count_(count) {}

 private:
  int gpu_count() const override { return count_; }

  int count_;
  ScopedHost scope_{*this};
};

/// As in a notebook or REPL.
class ScopedInteractive final : private ForwardingHost {
 public:
  explicit ScopedInteractive(bool on = true) : on_(on) {}

 private:
  bool interactive() const override { return on_; }

  bool on_;
  ScopedHost scope_{*this};
};

}  // namespace lockstep::test
