#include "lockstep/mocks/process/internal/stand_in.h"

#include "lockstep/framework/host/internal/group_options.h"
#include "lockstep/mocks/process/internal/supervisor.h"
#include "lockstep/mocks/sim/internal/collectives.h"

namespace lockstep::test::internal {

template <typename Message>
void StandIn::dispatch(const Message& message, int64_t id) {
  if constexpr (requires { handle(message, id); }) {
    handle(message, id);
  } else if constexpr (!requires { typename Message::Reply; }) {
    handle(message);  // An exception ends the process's part in the job.
  } else {
    message::Answer outcome{id};
    try {
      if constexpr (std::is_void_v<typename Message::Reply>) {
        handle(message);
      } else {
        outcome.reply = pack<typename Message::Reply>(handle(message));
      }
    } catch (const std::exception&) {
      outcome.error = Thrown::from(std::current_exception());
    }
    answer(outcome);
  }
}

std::string StandIn::serve() {
  while (!result_) {
    const std::optional<std::string> frame = supervisor_.listen(*this);
    if (!frame) break;
    std::string_view rest = *frame;
    const auto id = take<int64_t>(rest);
    if (take<bool>(rest)) apply_record_update(rest, process_.record);
    std::visit([&](const auto& message) { dispatch(message, id); }, take<message::Message>(rest));
  }
  parked_ = true;
  return result_.value_or("");
}

void StandIn::handle(const message::Fail& message) {
  parked_ = true;
  message.thrown.rethrow();
}

void StandIn::handle(const message::Relaunch& message) {
  ProcessGlobals::replace_env(message.env);
  host_.relaunch(message.children);
}

std::string StandIn::handle(const message::SpawnWorkers& message) {
  ProcessGlobals::replace_env(message.env);
  return host_.spawn({.workers = message.workers, .input = [&] { return message.input; }});
}

void StandIn::handle(const message::ReachCall& /*message*/, int64_t id) {
  process_.spawning.history = process_.spawning.assignment->earlier;
  host_.spawn({.work = [&](const std::string& /*input*/) {
    answer({.id = id, .reply = pack(hand_over_record(process_.record))});
    return serve();
  }});
}

std::pair<int, int> StandIn::handle(const message::Join& message) {
  store_port_ = message.store_port;
  const auto group = join_group(process_, message.options,
                                lockstep::internal::check_and_get_timeout(message.options));
  groups_[group->id()] = group;
  return {group->id(), supervisor_.stand_in_of(*group->members().front()).store_port_};
}

int StandIn::handle(const message::NewGroup& message) {
  const auto group =
      groups_.at(message.parent)->subgroup(message.ranks, message.rank, message.rules);
  groups_[group->id()] = group;
  return group->id();
}

void StandIn::handle(const message::Connected& message) {
  std::vector<SimulatedProcess*>& connected = supervisor_.connected[message.group];
  connected.push_back(&process_);
  if (std::ssize(connected) < groups_.at(message.group)->size())
    return scheduler_.block(Time::max());
  for (SimulatedProcess* member : connected) scheduler_.wake(*member);
}

void StandIn::handle(const message::Post& message, int64_t id) {
  const auto pending = std::make_shared<Pending>(Pending{message.request});
  pending->release = [this, id](const Pending& paired) {
    const auto error = paired.error ? std::optional(Thrown::from(paired.error)) : std::nullopt;
    answer({id, error, pack(paired.source)});
  };
  post_call(process_, *groups_.at(message.request.summary.group), pending, message.timeout);
}

void StandIn::handle(const message::Wait& message) {
  if (const auto pending = process_.unfinished(message.call))
    process_.wait_for(*pending, message.how);
}

void StandIn::handle(const message::Poll& message) {
  if (const auto pending = process_.unfinished(message.call)) process_.poll(*pending);
}

}  // namespace lockstep::test::internal
