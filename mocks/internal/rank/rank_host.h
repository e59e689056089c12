// The part of a rank's Host that is the same in every mode.
#pragma once

#include "lockstep/framework/errors.h"
#include "lockstep/framework/host/internal/child_process.h"
#include "lockstep/framework/host/internal/group_options.h"
#include "lockstep/framework/host/process_group.h"
#include "lockstep/mocks/internal/rank/rank_files.h"
#include "lockstep/mocks/internal/rank/recorder.h"
#include "lockstep/mocks/internal/rank/recording_backend.h"

namespace lockstep::test::internal {

class RankHost : public Host {
 public:
  RankHost(Rank& rank, const Surroundings& surroundings)
      : rank_(rank),
        interactive_(surroundings.interactive),
        files_(rank, surroundings),
        recorder_(rank) {}

  std::optional<std::string> env(const std::string& name) const override {
    return lockstep::internal::current_variable(name);
  }
  void set_env(const std::string& name, const std::string& value) override {
    ::setenv(name.c_str(), value.c_str(), /*overwrite=*/1);
  }
  std::string host_name() const override { return rank_.record.host; }
  bool interactive() const override { return interactive_; }
  int gpu_count() const override { return rank_.gpus().device_count(); }
  GpuMemory gpu_memory(int index) const override {
    const GpuUsage usage = rank_.gpus().usage(index);
    return {usage.allocated_bytes, usage.peak_bytes, usage.total_bytes};
  }

  ProcessGroupPtr new_group(const ProcessGroupPtr& parent,
                            const SubgroupOptions& options) override {
    const std::optional<int> rank = lockstep::internal::rank_in_subgroup(*parent, options);
    if (!rank) return nullptr;
    const auto found = backends_.find(parent->getGroupName());
    if (found == backends_.end())
      throw Error("A subgroup needs a parent that this process's host has made.");
    const std::string name = options.backend.empty() ? parent->getBackendName() : options.backend;
    if (rank_.probe) rank_.probe->on_subgroup(static_cast<int>(options.ranks.size()));
    return adopt(found->second->subgroup(options.ranks, *rank, rules_for(name)));
  }

  FileSystem& files() const override { return files_; }
  void print(std::string_view text) override {
    if (rank_.check_alive()) rank_.record.output += text;
  }
  bool prints_to_terminal() const override { return false; }
  void warn(const Warning& warning) override {
    if (rank_.check_alive()) rank_.record.warnings.push_back(warning);
  }
  Observer& observer() override { return recorder_; }

 protected:
  /// Throws MisconfigurationError if the backend needs a GPU and the rank sees none.
  Rules rules_for(const std::string& backend) const {
    if (backend != "nccl" || rank_.gpus().device_count() > 0) return rules_of(backend);
    throw MisconfigurationError("NCCL needs a GPU, but this process sees none. Use gloo.");
  }

  /// Checks the options, notes them if no Trainer has, and returns the timeout in force.
  std::chrono::milliseconds prepare_to_join(const ProcessGroupOptions& options) {
    const auto timeout = lockstep::internal::check_and_get_timeout(options);
    rules_for(options.backend);
    if (rank_.record.job) return timeout;
    if (rank_.probe) rank_.probe->on_join_without_trainer(rank_.gpus());
    rank_.record.job = {.backend = options.backend,
                        .main_address = options.main_address,
                        .main_port = options.main_port,
                        .world_size = options.world_size,
                        .rank = options.rank,
                        .node_rank = rank_.record.node};
    return timeout;
  }

  ProcessGroupPtr adopt(const RecordingBackend::Ptr& backend) {
    ProcessGroupPtr group = make_process_group(backend);
    group->setGroupName(std::to_string(backends_.size()));
    backends_.emplace(group->getGroupName(), backend);
    return group;
  }

 private:
  Rank& rank_;
  bool interactive_;
  mutable RankFiles files_;
  Recorder recorder_;
  /// By group name, which a mock that wraps a backend passes on.
  std::map<std::string, RecordingBackend::Ptr> backends_;
};

}  // namespace lockstep::test::internal
