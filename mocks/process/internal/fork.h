// A forked process, and the channel of messages between it and its parent.
#pragma once

#include <array>
#include <functional>
#include <mutex>
#include <optional>
#include <string>
#include <string_view>

#include "lockstep/framework/host/internal/child_process.h"
#include "lockstep/framework/host/internal/descriptor.h"
#include "lockstep/framework/host/internal/wire.h"

namespace lockstep::test::internal {

using lockstep::internal::pack, lockstep::internal::take, lockstep::internal::unpack;

/// Later forks do not inherit it, so the other side sees its end the moment this side dies.
class Channel {
 public:
  explicit Channel(int descriptor);
  Channel(const Channel&) = delete;
  Channel& operator=(const Channel&) = delete;
  ~Channel();

  int descriptor() const { return descriptor_; }

  /// Any thread may call it. A message to a side that has gone is dropped.
  void send(std::string_view message);
  /// Blocks. Returns nothing once the other side has gone.
  std::optional<std::string> receive();
  /// Whether receive() would return without waiting for the other side to act.
  bool ready() const;

 private:
  int descriptor_;
  std::mutex sending_;
};

class Fork : public lockstep::internal::ChildProcess {
 public:
  using Main = std::function<void(Channel&)>;
  using Options = lockstep::internal::ChildOptions;

  /// Runs `main` in the child, which then exits. Throws IoError.
  explicit Fork(const Main& main, const Options& options = {});

  Channel& channel() { return channel_; }

 private:
  Fork(const Main& main, const Options& options,
       std::array<lockstep::internal::Descriptor, 2> ends);

  Channel channel_;
};

}  // namespace lockstep::test::internal
