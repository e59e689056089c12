// A host for GoogleMock expectations, which is the calling thread's for as long as it lives. Make
// it before the Trainer, on its own or inside one rank of a run.
//
//   NiceMock<MockHost> host(Calls::kGoThrough);
//   host.on_backend([](MockBackend& backend) { EXPECT_CALL(backend, barrier).Times(2); });
//   EXPECT_CALL(host, init_process_group(Field(&ProcessGroupOptions::world_size, 2)));
#pragma once

#include <functional>
#include <map>

#include <gmock/gmock.h>

#include "lockstep/framework/host/forwarding_host.h"
#include "lockstep/mocks/mock_backend.h"

namespace lockstep::test {

/// What becomes of a call that no expectation gives an action.
enum class Calls {
  /// No process is started, no connection is opened and no variable is changed outside the mock.
  kStandAlone,
  /// It reaches the host that was current before, so that the mock only spies.
  kGoThrough,
};

class MockHost : public ForwardingHost {
 public:
  explicit MockHost(Calls calls = Calls::kStandAlone);
  ~MockHost() override;

  /// `expect` gets the backend of each group that init_process_group makes, before its first
  /// collective. Its expectations are verified, at the latest, when this host is destroyed.
  void on_backend(std::function<void(MockBackend&)> expect) { expect_ = std::move(expect); }

  MOCK_METHOD(ProcessGroupPtr, init_process_group, (const ProcessGroupOptions&), (override));
  MOCK_METHOD(ProcessGroupPtr, new_group, (const ProcessGroupPtr&, const SubgroupOptions&),
              (override));
  MOCK_METHOD(void, relaunch, (const std::vector<Child>&), (override));
  /// Standing alone, it does the first worker's work in this process.
  MOCK_METHOD(std::string, spawn, (const Spawn&), (override));
  MOCK_METHOD(int, run_command, (const std::vector<std::string>&), (override));
  MOCK_METHOD(void, warn, (const Warning&), (override));

  std::optional<std::string> env(const std::string& name) const override;
  void set_env(const std::string& name, const std::string& value) override;

 private:
  ProcessGroupPtr connect(const ProcessGroupOptions& options);
  ProcessGroupPtr subgroup(const ProcessGroupPtr& parent, const SubgroupOptions& options);

  bool alone_;
  Variables variables_;
  std::function<void(MockBackend&)> expect_;
  std::vector<c10::intrusive_ptr<MockBackend>> backends_;
  std::map<ProcessGroupPtr, ProcessGroupPtr> spied_groups_;
  ScopedHost scope_{*this};
};

}  // namespace lockstep::test
