#include "lockstep/mocks/sim/internal/collectives.h"

#include "lockstep/mocks/internal/rank/arithmetic.h"

namespace lockstep::test::internal {
namespace {

// Round figures, so that virtual time moves. They predict no real network.
constexpr Time kLatency = std::chrono::microseconds(20);
constexpr int64_t kBytesPerNanosecond = 10;

Pending& pending_of(const std::shared_ptr<Request>& request) {
  return static_cast<Pending&>(*request);
}

using Held = std::list<HeldMatch>::iterator;
using Ready = std::vector<Held>;

SimulatedProcess& owner_of(const World& world, const Group& group, const Request& request) {
  return *world.processes[group.members()[request.rank]->index];
}

void clear_obstacle(Held held, Ready& ready) {
  if (--held->obstacles == 0) ready.push_back(held);
}

bool can_still_run(World& world, const Group& group, const Match& match) {
  for (const auto& request : match.requests) {
    const Pending& pending = pending_of(request);
    if (pending.done || group.members()[pending.rank]->killed) return false;
    // NCCL's watchdog counts from the start of a call, whether or not the host waits.
    if (group.rules() == Rules::kNccl && world.scheduler.now() > pending.deadline) {
      world.came_too_late = true;
      return false;
    }
  }
  return true;
}

void complete_match(World& world, const Group& group, const Match& match, Ready& ready) {
  if (!can_still_run(world, group, match)) return;
  const Pending& first = pending_of(match.requests.front());
  const CallSummary& summary = first.summary;
  // A process that moves its own values hands in no tensors.
  if (!match.error && !(first.call.inputs.empty() && first.call.outputs.empty())) {
    std::vector<const Call*> calls;
    calls.reserve(match.requests.size());
    for (const auto& request : match.requests) calls.push_back(&pending_of(request).call);
    summary.operation == Operation::kSend ? transfer(*calls[0], *calls[1])
                                          : perform(group.rules(), calls);
  }
  if (summary.operation == Operation::kSend) pending_of(match.requests[1]).source = first.rank;

  const at::Tensor share = first.call.share();
  const auto bytes = static_cast<int64_t>(share.defined() ? share.nbytes() : 0);
  Scheduler& scheduler = world.scheduler;
  scheduler.spend(kLatency + Time(bytes / kBytesPerNanosecond));
  scheduler.note_progress();
  scheduler.trace()
      .add(group.id())
      .add(to_string(summary.operation))
      .add(summary.purpose)
      .add(bytes);
  scheduler.trace().add(summary.reduce_operator).add(summary.root);
  for (const auto& request : match.requests) {
    Pending& pending = pending_of(request);
    pending.error = match.error;
    for (const Held held : pending.holds_up) clear_obstacle(held, ready);
    SimulatedProcess& owner = owner_of(world, group, pending);
    if (owner.lane_recorder) owner.lane_recorder->on_complete(pending);
    owner.complete(pending);
  }
}

void hold_until_ready(World& world, const Group& group, Match match, Ready& ready) {
  const Held held =
      world.held_matches.insert(world.held_matches.end(), {&group, std::move(match), 1});
  for (const auto& request : held->match.requests) {
    if (held->match.error) break;
    if (request->connects) {
      pending_of(request).own_match = held;
      ++held->obstacles;
    }
    for (const int64_t id : request->after) {
      const auto earlier = owner_of(world, group, *request).unfinished(id);
      if (!earlier) continue;
      earlier->holds_up.push_back(held);
      ++held->obstacles;
    }
  }
  clear_obstacle(held, ready);
}

}  // namespace

std::shared_ptr<Group> join_group(SimulatedProcess& process, const ProcessGroupOptions& options,
                                  std::chrono::milliseconds timeout, bool joins_latest) {
  if (!process.check_alive()) return nullptr;
  World& world = process.world();
  const auto meeting = world.judge.rendezvous.join(
      {&process.record, options, std::ssize(process.spawning.history), joins_latest});
  if (!meeting->group) {
    world.scheduler.block(world.scheduler.now() + timeout);
    return meeting->group;
  }
  for (const ProcessRecord* member : meeting->group->members())
    world.scheduler.wake(*world.processes[member->index]);
  return meeting->group;
}

void post_call(SimulatedProcess& process, Group& group, const std::shared_ptr<Pending>& pending,
               std::chrono::milliseconds timeout) {
  World& world = process.world();
  pending->group = &group;
  pending->deadline = world.scheduler.now() + timeout;
  process.track(pending);
  Ready ready;
  std::optional<Match> match = group.post(pending);
  if (match) hold_until_ready(world, group, std::move(*match), ready);
  for (const auto& request : pending->connects ? group.connect(pending) : Requests()) {
    Pending& connected = pending_of(request);
    owner_of(world, group, connected).note_connected(connected);
    if (connected.own_match) clear_obstacle(*connected.own_match, ready);
  }
  for (size_t i = 0; i < ready.size(); ++i) {
    const Held held = ready[i];
    complete_match(world, *held->group, held->match, ready);
    world.held_matches.erase(held);
  }
  if (world.judge.has_conflict()) world.scheduler.stop_clock();
}

}  // namespace lockstep::test::internal
