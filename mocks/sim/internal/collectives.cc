#include "lockstep/mocks/sim/internal/collectives.h"

#include "lockstep/mocks/sim/internal/arithmetic.h"

namespace lockstep::test::internal {
namespace {

// Round figures, so that virtual time moves. They predict no real network.
constexpr Time kLatency = std::chrono::microseconds(20);
constexpr int64_t kBytesPerNanosecond = 10;

Pending& pending_of(const std::shared_ptr<Request>& request) {
  return static_cast<Pending&>(*request);
}

void complete_match(World& world, const Group& group, const Match& match) {
  const Pending& first = pending_of(match.requests.front());
  const CallSummary& summary = first.summary;
  if (!match.error && !first.release) {
    std::vector<const Call*> calls;
    calls.reserve(match.requests.size());
    for (const auto& request : match.requests) calls.push_back(&pending_of(request).call);
    summary.operation == Operation::kSend ? transfer(*calls[0], *calls[1]) : perform(calls);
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
    // Holding the tensors any longer would show as GPU memory that the program does not use.
    pending.call.inputs.clear();
    pending.call.outputs.clear();
    if (pending.release) pending.release(pending);
    world.processes[group.members()[pending.rank]->index]->complete(pending);
  }
}

}  // namespace

std::shared_ptr<Group> join_group(SimulatedProcess& process, const ProcessGroupOptions& options,
                                  std::chrono::milliseconds timeout) {
  if (!process.check_alive()) return nullptr;
  World& world = process.world();
  const auto meeting =
      world.judge.rendezvous.join({&process.record, options, std::ssize(process.spawning.history)});
  if (!meeting->group) {
    world.scheduler.block(world.scheduler.now() + timeout);
    return meeting->group;
  }
  for (const ProcessRecord* member : meeting->group->members())
    world.scheduler.wake(*world.processes[member->index]);
  return meeting->group;
}

void post_call(SimulatedProcess& process, Group& group, const std::shared_ptr<Pending>& pending) {
  World& world = process.world();
  process.track(pending);
  if (const std::optional<Match> match = group.post(pending)) complete_match(world, group, *match);
  if (world.judge.has_mismatch()) world.scheduler.stop_clock();
}

}  // namespace lockstep::test::internal
