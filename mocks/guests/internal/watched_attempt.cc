#include "lockstep/mocks/guests/internal/watched_attempt.h"

#include "lockstep/mocks/guests/internal/process_tree.h"

namespace lockstep::test::guests {
namespace {

using namespace std::chrono_literals;
using internal::ProcessRecord, internal::SimulatedProcess, internal::World;
using Activity = GuestStandIn::State;

/// How long the other ranks may run on after a failure, so that the report can say where they stop.
/// Also how long a rank that has destroyed its groups has to show that it did so in failing.
constexpr auto kGrace = 10s;
/// How long a launcher may take between starting one rank and the next.
constexpr auto kBetweenStarts = 2s;
/// The least that ranks wait for a process that might be one of them, and does nothing.
constexpr std::chrono::milliseconds kShortestRendezvous = 10min;

}  // namespace

void WatchedAttempt::stand_in() { stand_ins_.at(SimulatedProcess::current().record.index).serve(); }

void WatchedAttempt::wait(World& world) {
  const auto adopt = [&](Connection& connection) {
    SimulatedProcess& process = SimulatedProcess::start(world, {.node = connection.node});
    connection.stand_in = &stand_ins_.emplace_back(process, connection, guests_.stores, faults_);
  };
  try {
    for (auto longest = 0ms; !error_; longest = 20ms) {
      // In this order, so that all that a process said before it ended has been heard.
      command_ending = guests_.ending();
      if (guests_.listen(longest, adopt)) {
        last_heard_ = Clock::now();
        return;
      }
      if (has_stopped(world)) return;
    }
  } catch (const std::exception&) {  // It would end the thread that has the baton.
    error_ = std::current_exception();
  }
}

WatchedAttempt::Census WatchedAttempt::take_census() const {
  Census census;
  for (const GuestStandIn& each : stand_ins_) {
    const bool runs = each.is_member && each.state == Activity::kListening;
    census.running |= runs && !each.has_left;
    census.leaving |= runs && each.has_left;
    census.waiting |= each.state == Activity::kCollecting || each.state == Activity::kWaiting;
    census.in_rendezvous |= each.state == Activity::kWaiting && each.process.record.in_rendezvous;
    if (each.process.record.in_rendezvous)
      census.longest_timeout = std::max(census.longest_timeout, each.timeout);
    census.suspected |= each.suspicion.has_value();
    census.reporting |= each.state == Activity::kReporting;
  }
  return census;
}

bool WatchedAttempt::has_stopped(World& world) {
  const auto& ending = command_ending;
  const Census census = take_census();
  const auto now = Clock::now();
  const bool has_failed = world.judge.first_failure() != nullptr || world.judge.has_conflict() ||
                          census.reporting || (ending && ending->failed());
  const bool members_run = census.running || census.leaving;
  if (!has_failed && !census.suspected) {
    troubled_since_.reset();
  } else {
    if (!troubled_since_) troubled_since_ = now;
    const bool all_are_in =
        !census.in_rendezvous && std::ranges::any_of(stand_ins_, &GuestStandIn::is_member);
    if (!members_run && (all_are_in || census.reporting || !more_may_come())) return true;
    if (now < *troubled_since_ + kGrace) return false;
    if (has_failed || !members_run) return true;
    // The ranks go on without it, so it was none of them.
    for (GuestStandIn& each : stand_ins_) {
      if (each.suspicion) each.excuse();
    }
    troubled_since_.reset();
    return std::ranges::count(stand_ins_, Activity::kFailed, &GuestStandIn::state) > 0;
  }

  if (census.running) return false;
  const auto silence = now - last_heard_;
  if (census.in_rendezvous) {
    if (census.leaving || more_may_come()) last_hope_ = now;
    if (silence > kBetweenStarts && now > last_hope_ + kBetweenStarts) return true;
    return silence > std::max(census.longest_timeout, kShortestRendezvous) && has_long_been_idle();
  }
  if (census.waiting) return !census.leaving || silence > kGrace;
  if (ending) return !census.leaving;
  return has_idled = after_failure_ && !std::ranges::any_of(stand_ins_, &GuestStandIn::is_member) &&
                     has_long_been_idle();
}

bool WatchedAttempt::more_may_come() const {
  std::set<pid_t> accounted_for;  // With their forks, such as the workers of a data loader.
  std::set<pid_t> watching;       // Without their forks, which may be ranks.
  for (const Connection& connection : guests_.connections) {
    const GuestStandIn* stand_in = connection.stand_in;
    if (connection.watching || (stand_in != nullptr && stand_in->process.record.in_rendezvous)) {
      watching.insert(connection.pid);
    } else if (connection.has_ended || connection.verdict ||
               (stand_in != nullptr && (stand_in->is_member || stand_in->suspicion))) {
      accounted_for.insert(connection.pid);
    }
  }
  return std::ranges::any_of(descendants(), [&](const Descendant& each) {
    if (each.is_fork && accounted_for.contains(each.parent)) accounted_for.insert(each.pid);
    return !accounted_for.contains(each.pid) && !watching.contains(each.pid) &&
           !each.is_bystander();
  });
}

bool WatchedAttempt::has_long_been_idle() {
  const auto now = Clock::now();
  if (now < next_look_) return false;
  next_look_ = now + kGrace / 20;
  if (std::ranges::any_of(descendants(), &Descendant::computes)) last_busy_ = now;
  return now > last_busy_ + kGrace;
}

void WatchedAttempt::conclude(World& world) {
  for (GuestStandIn& each : stand_ins_) {
    if (each.connection == nullptr) continue;
    each.connection->stand_in = nullptr;
    if (each.is_member) members.push_back(each.connection);
    if (each.state == Activity::kCollecting || each.state == Activity::kWaiting)
      waiting.push_back(each.connection);
    if (each.state == Activity::kFailed) failed.push_back(each.connection);
    if (each.state == Activity::kReporting) reporting.push_back(each.connection);
  }
  if (error_) std::rethrow_exception(error_);
  had_members = std::ranges::any_of(stand_ins_, &GuestStandIn::is_member);
  const bool some_rank_is_stuck = std::ranges::any_of(stand_ins_, [](const GuestStandIn& each) {
    const ProcessRecord& record = each.process.record;
    return record.waiting_in || record.lost_partner_in || record.in_rendezvous;
  });
  choose_ranks();
  choose_culprit(world);
  share_out_gpus();
  const ProcessRecord* culprit = world.judge.first_failure();
  has_hung = culprit == nullptr && (!waiting.empty() || world.judge.has_conflict());
  lacks_a_rank = culprit == nullptr && world.judge.rendezvous.diagnose().has_value();
  is_excusable =
      culprit != nullptr && !some_rank_is_stuck && !stand_ins_.at(culprit->index).is_member;
}

// Launchers, helpers and the finished ranks of an earlier job have no row in the report.
void WatchedAttempt::choose_ranks() {
  std::set<int> ranks_seen;
  for (GuestStandIn& each : stand_ins_ | std::views::reverse) {
    ProcessRecord& record = each.process.record;
    // A launcher's own failure only follows that of a rank.
    if (had_members && each.has_launched) each.suspicion.reset();
    if (each.suspicion) record.failure = each.suspicion;
    const bool is_idle = each.state != Activity::kCollecting && each.state != Activity::kWaiting;
    record.finished =
        !record.failure && (record.finished || (is_idle && (each.has_left || !each.is_member)));
    const bool is_rank =
        each.is_member || each.suspicion || (!had_members && !record.gpus_touched.empty());
    if (is_rank && (ranks_seen.insert(record.rank()).second || !record.finished)) continue;
    each.process.spawning.stands_aside = true;
    record.job.reset();
  }
}

// Which of two ranks failed first is the machine's choice, and a report must not depend on that.
void WatchedAttempt::choose_culprit(World& world) const {
  const ProcessRecord* culprit = world.judge.first_failure();
  if (world.judge.has_conflict() || (culprit != nullptr && culprit->killed_by_signal)) return;
  for (const GuestStandIn& each : stand_ins_) {
    const ProcessRecord& record = each.process.record;
    if (!record.failure || record.lost_partner_in) continue;
    if (culprit == nullptr ||
        std::pair(record.step, record.rank()) < std::pair(culprit->step, culprit->rank()))
      culprit = &record;
  }
  world.judge.withdraw_blame();
  if (culprit != nullptr) world.judge.blame(*culprit);
}

// A rank may spread its model over GPUs on which it starts no collective. So one is foreign to it
// only if another rank owns it, or if it is the first, where tensors land by mistake.
void WatchedAttempt::share_out_gpus() const {
  std::set<std::pair<int, int>> owned;
  for (const GuestStandIn& each : stand_ins_) {
    ProcessRecord& record = each.process.record;
    if (record.own_gpus.empty() && record.last_collective_gpu)
      record.own_gpus = {*record.last_collective_gpu};
    for (const int gpu : record.own_gpus) owned.emplace(record.node, gpu);
  }
  for (const GuestStandIn& each : stand_ins_) {
    ProcessRecord& record = each.process.record;
    if (record.own_gpus.empty() || !record.job || !record.job->strategy.empty()) continue;
    for (const auto& [gpu, cause] : record.gpus_touched) {
      if (gpu != 0 && !owned.contains({record.node, gpu})) record.own_gpus.push_back(gpu);
    }
  }
}

}  // namespace lockstep::test::guests
