#include "lockstep/scenarios/internal/trials.h"

#include <algorithm>

#include <ATen/Parallel.h>

#include "lockstep/framework/internal/digest.h"
#include "lockstep/scenarios/internal/report_json.h"
#include "lockstep/scenarios/scenario.h"

namespace lockstep::test::internal {

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Trial, outcome, message, killed, restarts, last_outcome, ranks,
                                   steps, digests, tensors, values)

namespace {

constexpr std::string_view kWithValues = "# with values\n";

// A later attempt may well get past a race, but only a fault is a reason to restart.
const Attempt& decisive_attempt(const Report& report) {
  return *std::find_if(report.attempts.begin(), report.attempts.end() - 1, [](const Attempt& each) {
    return !each.killed && each.outcome != Outcome::kPreempted;
  });
}

Trial trial_of(const ScenarioResult& result, bool only_last_attempt, bool with_values) {
  const Report& report = result.report;
  const Attempt& attempt = only_last_attempt ? report.attempts.back() : decisive_attempt(report);
  Trial seen{.outcome = attempt.outcome,
             .message = attempt.message,
             .killed = attempt.killed,
             .restarts = static_cast<int>(&attempt - report.attempts.data()),
             .last_outcome = report.outcome,
             .ranks = report.world_size};
  for (const RankReport& rank : report.ranks) {
    seen.steps = std::max(seen.steps, rank.steps);
    seen.digests.push_back(rank.weights_digest);
  }
  for (const auto& [name, tensor] : report.weights) {
    const at::Tensor values = tensor.contiguous();
    const std::string_view bytes(static_cast<const char*>(values.data_ptr()), values.nbytes());
    seen.tensors.emplace_back(name, lockstep::internal::Digest().add(bytes).value());
  }
  if (with_values) seen.values = report_json(result, /*with_weights=*/true)["weights"];
  return seen;
}

std::string serve(const std::string& file, bool only_last_attempt, const std::string& yaml) {
  at::set_num_threads(1);  // A thread pool does not survive a fork.
  Trial seen;
  try {
    seen = trial_of(run_scenario(parse_scenario(yaml, file), {.mode = RunMode::kSim}),
                    only_last_attempt, yaml.starts_with(kWithValues));
  } catch (const ScenarioError& error) {
    seen.outcome = seen.last_outcome = Outcome::kMisconfigured;
    seen.message = error.what();
  }
  Json reply;
  to_json(reply, seen);  // By name, since GCC may have decided earlier that no conversion exists.
  return to_text(reply);
}

Trial read_reply(const Reply& reply) {
  if (!reply.died) return Json::parse(reply.text).get<Trial>();
  return {.outcome = Outcome::kCrashed,
          .message = "crashed: the process that ran the simulation " + reply.text,
          .worker_died = true,
          .last_outcome = Outcome::kCrashed};
}

}  // namespace

Trials::Trials(std::string file, int workers, bool only_last_attempt)
    : workers_(workers, [name = std::move(file), only_last_attempt](const auto& yaml) {
        return serve(name, only_last_attempt, yaml);
      }) {}

Trial Trials::observe(const Json& scenario, bool with_values) {
  Trial seen;
  workers_.search(
      1, [&](int64_t) { return std::string(with_values ? kWithValues : "") + to_yaml(scenario); },
      [&](int64_t, const Reply& reply) {
        seen = read_reply(reply);
        return true;
      });
  return seen;
}

void Trials::search(int64_t count, const std::function<Json(int64_t)>& variation,
                    const std::function<bool(int64_t, const Trial&)>& wanted) {
  workers_.search(
      count, [&](int64_t index) { return to_yaml(variation(index)); },
      [&](int64_t index, const Reply& reply) { return wanted(index, read_reply(reply)); });
}

}  // namespace lockstep::test::internal
