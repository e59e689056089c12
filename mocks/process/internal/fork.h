// A forked process, and the channel of messages between it and its parent.
#pragma once

#include <sys/types.h>

#include <functional>
#include <mutex>
#include <optional>
#include <string>
#include <string_view>

namespace lockstep::test::internal {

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

class Fork {
 public:
  /// Runs `main` in the child, which then exits without destroying anything. Throws IoError.
  explicit Fork(const std::function<void(Channel&)>& main);
  Fork(const Fork&) = delete;
  Fork& operator=(const Fork&) = delete;
  ~Fork();

  pid_t pid() const { return pid_; }
  Channel& channel() { return *channel_; }

  void kill() const;
  /// Waits for the child to end, and returns its status as waitpid gives it.
  int wait();

 private:
  pid_t pid_ = 0;
  std::optional<int> status_;
  std::optional<Channel> channel_;
};

/// "exited with status 3" or "was killed by SIGSEGV".
std::string describe_ending(int status);

}  // namespace lockstep::test::internal
