// A Machine made of plain values, to test cluster detection and resolving without a simulator.
//
//   FakeMachine machine;
//   machine.gpus = 2;
//   machine.variables = {{"SLURM_NTASKS", "2"}, ...};
#pragma once

#include <map>
#include <optional>
#include <string>

#include "lockstep/framework/errors.h"
#include "lockstep/framework/host/machine.h"
#include "lockstep/framework/host/variables.h"

namespace lockstep::test {

class FakeMachine : public Machine {
 public:
  explicit FakeMachine(int gpus = 0, Variables variables = {})
      : gpus(gpus), variables(std::move(variables)) {}

  std::optional<std::string> env(const std::string& name) const override {
    const auto found = variables.find(name);
    return found == variables.end() ? std::nullopt : std::optional(found->second);
  }
  std::string host_name() const override { return host; }
  int gpu_count() const override { return gpus; }
  bool interactive() const override { return is_interactive; }
  int free_port() const override { return port; }
  std::string read_file(const std::filesystem::path& path) const override {
    const auto found = files.find(path.string());
    if (found == files.end()) throw IoError("Cannot read " + path.string() + ": no such file.");
    return found->second;
  }

  int gpus;
  Variables variables;
  std::string host = "node0";
  bool is_interactive = false;
  int port = 45678;
  std::map<std::string, std::string> files;
};

}  // namespace lockstep::test
