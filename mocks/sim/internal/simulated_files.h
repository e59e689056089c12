// The disk as one simulated process sees it. Files are real, so that they outlive a run, but each
// access is a point at which another rank may run, and a killed process changes nothing.
#pragma once

#include "lockstep/framework/host/file_system.h"
#include "lockstep/mocks/sim/internal/process.h"

namespace lockstep::test::internal {

class SimulatedFiles final : public FileSystem {
 public:
  explicit SimulatedFiles(Process& process)
      : process_(process), disk_(process.world().working_directory) {}

  bool exists(const Path& path) override {
    take_turn();
    return launcher_files().contains(path) || disk_.exists(path);
  }
  std::string read(const Path& path) override {
    take_turn();
    const auto found = launcher_files().find(path);
    return found != launcher_files().end() ? found->second : disk_.read(path);
  }
  std::vector<std::string> list(const Path& folder) override {
    take_turn();
    return disk_.list(folder);
  }
  void create_directories(const Path& folder) override {
    if (take_turn()) disk_.create_directories(folder);
  }
  void write(const Path& path, std::string_view bytes) override {
    if (!take_turn()) return;
    // In two halves, since other processes can see a file that is being written.
    disk_.write(path, bytes.substr(0, bytes.size() / 2));
    const bool is_checkpoint = bytes.starts_with("PK");  // A zip archive, as no log is.
    if (is_checkpoint && !process_.before_death_in_checkpoint.empty()) {
      for (const auto& last_act : process_.before_death_in_checkpoint) last_act();
      process_.die("It was killed by SIGKILL while writing " + path.string() + ".");
    }
    append(path, bytes.substr(bytes.size() / 2));
  }
  void append(const Path& path, std::string_view bytes) override {
    if (take_turn()) disk_.append(path, bytes);
  }
  // The machine outlives its simulated processes, so there is nothing to make durable.
  void sync(const Path& /*path*/) override { take_turn(); }
  void rename(const Path& from, const Path& to) override {
    if (take_turn()) disk_.rename(from, to);
  }
  void remove(const Path& path) override {
    if (take_turn()) disk_.remove(path);
  }

 private:
  bool take_turn() {
    if (process_.supervision == nullptr) process_.world().scheduler.yield();
    return !process_.killed();
  }
  const std::map<std::string, std::string>& launcher_files() const {
    return process_.world().launch.files;
  }

  Process& process_;
  DiskFileSystem disk_;
};

}  // namespace lockstep::test::internal
