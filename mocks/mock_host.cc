#include "lockstep/mocks/mock_host.h"

#include <c10/util/ScopeExit.h>

#include "lockstep/framework/host/internal/group_options.h"
#include "lockstep/framework/host/process_group.h"

namespace lockstep::test {

using ::testing::Invoke;
using ::testing::NiceMock;

MockHost::MockHost(Calls calls) : alone_(calls == Calls::kStandAlone) {
  ON_CALL(*this, init_process_group).WillByDefault(Invoke(this, &MockHost::connect));
  ON_CALL(*this, new_group).WillByDefault(Invoke(this, &MockHost::subgroup));
  ON_CALL(*this, warn).WillByDefault(Invoke(&target(), &Host::warn));
  ON_CALL(*this, spawn).WillByDefault([this](const Spawn& call) {
    if (!alone_) return target().spawn(call);
    const auto restore = c10::make_scope_exit([this, own = variables_] { variables_ = own; });
    for (const auto& [name, value] : call.workers.front().variables) set_env(name, value);
    return call.work(call.input());
  });
  if (alone_) return;
  ON_CALL(*this, relaunch).WillByDefault(Invoke(&target(), &Host::relaunch));
  ON_CALL(*this, run_command).WillByDefault(Invoke(&target(), &Host::run_command));
}

MockHost::~MockHost() {
  for (const auto& backend : backends_) ::testing::Mock::VerifyAndClearExpectations(backend.get());
}

std::optional<std::string> MockHost::env(const std::string& name) const {
  const auto found = variables_.find(name);
  return found != variables_.end() ? found->second : target().env(name);
}

void MockHost::set_env(const std::string& name, const std::string& value) {
  if (!alone_) return target().set_env(name, value);
  variables_[name] = value;
}

ProcessGroupPtr MockHost::connect(const ProcessGroupOptions& options) {
  const ProcessGroupPtr real = alone_ ? nullptr : target().init_process_group(options);
  if (!alone_ && !real) return nullptr;
  const auto& backend = backends_.emplace_back(
      alone_ ? c10::make_intrusive<NiceMock<MockBackend>>(options.rank, options.world_size,
                                                          options.backend)
             : c10::make_intrusive<NiceMock<MockBackend>>(real->getDefaultBackend()));
  if (expect_) expect_(*backend);
  ProcessGroupPtr group = make_process_group(backend);
  spied_groups_[group] = real;
  return group;
}

ProcessGroupPtr MockHost::subgroup(const ProcessGroupPtr& parent, const SubgroupOptions& options) {
  if (!alone_) {
    const auto spied = spied_groups_.find(parent);
    return target().new_group(spied != spied_groups_.end() ? spied->second : parent, options);
  }
  const std::optional<int> rank = lockstep::internal::rank_in_subgroup(*parent, options);
  if (!rank) return nullptr;
  const int size =
      options.ranks.empty() ? parent->getSize() : static_cast<int>(options.ranks.size());
  return make_process_group(c10::make_intrusive<NiceMock<MockBackend>>(
      *rank, size, options.backend.empty() ? parent->getBackendName() : options.backend));
}

}  // namespace lockstep::test
