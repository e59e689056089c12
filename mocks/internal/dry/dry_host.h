// The Host of one rank of a dry run. It looks as if torchrun had started it, and reaches nothing
// outside but files.
#pragma once

#include "lockstep/framework/host/forwarding_host.h"
#include "lockstep/mocks/internal/dry/dry_backend.h"

namespace lockstep::test::internal {

struct DryCluster {
  int nodes = 1;
  /// 0 for a process that no launcher has started.
  int ranks_per_node = 0;
  int gpus_per_node = 1;
  int64_t gpu_memory_bytes = 0;
  int64_t workspace_bytes = 0;
  DryOptions options;
};

/// What a Trainer needs to make its plan.
class PlanningHost : public ForwardingHost {
 public:
  PlanningHost(const DryCluster& cluster, int rank);

  std::optional<std::string> env(const std::string& name) const override;
  void set_env(const std::string& name, const std::string& value) override { env_[name] = value; }
  bool interactive() const override { return false; }
  int free_port() const override { return 29500; }
  int gpu_count() const override { return gpus_; }
  void print(std::string_view /*text*/) override {}
  void warn(const Warning& warning) override { warnings.push_back(warning); }

  std::vector<Warning> warnings;

 private:
  Variables env_;
  int gpus_;
};

class DryHost final : public PlanningHost, private Observer {
 public:
  DryHost(const DryCluster& cluster, int rank, Exchange& exchange);

  DryGpus& gpus() { return dry_; }

  GpuMemory gpu_memory(int index) const override;
  void sleep_for(std::chrono::nanoseconds /*duration*/) override {}
  void relaunch(const std::vector<Child>& children) override;
  std::string spawn(const Spawn& spawn) override;
  int run_command(const std::vector<std::string>& /*arguments*/) override { return 0; }
  ProcessGroupPtr init_process_group(const ProcessGroupOptions& options) override;
  ProcessGroupPtr new_group(const ProcessGroupPtr& parent, const SubgroupOptions& options) override;
  void catch_signal(int /*signal*/, bool /*caught*/) override {}
  int take_signal() override { return 0; }
  Observer& observer() override { return *this; }

  /// Before each training batch, and before its tensors go to the GPU.
  std::function<void()> before_batch;

 private:
  void on_train_batch(int64_t index) override;
  void on_training_step() override;
  void on_failure(const std::exception& /*error*/) override { dry_.close(); }
  ProcessGroupPtr join(const std::string& backend, int rank, std::vector<int> world_ranks);

  Exchange& exchange_;
  std::shared_ptr<GpuProcess> process_;
  DryGpus dry_;
  ScopedGpuProcess gpu_scope_{process_};
  std::map<std::vector<int>, int> groups_made_;
  ScopedHost scope_{*this};
};

}  // namespace lockstep::test::internal
