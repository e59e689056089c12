#include "lockstep/mocks/guests/internal/guest_backend.h"

#include "lockstep/framework/errors.h"

namespace lockstep::test::guests {
namespace {

using internal::Operation;

// A report is to be the same each time, and ports from here on are those that the kernel hands out.
constexpr int kFirstRandomPort = 32768;

void note_own_gpu(internal::ProcessRecord& record, const internal::Request& request) {
  if (request.physical_gpu < 0 || request.summary.operation == Operation::kBarrier) return;
  if (!record.job || !record.job->strategy.empty()) return;  // The Trainer says which it owns.
  if (std::ranges::count(record.own_gpus, request.physical_gpu) > 0) return;
  if (record.own_gpus.empty()) record.job->gpus.clear();
  record.own_gpus.push_back(request.physical_gpu);
  record.job->gpus.push_back(request.summary.device.index());
}

}  // namespace

GuestBackend::GuestBackend(Guest& guest, int key, const Identity& identity)
    : RecordingBackend(identity.number, identity.rules, identity.rank, identity.size,
                       identity.timeout),
      guest_(guest),
      key_(key) {}

c10::intrusive_ptr<GuestBackend> GuestBackend::join(const ProcessGroupOptions& options,
                                                    std::chrono::milliseconds timeout) {
  Guest& guest = Guest::get();
  const Uplink::Turn turn(guest.uplink());
  JobFacts& job = guest.record.job ? *guest.record.job : guest.record.job.emplace();
  if (job.strategy.empty() && guest.probe) guest.probe->on_join_without_trainer(guest.gpus());
  job.backend = options.backend;
  job.main_address = options.main_address;
  job.main_port = options.main_port < kFirstRandomPort ? options.main_port : 0;
  job.world_size = options.world_size;
  job.rank = options.rank;

  const int key = guest.keys_used++;
  auto backend = c10::make_intrusive<GuestBackend>(
      guest, key,
      Identity{0, internal::rules_of(options.backend), options.rank, options.world_size, timeout});
  backend->world_id_ = guest.uplink().ask(message::Join{key, options});
  return backend;
}

c10::intrusive_ptr<GuestBackend> GuestBackend::part(const std::vector<int>& ranks,
                                                    const Identity& identity) const {
  const Uplink::Turn turn(guest_.uplink());
  const int key = guest_.keys_used++;
  guest_.uplink().ask(message::NewGroup{key, key_, ranks, identity.rank, identity.rules});
  return c10::make_intrusive<GuestBackend>(guest_, key, identity);
}

internal::RecordingBackend::Ptr GuestBackend::subgroup(const std::vector<int>& ranks, int rank,
                                                       internal::Rules rules) {
  // The members need not have made the same groups before, so they can only agree on who they are.
  const int number = 1 + (ranks.empty() ? 0 : size_ * ranks.front() + ranks.back());
  return part(ranks, {number, rules, rank, ranks.empty() ? size_ : static_cast<int>(ranks.size()),
                      timeout()});
}

internal::Rank& GuestBackend::caller() {
  if (Guest::get_if_made() == &guest_) return guest_;
  throw Error("A fork cannot use the process group of its parent.");
}

GuestBackend::WorkPtr GuestBackend::start(std::span<internal::Call> calls) {
  caller();
  const Uplink::Turn turn(guest_.uplink());
  const Label given = programs_label != nullptr ? programs_label() : Label();
  const ScopedLabel label(given.purpose, given.site);
  for (const internal::Call& call : calls) {
    if (on_change != nullptr && call.is_in_place()) on_change(call.outputs.front());
  }
  return RecordingBackend::start(calls);
}

GuestBackend::WorkPtr GuestBackend::endCoalescing() {
  const Uplink::Turn turn(guest_.uplink());
  return RecordingBackend::endCoalescing();
}

internal::PostedCalls GuestBackend::post(std::span<Described> calls,
                                         std::chrono::milliseconds timeout) {
  for (const Described& each : calls) guest_.relay().await_values(each.call);
  if (posted_.size() == posted_.capacity())
    std::erase_if(posted_, std::mem_fn(&std::weak_ptr<internal::PostedCall>::expired));
  internal::PostedCalls posted;
  for (auto& [call, request] : calls) {
    note_own_gpu(guest_.record, request);
    if (ignores_passes) request.summary.in_backward = false;
    if (!is_transfer(call.operation)) ++collectives_;
    posted_.push_back(
        posted.emplace_back(guest_.relay().post(key_, rules(), call, request, timeout)));
  }
  return posted;
}

void GuestBackend::monitoredBarrier(const c10d::BarrierOptions& options, bool /*wait_for_all*/) {
  if (const WorkPtr work = barrier(options)) work->wait();
}

// The real ones wait here for their calls. But a program may get here on its way out with an
// exception, which is to be the verdict. So the wait is left until a value is needed, or the end.
void GuestBackend::shutdown() {
  if (Guest::get_if_made() != &guest_) return;
  const Uplink::Turn turn(guest_.uplink());
  for (const auto& each : std::exchange(posted_, {})) {
    if (const auto call = each.lock()) call->may_end_unseen = true;
  }
  if (world_id_ >= 0) guest_.uplink().tell(message::Leave());
}

}  // namespace lockstep::test::guests
