#include "lockstep/mocks/process/internal/supervisor.h"

#include <poll.h>

#include <c10/util/ScopeExit.h>
#include <fmt/format.h>

#include "lockstep/framework/errors.h"
#include "lockstep/mocks/process/internal/supervised_host.h"
#include "lockstep/mocks/process/processes.h"

namespace lockstep::test::internal {
namespace {

using Clock = std::chrono::steady_clock;

// Gloo does not always notice that a peer has died, so the survivors get only this long to speak.
constexpr std::chrono::milliseconds kGrace(1000);

}  // namespace

Supervisor::~Supervisor() {
  for (const auto& [index, stand_in] : stand_ins_) stand_in->fork_.kill();
}

void Supervisor::stand_in_for(const std::function<void()>& program) {
  SimulatedProcess& process = SimulatedProcess::current();
  World& world = process.world();
  if (std::ssize(world.processes) > kMaxRealProcesses) {
    throw MisconfigurationError(
        fmt::format("The job starts more than {} processes, the most that {} mode runs. Use sim.",
                    kMaxRealProcesses, to_string(mode_)));
  }
  world.scheduler.when_idle([this] { wait_for_processes(); });
  auto made = std::make_unique<StandIn>(*this, process, [&](Channel& channel) {
    const int node = process.setup.node;
    Briefing briefing{mode_, process.setup, world.surroundings, real_gpus_,
                      process.spawning.assignment};
    for (int i = 0; i < node; ++i) briefing.real_gpus.first += world.cluster.nodes[i].gpus;
    run_supervised(briefing, world.gpus[node], channel, real_host_, program);
  });
  StandIn& stand_in = *(stand_ins_[process.setup.index] = std::move(made));
  const auto end_if_running = c10::make_scope_exit([&] {
    if (!std::exchange(stand_in.parked_, true)) stand_in.fork_.kill();
  });
  stand_in.serve();
}

std::optional<std::string> Supervisor::listen(StandIn& stand_in) {
  Channel& channel = stand_in.fork_.channel();
  auto& deadline = stand_in.listening_until_ =
      Clock::now() + (stand_in.lost_partner_ ? kGrace : watchdog_);
  const auto stop = c10::make_scope_exit([&] { deadline.reset(); });
  while (!deadline || !channel.ready()) {
    if (deadline && Clock::now() >= *deadline) {
      if (!stand_in.lost_partner_) stand_in.process_.die(watchdog_verdict(watchdog_));
      deadline.reset();  // It is given up on, and left as it is.
    }
    stand_in.scheduler_.block(Time::max());
  }
  std::optional<std::string> frame = channel.receive();
  if (frame || !stand_in.fork_.end().failed()) return frame;
  note_death(stand_in);
  throw Killed();
}

void Supervisor::wait_for_processes() {
  for (bool woken = false; !woken;) {
    // A process can also die while its stand-in waits for something else. Polling for no event
    // shows it.
    std::vector<StandIn*> live;
    std::vector<pollfd> channels;
    std::optional<Clock::time_point> soonest;
    for (const auto& [index, stand_in] : stand_ins_) {
      if (stand_in->parked_ || stand_in->process_.record.killed) continue;
      pollfd& channel = channels.emplace_back(stand_in->fork_.channel().descriptor());
      live.push_back(stand_in.get());
      if (const auto& deadline = stand_in->listening_until_) {
        channel.events = POLLIN;
        soonest = std::min(soonest.value_or(*deadline), *deadline);
      }
    }
    using namespace std::chrono_literals;
    const auto left = std::clamp<Clock::duration>(soonest ? *soonest - Clock::now() : 0s, 0s, 1h);
    ::poll(channels.data(), channels.size(),
           static_cast<int>(std::chrono::ceil<std::chrono::milliseconds>(left).count()));
    woken = !soonest;
    for (size_t i = 0; i < live.size(); ++i) {
      StandIn& stand_in = *live[i];
      const auto& deadline = stand_in.listening_until_;
      if (channels[i].revents == 0 && (!deadline || Clock::now() < *deadline)) continue;
      deadline ? stand_in.scheduler_.wake(stand_in.process_) : note_death(stand_in);
      woken = true;
    }
  }
}

void Supervisor::note_death(StandIn& stand_in) {
  stand_in.process_.kill(fmt::format("It {}.", stand_in.fork_.end().describe()));
  for (const auto& [id, group] : stand_in.groups_) {
    for (const ProcessRecord* member : group->members()) {
      StandIn& partner = stand_in_of(*member);
      partner.lost_partner_ = true;
      if (partner.listening_until_) partner.listening_until_ = Clock::now() + kGrace;
    }
  }
}

}  // namespace lockstep::test::internal
