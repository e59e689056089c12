// What a process can learn about the place where it runs. This is the read-only part of Host, and
// all that cluster detection and device selection need.
#pragma once

#include <filesystem>
#include <optional>
#include <string>

namespace lockstep {

class Machine {
 public:
  virtual ~Machine() = default;

  /// The value of an environment variable, or nothing if it is unset.
  virtual std::optional<std::string> env(const std::string& name) const = 0;
  virtual std::string host_name() const = 0;
  /// The GPUs that this process can see, after CUDA_VISIBLE_DEVICES.
  virtual int gpu_count() const = 0;
  /// True in a notebook or REPL, where the program cannot be started again.
  virtual bool interactive() const = 0;
  /// A TCP port on which nothing listens at this moment.
  virtual int free_port() const = 0;
  /// A whole file. Throws IoError, naming the path and the cause.
  virtual std::string read_file(const std::filesystem::path& path) const = 0;
};

}  // namespace lockstep
