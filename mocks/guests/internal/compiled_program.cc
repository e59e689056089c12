// A C++ program as a guest. The preloaded library calls the first function here, and the program's
// own copy of the framework, if it has one, calls the second.

#include <iostream>

#include <fmt/format.h>

#include "lockstep/framework/host/internal/host_plugin.h"
#include "lockstep/framework/version.h"
#include "lockstep/mocks/guests/internal/guest_backend.h"
#include "lockstep/mocks/internal/rank/rank_host.h"

namespace lockstep::test::guests {
namespace {

/// The simulator's for GPUs, groups and checks, and the real one for processes, files and time.
class GuestHost final : public internal::RankHost {
 public:
  explicit GuestHost(Host& real) : RankHost(Guest::get(), no_surroundings()), real_(real) {}

  int free_port() const override { return real_.free_port(); }
  std::chrono::nanoseconds now() const override { return real_.now(); }
  void sleep_for(std::chrono::nanoseconds duration) override { real_.sleep_for(duration); }
  int run_command(const std::vector<std::string>& /*arguments*/) override { return 0; }
  void catch_signal(int signal, bool caught) override { real_.catch_signal(signal, caught); }
  int take_signal() override { return real_.take_signal(); }
  FileSystem& files() const override { return real_.files(); }
  void print(std::string_view text) override { real_.print(text); }
  bool prints_to_terminal() const override { return real_.prints_to_terminal(); }
  bool replaying() const override { return real_.replaying(); }

  void relaunch(const std::vector<Child>& children) override {
    real_.relaunch(children);
    Guest::finish_at_exit();  // Ahead of the wait for those children.
  }

  std::string spawn(const Spawn& spawn) override {
    // A worker exits without its handlers.
    const auto work = [&](const std::string& input) {
      try {
        std::string result = spawn.work(input);
        Guest::get().finish(EXIT_SUCCESS);
        return result;
      } catch (const std::exception&) {
        Guest::get().fail(internal::classify(std::current_exception()));
        throw;
      }
    };
    return real_.spawn({spawn.workers, spawn.input, work});
  }

  ProcessGroupPtr init_process_group(const ProcessGroupOptions& options) override {
    return adopt(GuestBackend::join(options, prepare_to_join(options)));
  }

 private:
  static const internal::Surroundings& no_surroundings() {
    static const internal::Surroundings none;
    return none;
  }

  Host& real_;
};

}  // namespace

extern "C" [[gnu::visibility("default")]] void lockstep_start_compiled() {
  try {
    Guest::prepare_process();
  } catch (const std::exception& error) {
    std::cerr << "lockstep: " << error.what() << '\n';
    std::_Exit(EXIT_FAILURE);
  }
  static const std::terminate_handler usual = std::set_terminate([] {
    const std::exception_ptr thrown = std::current_exception();
    if (Guest* guest = Guest::get_if_made())
      guest->fail(thrown ? internal::classify(thrown)
                         : internal::Failure{.message = internal::describe_termination()});
    usual();
  });
}

extern "C" [[gnu::visibility("default")]] Host* lockstep_host_plugin(
    const lockstep::internal::HostPluginRequest& request) {
  if (request.version != kVersion) {
    std::cerr << fmt::format(
        "lockstep: this program was built with Lockstep {}, and cannot run under that of {}.\n",
        request.version, kVersion);
    std::_Exit(EXIT_FAILURE);
  }
  GuestBackend::programs_label = request.current_label;
  return new GuestHost(*request.real);
}

}  // namespace lockstep::test::guests
