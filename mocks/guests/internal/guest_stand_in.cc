#include "lockstep/mocks/guests/internal/guest_stand_in.h"

#include <cstring>

#include <ATen/ATen.h>
#include <fmt/format.h>

#include "lockstep/framework/errors.h"
#include "lockstep/framework/host/internal/group_options.h"
#include "lockstep/mocks/sim/internal/collectives.h"

namespace lockstep::test::guests {
namespace {

using internal::Pending, internal::Thrown, internal::Time;

internal::Call call_of(const internal::CallSummary& summary, const message::Payload& payload) {
  const auto flat = [&](size_t bytes) {
    return at::empty({static_cast<int64_t>(bytes / c10::elementSize(summary.dtype))},
                     summary.dtype);
  };
  internal::Call call{.operation = summary.operation,
                      .flat = payload.flat,
                      .factor = payload.factor,
                      .root = summary.root};
  call.reduce_operator.op_ = payload.reduce_operator;
  for (const std::string& bytes : payload.inputs)
    bytes.copy(static_cast<char*>(call.inputs.emplace_back(flat(bytes.size())).data_ptr()),
               bytes.size());
  for (const int64_t bytes : payload.output_bytes) call.outputs.push_back(flat(bytes));
  return call;
}

}  // namespace

GuestStandIn::GuestStandIn(internal::SimulatedProcess& own, Connection& to_guest, Stores& stores,
                           Faults& faults)
    : process(own), connection(&to_guest), stores_(stores), faults_(faults) {
  process.has_threads = true;
}

template <typename Message>
void GuestStandIn::dispatch(const Message& message) {
  if constexpr (!requires { typename Message::Reply; }) {
    handle(message);
  } else {
    message::Answer answer;
    try {
      if constexpr (std::is_void_v<typename Message::Reply>) {
        handle(message);
      } else {
        answer.reply = internal::pack(handle(message));
      }
    } catch (const std::exception&) {
      answer.error = Thrown::from(std::current_exception());
    }
    if (state != State::kDone) state = State::kListening;
    connection->answer(answer);
  }
}

void GuestStandIn::serve() {
  while (state != State::kDone) {
    while (!connection->channel.ready()) block(State::kListening);
    const std::optional<std::string> frame = connection->channel.receive();
    if (!frame || frame->size() == 1) {
      note_death(frame ? frame->front() : 0);
      throw internal::Killed();
    }
    std::string_view rest = *frame;
    apply_record_update(rest, process.record);
    std::visit([&](const auto& message) { dispatch(message); },
               internal::take<message::Message>(rest));
  }
}

void GuestStandIn::block(State reason) {
  state = reason;
  world_.scheduler.block(Time::max());
}

void GuestStandIn::wake() {
  state == State::kCollecting ? process.stop_waiting() : world_.scheduler.wake(process);
}

void GuestStandIn::note_death(int signal) {
  const bool was_known = state == State::kFailed || state == State::kDone;
  state = State::kDone;
  connection->has_ended = true;
  const std::string reason =
      signal != 0 ? fmt::format("It {}.", lockstep::internal::Ending{.signal = signal}.describe())
                  : "It was killed by a signal, such as SIGKILL or SIGTERM.";
  // Once one rank has died, its launcher kills the others. That one may never have connected.
  const bool follows_another =
      world_.judge.first_failure() != nullptr || (signal == 0 && process.record.in_rendezvous);
  if (is_member && !has_left && !was_known && !follows_another) return process.kill(reason);
  if (signal != 0 && !was_known && !connection->verdict) suspicion = {.message = reason};
  world_.scheduler.kill(process);
}

void GuestStandIn::excuse() {
  suspicion.reset();
  if (state == State::kFailed) world_.scheduler.wake(process);
}

void GuestStandIn::handle(const message::Finish& /*message*/) {
  state = State::kDone;
  connection->has_ended = true;
}

void GuestStandIn::handle(const message::Fail& message) {
  if (is_member) {
    process.record.killed_by_signal = message.by_signal;
    process.fail(message.failure);
  } else if (!connection->verdict) {
    suspicion = message.failure;
  }
  if (is_member || suspicion) block(State::kFailed);
  handle(message::Finish());
}

int GuestStandIn::handle(const message::OpenStore& message) {
  const bool is_wildcard =
      message.address.empty() || message.address == "0.0.0.0" || message.address == "::";
  const int node = is_wildcard ? connection->node
                               : world_.judge.rendezvous.resolve(message.address, connection->node);
  return stores_.open(std::max(node, 0), message.port, message.serves ? connection->pid : 0);
}

int GuestStandIn::handle(const message::Join& message) {
  is_member = true;
  has_left = false;
  connection->verdict.reset();
  state = State::kWaiting;
  timeout = lockstep::internal::check_and_get_timeout(message.options);
  return (groups_[message.key] =
              join_group(process, message.options, timeout, /*joins_latest=*/true))
      ->id();
}

internal::Group& GuestStandIn::group_of(int key) const {
  const auto found = groups_.find(key);
  if (found == groups_.end()) throw_verdict();
  return *found->second;
}

void GuestStandIn::throw_verdict() const {
  throw Error(connection->verdict.value_or("This process group belongs to a job that is over."));
}

void GuestStandIn::handle(const message::NewGroup& message) {
  groups_[message.key] =
      group_of(message.parent).subgroup(message.ranks, message.rank, message.rules);
}

void GuestStandIn::handle(const message::Post& message) {
  if (!groups_.contains(message.key)) return;  // Its Collect gets the verdict.
  const auto pending = std::make_shared<Pending>(
      Pending{message.request, call_of(message.request.summary, message.payload)});
  pending->release = [this, outputs = pending->call.outputs](const Pending& call) mutable {
    message::Done& done =
        news_.done.emplace_back(message::Done{.call = call.id, .source = call.source});
    if (call.error) done.error = Thrown::from(call.error);
    for (const at::Tensor& output : std::exchange(outputs, {}))
      done.outputs.emplace_back(static_cast<const char*>(output.const_data_ptr()), output.nbytes());
  };
  if (pending->connects) connecting_.push_back(pending);
  post_call(process, group_of(message.key), pending, message.timeout);
}

void GuestStandIn::note_connections() {
  std::erase_if(connecting_, [this](const auto& pending) {
    if (!pending->connects) news_.connected.push_back(pending->id);
    return !pending->connects;
  });
}

message::News GuestStandIn::handle(const message::Collect& message) {
  note_connections();
  if (!news_.done.empty() || !news_.connected.empty()) return std::exchange(news_, {});
  const auto pending = process.unfinished(message.call);
  if (!pending) throw_verdict();
  if (message.blocks) {
    state = State::kCollecting;
    process.wait_for(*pending, message.how);
    note_connections();
  }
  return std::exchange(news_, {});
}

void GuestStandIn::handle(const message::ExcuseDivergence& /*message*/) {
  world_.judge.checks.excuse_divergence();
}

std::vector<Fault> GuestStandIn::handle(const message::TakeFaults& /*message*/) {
  std::vector<Fault> due =
      faults_.take(process.record.rank(), std::max<int64_t>(process.record.step, 0));
  state = State::kWaiting;
  for (const Fault& fault : due) {
    if (fault.kind == Fault::Kind::kStall) current_host().sleep_for(fault.duration);
  }
  return due;
}

// The attempt ends before this does, and the supervisor gives the answer.
std::pair<std::string, std::string> GuestStandIn::handle(const message::TakeReport& /*message*/) {
  while (true) block(State::kReporting);
}

}  // namespace lockstep::test::guests
