// A guest's line to its supervisor, which all its threads share.
//
//   const Uplink::Turn turn(uplink);
//   const int port = uplink.ask(message::OpenStore{"node0", 29500});
#pragma once

#include <condition_variable>
#include <functional>
#include <mutex>

#include "lockstep/mocks/guests/internal/interpreter.h"
#include "lockstep/mocks/guests/internal/messages.h"

namespace lockstep::test::guests {

class Uplink {
 public:
  /// While it lives, no other thread has a turn, except when this one waits. It lets go of the
  /// interpreter's lock meanwhile. Turns nest.
  class Turn {
   public:
    explicit Turn(Uplink& uplink);
    Turn(const Turn&) = delete;
    Turn& operator=(const Turn&) = delete;
    ~Turn();

   private:
    Uplink& uplink_;
    const Interpreter* released_ = nullptr;
    void* thread_state_ = nullptr;
  };

  /// Connects to the supervisor that the environment names. Throws IoError.
  explicit Uplink(int node);

  const message::Welcome& welcome() const { return welcome_; }
  /// The message of the last MisconfigurationError that the supervisor has answered with.
  const std::string& last_refusal() const { return last_refusal_; }
  int descriptor() const { return channel_.descriptor(); }
  /// Gives the update of the record that goes with each message.
  std::function<std::string()> take_update;

  // These need a turn.

  void tell(const message::Message& message);
  /// Returns the reply, or throws what the supervisor met. The process exits if that is gone.
  template <typename Question>
  Question::Reply ask(const Question& question) {
    const std::string reply = exchange(question);
    if constexpr (!std::is_void_v<typename Question::Reply>)
      return internal::unpack<typename Question::Reply>(reply);
  }
  /// Throws what the supervisor met.
  [[noreturn]] void pass_on(const internal::Thrown& thrown);
  /// Whether another thread has a question open, or wants to ask one.
  bool is_busy() const { return askers_ > 0; }
  /// Gives other threads a turn, until one of them has had an answer or a moment has passed.
  void pause();

 private:
  std::string exchange(const message::Message& question);
  std::string receive();

  internal::Channel channel_;
  message::Welcome welcome_;
  std::string last_refusal_;
  std::mutex mutex_;
  std::condition_variable_any answered_;
  int askers_ = 0;
  bool is_asking_ = false;
};

}  // namespace lockstep::test::guests
