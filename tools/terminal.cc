#include "lockstep/tools/terminal.h"

#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cerrno>
#include <csignal>
#include <cstdlib>
#include <cstring>

#include <fmt/format.h>

#include "lockstep/framework/errors.h"
#include "lockstep/testing/scratch_folder.h"

namespace lockstep::tools {
namespace {

// A rank can be anywhere in the user's code, so the work cannot be asked to stop. It gets a process
// and a folder of its own, and this one stays idle to clear them away. Returns its wait status.
int supervise(const std::function<int()>& command) {
  sigset_t signals;
  sigset_t usual;
  ::sigemptyset(&signals);
  for (const int signal : {SIGINT, SIGTERM, SIGHUP, SIGCHLD}) {
    struct sigaction inherited{};
    ::sigaction(signal, nullptr, &inherited);
    if (signal == SIGCHLD || inherited.sa_handler != SIG_IGN) ::sigaddset(&signals, signal);
  }
  std::signal(SIGCHLD, SIG_DFL);
  ::sigprocmask(SIG_BLOCK, &signals, &usual);
  ::prctl(PR_SET_CHILD_SUBREAPER, 1);
  int status = 0;
  {
    const test::ScratchFolder folder;
    std::fflush(nullptr);
    const pid_t worker = ::fork();
    if (worker < 0) throw IoError(fmt::format("Cannot start a process: {}.", std::strerror(errno)));
    if (worker == 0) {
      ::prctl(PR_SET_PDEATHSIG, SIGKILL);
      ::sigprocmask(SIG_SETMASK, &usual, nullptr);
      ::setenv("TMPDIR", folder.path().c_str(), /*overwrite=*/1);
      const int result = command();
      std::fflush(nullptr);
      std::_Exit(result);
    }
    while (::waitpid(worker, &status, WNOHANG) == 0) {
      if (const int signal = ::sigwaitinfo(&signals, nullptr); signal > 0 && signal != SIGCHLD) {
        ::kill(worker, signal);
      }
    }
    // The worker's own children end with it, but until then they could write to the folder.
    while (::wait(nullptr) > 0) continue;
  }
  ::sigprocmask(SIG_SETMASK, &usual, nullptr);
  return status;
}

}  // namespace

std::string label(Verdict verdict) {
  const auto [word, colour] = verdict == Verdict::kPass   ? std::pair("PASS", 32)
                              : verdict == Verdict::kFail ? std::pair("FAIL", 31)
                                                          : std::pair("SKIP", 33);
  const char* unwanted = std::getenv("NO_COLOR");
  const bool plain = ::isatty(STDOUT_FILENO) == 0 || (unwanted != nullptr && *unwanted != '\0');
  return plain ? fmt::format("{} ", word) : fmt::format("\033[1;{}m{}\033[0m ", colour, word);
}

int interruptibly(const std::function<int()>& command) {
  const int status = supervise(command);
  if (WIFSIGNALED(status)) std::raise(WTERMSIG(status));
  return WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status);
}

}  // namespace lockstep::tools
