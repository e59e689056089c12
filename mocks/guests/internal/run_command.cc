#include "lockstep/mocks/guests/internal/run_command.h"

#include <fmt/format.h>

#include "lockstep/mocks/guests/internal/watched_attempt.h"
#include "lockstep/mocks/report/internal/summary.h"

namespace lockstep::test::guests {
namespace {

/// How long the launcher of a job that has crashed gets to end the other ranks, before they are
/// told.
constexpr std::chrono::seconds kLaunchersTurn(3);

struct AttemptResult {
  Report report;
  bool had_members = false;
  bool is_excusable = false;
  bool lacks_a_rank = false;

  bool failed() const { return report.outcome != Outcome::kCompleted; }
};

void set_verdict(Report& report, Outcome outcome, const std::string& message) {
  report.outcome = report.attempts.back().outcome = outcome;
  report.message = report.attempts.back().message = message;
}

void excuse(AttemptResult& attempt) {
  Report& report = attempt.report;
  report.findings.push_back(
      {.code = "process_failed",
       .message = "The command succeeded, but one of its processes did not. " + report.message});
  set_verdict(report, Outcome::kCompleted, "completed: the command ended normally");
}

/// The job is the last attempt that had ranks. What fails after a failure, such as the launcher, is
/// an effect.
Report combine(std::vector<AttemptResult> attempts, const lockstep::internal::Ending& ending) {
  std::optional<Report> whole;
  for (AttemptResult& attempt : attempts) {
    const Outcome outcome = attempt.report.outcome;
    if (attempt.is_excusable && outcome != Outcome::kDiverged && !ending.failed()) excuse(attempt);
    if (attempt.lacks_a_rank && outcome == Outcome::kMisconfigured && ending.failed()) {
      const std::string& rendezvous = attempt.report.message;
      set_verdict(attempt.report, Outcome::kCrashed,
                  fmt::format("crashed: the command {} before all ranks had joined. Its own output "
                              "has the cause.{}",
                              ending.describe(),
                              rendezvous.substr(rendezvous.find('\n'),
                                                rendezvous.rfind('\n') - rendezvous.find('\n'))));
    }
    const bool follows_failure = whole && whole->outcome != Outcome::kCompleted;
    const bool has_news =
        attempt.had_members ||
        (!follows_failure && (attempt.failed() || !whole || whole->ranks.empty()));
    if (!whole) {
      whole = std::move(attempt.report);
    } else if (has_news) {
      if (!follows_failure) whole->attempts.pop_back();
      const int restarts = whole->restarts + (follows_failure ? 1 : 0);
      internal::continue_from(std::move(*whole), attempt.report);
      whole = std::move(attempt.report);
      whole->restarts = restarts;
    } else {
      for (const Finding& finding : attempt.report.findings) {
        if (std::ranges::count(whole->findings, finding.message, &Finding::message) == 0)
          whole->findings.push_back(finding);
      }
    }
  }
  Report report = std::move(whole).value_or(Report());
  if (report.outcome == Outcome::kCompleted && ending.failed())
    set_verdict(report, Outcome::kCrashed,
                fmt::format("crashed: the command {}.", ending.describe()));
  report.trace_digest.clear();  // The machine made the schedule.
  return report;
}

/// Those that have failed may now exit, and the others learn why their groups are gone.
void let_go(const WatchedAttempt& attempt, const Report& report) {
  for (Connection* member : attempt.members) member->verdict = report.message;
  for (Connection* waiting : attempt.waiting)
    waiting->told_at = Clock::now() + (attempt.has_hung ? std::chrono::seconds(0) : kLaunchersTurn);
  for (Connection* failed : attempt.failed) {
    failed->has_ended = true;
    failed->answer({});
  }
}

}  // namespace

CommandResult run_command(const Cluster& cluster, const Launch& launch,
                          const CommandOptions& options) {
  Guests guests(cluster, launch, options);
  Launch without_processes = launch;
  without_processes.processes.clear();
  std::vector<AttemptResult> attempts;
  for (bool has_failed = false;;) {
    options.faults->next_attempt();
    WatchedAttempt attempt(guests, *options.faults, has_failed && !options.keep_going);
    const Report report =
        internal::simulate_with(&attempt, cluster, without_processes, [&] { attempt.stand_in(); },
                                {.seed = options.seed,
                                 .watchdog = std::chrono::years(1),
                                 .checks = options.checks,
                                 .timeline = options.timeline});
    attempts.push_back({report, attempt.had_members, attempt.is_excusable,
                        attempt.lacks_a_rank && (attempt.command_ending || !attempt.has_hung)});
    has_failed = attempts.back().failed() && !attempt.is_excusable;

    const auto ending = attempt.command_ending;
    if (ending || attempt.has_idled || (attempt.has_hung && !options.keep_going)) {
      const auto how = ending.value_or(lockstep::internal::Ending{.status = 1});
      return {combine(std::move(attempts), how), how.shell_status()};
    }
    let_go(attempt, report);
    if (attempt.reporting.empty()) continue;
    const auto texts = options.describe(combine(std::exchange(attempts, {}), {}));
    for (Connection* asker : attempt.reporting) asker->answer({.reply = internal::pack(texts)});
  }
}

}  // namespace lockstep::test::guests
