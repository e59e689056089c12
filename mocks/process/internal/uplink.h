// A real process's line to its proxy. Both are forks of one program, so a message is a function
// without captures, which runs over there, and its arguments:
//
//   const int port = uplink.ask([](Proxy& proxy) { return proxy.host().free_port(); });
//
// Each message also brings the proxy's record of the process up to date.
#pragma once

#include <functional>
#include <map>
#include <mutex>
#include <thread>

#include "lockstep/mocks/process/internal/proxy.h"

namespace lockstep::test::internal {

class Uplink final : public Supervision {
 public:
  /// Marks an answer to ask(). Any other message down begins with the id of a paired call.
  static constexpr int64_t kReply = -1;
  using Release = std::function<void(const std::optional<Thrown>& error, int source)>;

  /// From now on the process exits the moment its supervisor is gone.
  Uplink(Process& process, Channel& channel, RunMode mode);

  /// That of the calling rank, which must be a real process.
  static Uplink& current() { return static_cast<Uplink&>(*Process::current().supervision); }

  Process& process() const { return process_; }
  RunMode mode() const { return mode_; }

  /// Does not wait. An exception over there ends the process's part in the job.
  template <typename Function, typename... Arguments>
  void tell(Function /*function*/, const Arguments&... arguments) {
    send([](Proxy& proxy, std::string_view in) { call<Function, Arguments...>(proxy, in); },
         pack(arguments...));
  }

  /// Returns what the function returns, and throws what it throws.
  template <typename Function, typename... Arguments>
  auto ask(Function /*function*/, const Arguments&... arguments) {
    using Result = std::invoke_result_t<Function, Proxy&, const Arguments&...>;
    const std::string answer = exchange(
        [](Proxy& proxy, std::string_view in) {
          try {
            if constexpr (std::is_void_v<Result>) {
              call<Function, Arguments...>(proxy, in);
              proxy.reply(std::nullopt, {});
            } else {
              proxy.reply(std::nullopt, pack(call<Function, Arguments...>(proxy, in)));
            }
          } catch (const std::exception&) {
            proxy.reply(Thrown::from(std::current_exception()), {});
          }
        },
        pack(arguments...));
    if constexpr (!std::is_void_v<Result>) return unpack<Result>(answer);
  }

  /// Returns the call's id. `release` runs on another thread once the call has met its partners, in
  /// the same order on every rank. `drain` waits until the call is over.
  int64_t post(Posting posting, Release release, std::function<void()> drain);
  /// The call is over, and needs no draining.
  void forget(int64_t id);
  /// Waits for the calls that the program has not waited for.
  void drain();

  /// Runs `work`, says how it ended, and waits to be ended.
  [[noreturn]] void finish_with(const std::function<std::string()>& work);

  void publish() override;
  void call_supervisor(Process::Note note, const std::string& bytes) override;

 private:
  template <typename Function, typename... Arguments>
  static auto call(Proxy& proxy, std::string_view in) {
    return std::apply([&](const auto&... each) { return Function()(proxy, each...); },
                      take<std::tuple<Arguments...>>(in));
  }

  void send(Proxy::Handler handler, const std::string& arguments);
  std::string exchange(Proxy::Handler handler, const std::string& arguments);
  [[noreturn]] void read_messages();

  Process& process_;
  Channel& channel_;
  const RunMode mode_;
  const std::thread::id main_thread_ = std::this_thread::get_id();

  std::mutex asking_;
  std::string answer_;
  Semaphore answered_;

  std::mutex mutex_;
  int64_t calls_posted_ = 0;
  std::map<int64_t, Release> releases_;
  std::map<int64_t, std::function<void()>> drains_;
};

}  // namespace lockstep::test::internal
