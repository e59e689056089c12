// A guest as its supervisor knows it, for as long as the process lives. That may be for several
// attempts of a job, in each of which it has a new stand-in.
#pragma once

#include "lockstep/mocks/guests/internal/door.h"
#include "lockstep/mocks/guests/internal/messages.h"

namespace lockstep::test::guests {

using Clock = std::chrono::steady_clock;

class GuestStandIn;

struct Connection {
  explicit Connection(Door::Arrival arrival) : channel(arrival.descriptor), pid(arrival.pid) {}

  void answer(const message::Answer& answer) { channel.send(internal::pack(answer)); }

  internal::Channel channel;
  pid_t pid;
  int node = 0;
  int account = 0;
  GuestStandIn* stand_in = nullptr;

  bool watching = false;   ///< See message::Watch.
  bool has_ended = false;  ///< It has finished or failed, and nothing more counts.
  bool is_gone = false;
  /// Of the attempt that took its groups with it. What the process does next is an effect of that.
  std::optional<std::string> verdict;
  /// When its open question is to be answered with that.
  std::optional<Clock::time_point> told_at;
};

}  // namespace lockstep::test::guests
