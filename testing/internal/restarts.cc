#include "lockstep/testing/internal/restarts.h"

#include <algorithm>

#include "lockstep/framework/internal/text.h"

namespace lockstep::test::internal {
namespace {

constexpr int kMostRestartsByAgents = 1000;

bool asked_for_requeue(const Report& attempt) {
  return std::ranges::any_of(attempt.commands, [](const std::vector<std::string>& command) {
    return command.size() > 1 && command[0] == "scontrol" && command[1] == "requeue";
  });
}

}  // namespace

Launch Restarts::launch(const Launcher& launcher, const Cluster& cluster) {
  using lockstep::internal::parse_integer;
  Launch started = test::launch(launcher, cluster, of_job_);
  time_limit_ = started.time_limit;
  agents_limit_ = 0;
  // Listed processes may have torchrun's variables, but they have no agent.
  if (std::holds_alternative<ManualLauncher>(launcher)) return started;
  for (ProcessSpec& process : started.processes) {
    const auto limit = process.env.find("TORCHELASTIC_MAX_RESTARTS");
    if (limit == process.env.end()) continue;
    agents_limit_ = std::min(parse_integer(limit->second).value_or(0), kMostRestartsByAgents);
    std::string& count = process.env["TORCHELASTIC_RESTART_COUNT"];
    count = std::to_string(parse_integer(count).value_or(0) + by_agents_);
  }
  return started;
}

bool Restarts::follow(const Report& attempt, int limit) {
  if (attempt.outcome == Outcome::kCompleted || attempt.outcome == Outcome::kMisconfigured ||
      attempt.outcome == Outcome::kDiverged) {
    return false;
  }
  elapsed_ += std::chrono::round<std::chrono::nanoseconds>(
      std::chrono::duration<double>(attempt.virtual_seconds));
  const bool job_is_over =
      asked_for_requeue(attempt) || (time_limit_ && elapsed_ >= time_limit_->length);
  if (!job_is_over && by_agents_ < agents_limit_) {
    ++by_agents_;
  } else if (count_ < limit) {
    ++of_job_;
    by_agents_ = 0;
    elapsed_ = {};
  } else {
    return false;
  }
  ++count_;
  return true;
}

}  // namespace lockstep::test::internal
