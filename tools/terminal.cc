#include "lockstep/tools/terminal.h"

#include <sys/prctl.h>
#include <unistd.h>

#include <cerrno>
#include <csignal>
#include <cstdlib>
#include <cstring>
#include <iostream>

#include <fmt/format.h>

#include "lockstep/framework/errors.h"
#include "lockstep/framework/host/internal/child_process.h"
#include "lockstep/mocks/guests/internal/process_tree.h"
#include "lockstep/testing/scratch_folder.h"

namespace lockstep::tools {
namespace {

/// Stands behind std::cout for a scope, which by itself forgets why a write failed.
class CheckedOutput final : public std::streambuf {
 public:
  CheckedOutput() = default;
  CheckedOutput(const CheckedOutput&) = delete;
  CheckedOutput& operator=(const CheckedOutput&) = delete;
  ~CheckedOutput() override { std::cout.rdbuf(usual_); }

  /// The errno of the first write that failed, or 0.
  int finish() {
    sync();
    return error_;
  }

 private:
  std::streamsize xsputn(const char* text, std::streamsize size) override {
    std::fwrite(text, 1, size, stdout);
    note_error();
    return size;
  }
  int_type overflow(int_type character) override {
    if (character != traits_type::eof()) std::fputc(character, stdout);
    note_error();
    return traits_type::not_eof(character);
  }
  int sync() override {
    std::fflush(stdout);
    note_error();
    return 0;
  }
  void note_error() {
    if (error_ == 0 && std::ferror(stdout) != 0) error_ = errno != 0 ? errno : EIO;
  }

  std::streambuf* usual_ = std::cout.rdbuf(this);
  int error_ = 0;
};

// A rank can be anywhere in the user's code, so the work cannot be asked to stop. It gets a process
// and a folder of its own, and this one stays idle to clear them away.
internal::Ending supervise(const std::function<int()>& command) {
  sigset_t signals;
  sigset_t usual;
  ::sigemptyset(&signals);
  for (const int signal : {SIGINT, SIGTERM, SIGHUP, SIGQUIT, SIGCHLD}) {
    struct sigaction inherited{};
    ::sigaction(signal, nullptr, &inherited);
    if (signal == SIGCHLD || inherited.sa_handler != SIG_IGN) ::sigaddset(&signals, signal);
  }
  std::signal(SIGCHLD, SIG_DFL);
  ::sigprocmask(SIG_BLOCK, &signals, &usual);
  ::prctl(PR_SET_CHILD_SUBREAPER, 1);
  const auto inherited_children = test::guests::descendants();
  internal::Ending ending;
  {
    const test::ScratchFolder folder;
    const auto work = [&] {
      ::sigprocmask(SIG_SETMASK, &usual, nullptr);
      ::setenv("TMPDIR", folder.path().c_str(), /*overwrite=*/1);
      return command();
    };
    internal::ChildProcess worker(work, {.ends_with_parent = true});
    while (!worker.poll()) {
      if (const int signal = ::sigwaitinfo(&signals, nullptr); signal > 0 && signal != SIGCHLD) {
        worker.send_signal(signal);
      }
    }
    ending = worker.wait();
    test::guests::end_descendants(
        inherited_children);  // Until then they could write to the folder.
  }
  ::sigprocmask(SIG_SETMASK, &usual, nullptr);
  return ending;
}

}  // namespace

std::string label(Verdict verdict) {
  const auto [word, colour] = verdict == Verdict::kPass   ? std::pair("PASS", 32)
                              : verdict == Verdict::kFail ? std::pair("FAIL", 31)
                              : verdict == Verdict::kSkip ? std::pair("SKIP", 33)
                                                          : std::pair("UNKNOWN", 33);
  const char* unwanted = std::getenv("NO_COLOR");
  const bool plain = ::isatty(STDOUT_FILENO) == 0 || (unwanted != nullptr && *unwanted != '\0');
  return plain ? fmt::format("{} ", word) : fmt::format("\033[1;{}m{}\033[0m ", colour, word);
}

int with_checked_output(const std::function<int()>& command) {
  CheckedOutput output;
  const int status = command();
  if (const int error = output.finish()) {
    throw IoError(fmt::format("Cannot write to standard output: {}.", std::strerror(error)));
  }
  return status;
}

int interruptibly(const std::function<int()>& command) {
  const internal::Ending ending = supervise(command);
  if (ending.signal != 0) std::raise(ending.signal);
  return ending.shell_status();
}

}  // namespace lockstep::tools
