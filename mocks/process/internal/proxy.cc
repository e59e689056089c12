#include "lockstep/mocks/process/internal/proxy.h"

#include <poll.h>

#include <ATen/ATen.h>
#include <c10/util/ScopeExit.h>
#include <fmt/format.h>

#include "lockstep/framework/errors.h"
#include "lockstep/framework/host/internal/group_options.h"
#include "lockstep/mocks/process/internal/forked_host.h"
#include "lockstep/mocks/process/internal/uplink.h"
#include "lockstep/mocks/process/processes.h"

namespace lockstep::test::internal {
namespace {

using Clock = std::chrono::steady_clock;

// Gloo does not always notice that a peer has died, so the survivors get only this long to speak.
constexpr std::chrono::milliseconds kGrace(1000);

std::vector<at::Tensor> stand_ins(const std::vector<int64_t>& lengths) {
  std::vector<at::Tensor> tensors;
  tensors.reserve(lengths.size());
  for (const int64_t length : lengths) tensors.push_back(at::empty({length}, at::kMeta));
  return tensors;
}

}  // namespace

Supervisor::~Supervisor() {
  for (const auto& [process, proxy] : proxies_) proxy->fork_.kill();
}

void Supervisor::stand_in_for(const std::function<void()>& program) {
  Process& process = Process::current();
  World& world = process.world();
  if (std::ssize(world.processes) > kMaxRealProcesses) {
    throw MisconfigurationError(
        fmt::format("The job starts more than {} processes, the most that {} mode runs. Use sim.",
                    kMaxRealProcesses, to_string(mode_)));
  }
  world.scheduler.when_idle([this] { wait_for_processes(); });
  auto made = std::make_unique<Proxy>(*this, process, program);
  Proxy& proxy = *(proxies_[&process] = std::move(made));
  const auto end_if_running = c10::make_scope_exit([&] {
    if (!std::exchange(proxy.parked_, true)) proxy.fork_.kill();
  });
  proxy.serve();
}

void Supervisor::wait_for_processes() {
  for (bool woken = false; !woken;) {
    // A process can also die while its proxy waits for something else. Polling for no event shows
    // it.
    std::vector<Proxy*> live;
    std::vector<pollfd> channels;
    auto soonest = Clock::now() + std::chrono::seconds(listening_until_.empty() ? 0 : 3600);
    for (const auto& [process, proxy] : proxies_) {
      if (proxy->parked_ || process->killed()) continue;
      pollfd& channel = channels.emplace_back(proxy->fork_.channel().descriptor());
      live.push_back(proxy.get());
      if (const auto found = listening_until_.find(proxy.get()); found != listening_until_.end()) {
        channel.events = POLLIN;
        soonest = std::min(soonest, found->second);
      }
    }
    const auto left = std::chrono::ceil<std::chrono::milliseconds>(soonest - Clock::now());
    ::poll(channels.data(), channels.size(), static_cast<int>(std::max<int64_t>(left.count(), 0)));
    woken = listening_until_.empty();
    for (size_t i = 0; i < live.size(); ++i) {
      Proxy& proxy = *live[i];
      const bool listens = channels[i].events != 0;
      if (channels[i].revents == 0 && (!listens || Clock::now() < listening_until_[&proxy]))
        continue;
      listens ? proxy.process_.world().scheduler.wake(proxy.process_) : proxy.note_death();
      woken = true;
    }
  }
}

Proxy::Proxy(Supervisor& supervisor, Process& process, const std::function<void()>& program)
    : supervisor_(supervisor), process_(process), fork_([&](Channel& channel) {
        run_forked(process, channel, supervisor.real_host_, supervisor.mode_, program);
      }) {}

void Proxy::listen() {
  if (fork_.channel().ready()) return;
  Scheduler& scheduler = process_.world().scheduler;
  Clock::time_point& deadline = supervisor_.listening_until_[this] =
      Clock::now() + (lost_partner_ ? kGrace : supervisor_.watchdog_);
  const auto stop = c10::make_scope_exit([this] { supervisor_.listening_until_.erase(this); });
  do {
    if (Clock::now() >= deadline) {
      if (!lost_partner_) process_.die(watchdog_verdict(supervisor_.watchdog_));
      supervisor_.listening_until_.erase(this);
      while (true) scheduler.block(Time::max());
    }
    scheduler.block(Time::max());
  } while (!fork_.channel().ready());
}

void Proxy::note_death() {
  process_.kill(fmt::format("It {}.", fork_.end().describe()));
  for (const auto& [id, own] : groups_) {
    for (int rank = 0; rank < own.group->size(); ++rank) {
      Proxy* partner = supervisor_.proxies_.at(&own.group->member(rank)).get();
      partner->lost_partner_ = true;
      const auto listening = supervisor_.listening_until_.find(partner);
      if (listening != supervisor_.listening_until_.end())
        listening->second = Clock::now() + kGrace;
    }
  }
}

std::string Proxy::serve() {
  while (!result_) {
    listen();
    const std::optional<std::string> message = fork_.channel().receive();
    if (!message) {
      if (!fork_.end().failed()) {
        finish({});
        break;
      }
      note_death();
      throw Killed();
    }
    std::string_view rest = *message;
    const auto handler = take<Handler>(rest);
    if (take<bool>(rest)) apply_record_update(rest, process_.record);
    handler(*this, rest);
  }
  parked_ = true;
  return *result_;
}

void Proxy::fail(const Thrown& thrown) {
  parked_ = true;
  thrown.rethrow();
}

void Proxy::reply(const std::optional<Thrown>& error, const std::string& value) {
  fork_.channel().send(pack(Uplink::kReply, error) + value);
}

std::pair<int, int> Proxy::join(const ProcessGroupOptions& options, int store_port) {
  store_port_ = store_port;
  const std::shared_ptr<Group> group = process_.world().rendezvous.join(
      process_, options, lockstep::internal::check_and_get_timeout(options));
  groups_[group->id()] = {.group = group, .rank = options.rank};
  return {group->id(), supervisor_.proxies_.at(&group->member(0))->store_port_};
}

int Proxy::subgroup(int parent, const std::vector<int>& ranks, int rank, Rules rules) {
  Membership& own = groups_.at(parent);
  const auto group = own.group->subgroup(ranks, rules, own.subgroups_made[ranks]++);
  groups_[group->id()] = {.group = group, .rank = rank};
  return group->id();
}

void Proxy::finish_connecting(int group) {
  Scheduler& scheduler = process_.world().scheduler;
  std::vector<Process*>& connected = supervisor_.connected_[group];
  connected.push_back(&process_);
  if (std::ssize(connected) < groups_.at(group).group->size()) return scheduler.block(Time::max());
  for (Process* member : connected) scheduler.wake(*member);
}

void Proxy::post(const Posting& posting) {
  const Membership& own = groups_.at(posting.summary.group);
  const auto request = std::make_shared<Request>();
  request->summary = posting.summary;
  request->summary.site.file = supervisor_.file_names_.insert(posting.file).first->c_str();
  request->deadline = host_.now() + posting.timeout;
  request->call = {.operation = posting.summary.operation,
                   .inputs = stand_ins(posting.elements_sent),
                   .outputs = stand_ins(posting.elements_expected),
                   .root = posting.summary.root,
                   .tag = posting.tag};
  request->rank = own.rank;
  request->physical_gpu = posting.physical_gpu;
  request->release = [this, id = posting.id](const Request& paired) {
    const auto error = paired.error ? std::optional(Thrown::from(paired.error)) : std::nullopt;
    fork_.channel().send(pack(id, error, paired.source));
    unpaired_.erase(id);
  };
  unpaired_[posting.id] = request;
  process_.track(request);
  own.group->post(request);
}

void Proxy::wait_for(int64_t id, std::optional<std::chrono::milliseconds> timeout) {
  const auto found = unpaired_.find(id);
  if (found == unpaired_.end()) return;
  const std::shared_ptr<Request> request = found->second;
  if (timeout) request->deadline = host_.now() + *timeout;
  process_.wait_for(*request);
}

void Proxy::poll(int64_t id, Time interval) {
  const auto found = unpaired_.find(id);
  if (found == unpaired_.end()) return;
  if (host_.now() >= found->second->deadline) return wait_for(id, std::nullopt);
  process_.world().scheduler.sleep_for(interval);
}

}  // namespace lockstep::test::internal
