// A host that passes every call on to another, so that a fake overrides only what it changes.
#pragma once

#include "lockstep/framework/host/host.h"

namespace lockstep {

class ForwardingHost : public Host {
 public:
  /// `target` must outlive this.
  explicit ForwardingHost(Host& target = current_host()) : target_(&target) {}
  ForwardingHost(const ForwardingHost&) = delete;
  ForwardingHost& operator=(const ForwardingHost&) = delete;

  Host& target() const { return *target_; }

  std::optional<std::string> env(const std::string& name) const override {
    return target_->env(name);
  }
  void set_env(const std::string& name, const std::string& value) override {
    target_->set_env(name, value);
  }
  std::string host_name() const override { return target_->host_name(); }
  bool interactive() const override { return target_->interactive(); }
  int free_port() const override { return target_->free_port(); }
  std::chrono::nanoseconds now() const override { return target_->now(); }
  std::chrono::system_clock::time_point time_of_day() const override {
    return target_->time_of_day();
  }
  void sleep_for(std::chrono::nanoseconds duration) override { target_->sleep_for(duration); }
  int gpu_count() const override { return target_->gpu_count(); }
  GpuMemory gpu_memory(int index) const override { return target_->gpu_memory(index); }
  void relaunch(const std::vector<Child>& children) override { target_->relaunch(children); }
  std::string spawn(const Spawn& spawn) override { return target_->spawn(spawn); }
  bool replaying() const override { return target_->replaying(); }
  std::function<void()> start_background(std::function<void()> work) override {
    return target_->start_background(std::move(work));
  }
  int run_command(const std::vector<std::string>& arguments) override {
    return target_->run_command(arguments);
  }
  ProcessGroupPtr init_process_group(const ProcessGroupOptions& options) override {
    return target_->init_process_group(options);
  }
  ProcessGroupPtr new_group(const ProcessGroupPtr& parent,
                            const SubgroupOptions& options) override {
    return target_->new_group(parent, options);
  }
  at::Tensor same_on_every_rank(const std::string& key,
                                const std::function<at::Tensor()>& make) override {
    return target_->same_on_every_rank(key, make);
  }
  void catch_signal(int signal, bool caught) override { target_->catch_signal(signal, caught); }
  int take_signal() override { return target_->take_signal(); }
  FileSystem& files() const override { return target_->files(); }
  void print(std::string_view text) override { target_->print(text); }
  bool prints_to_terminal() const override { return target_->prints_to_terminal(); }
  void warn(const Warning& warning) override { target_->warn(warning); }
  Observer& observer() override { return target_->observer(); }

 private:
  Host* target_;
};

}  // namespace lockstep
