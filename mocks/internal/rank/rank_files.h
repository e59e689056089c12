// The disk as one rank sees it. Files are real, so that they outlive a run, but each
// access is a point at which another rank may run, and a killed process changes nothing.
#pragma once

#include "lockstep/framework/host/file_system.h"
#include "lockstep/mocks/internal/rank/rank.h"

namespace lockstep::test::internal {

/// What all ranks of a job find around them.
struct Surroundings {
  bool interactive = false;
  std::filesystem::path working_directory;
  std::map<std::string, std::string> launcher_files;  ///< By path. They are on no disk.
};

class RankFiles final : public FileSystem {
 public:
  RankFiles(Rank& rank, const Surroundings& surroundings)
      : rank_(rank),
        launcher_files_(surroundings.launcher_files),
        disk_(surroundings.working_directory) {}

  bool exists(const Path& path) override {
    take_turn();
    return launcher_files_.contains(path) || disk_.exists(path);
  }
  std::string read(const Path& path) override {
    take_turn();
    const auto found = launcher_files_.find(path);
    return found != launcher_files_.end() ? found->second : disk_.read(path);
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
    // No log is a zip archive.
    const bool is_checkpoint =
        bytes.starts_with("PK") || path.string().ends_with(".safetensors.partial");
    if (is_checkpoint && !rank_.before_death_in_checkpoint.empty()) {
      for (const auto& last_act : rank_.before_death_in_checkpoint) last_act();
      rank_.die("It was killed by SIGKILL while writing " + path.string() + ".");
    }
    append(path, bytes.substr(bytes.size() / 2));
  }
  void append(const Path& path, std::string_view bytes) override {
    if (take_turn()) disk_.append(path, bytes);
  }
  // The machine outlives its ranks, so there is nothing to make durable.
  void sync(const Path& /*path*/) override { take_turn(); }
  void rename(const Path& from, const Path& to) override {
    if (take_turn()) disk_.rename(from, to);
  }
  void remove(const Path& path) override {
    if (take_turn()) disk_.remove(path);
  }
  std::unique_ptr<OpenFile> open(const Path& path) override {
    take_turn();
    return disk_.open(path);
  }
  bool is_folder(const Path& path) override {
    take_turn();
    return disk_.is_folder(path);
  }
  void remove_folder(const Path& folder) override {
    if (take_turn()) disk_.remove_folder(folder);
  }

 private:
  bool take_turn() {
    rank_.yield();
    return !rank_.record.killed;
  }

  Rank& rank_;
  const std::map<std::string, std::string>& launcher_files_;
  DiskFileSystem disk_;
};

}  // namespace lockstep::test::internal
