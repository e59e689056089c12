#include "lockstep/mocks/guests/internal/process_tree.h"

#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <csignal>
#include <filesystem>
#include <fstream>
#include <map>
#include <sstream>
#include <thread>
#include <utility>

#include "lockstep/framework/internal/text.h"

namespace lockstep::test::guests {
namespace {

/// Empty if the process has gone.
std::string read_entry(pid_t pid, const char* name) {
  std::ostringstream text;
  text << std::ifstream("/proc/" + std::to_string(pid) + "/" + name).rdbuf();
  return text.str();
}

}  // namespace

bool Descendant::is_bystander() const {
  const std::string command = read_entry(pid, "cmdline");
  const auto is_part = [&](const char* part) { return command.find(part) != std::string::npos; };
  const bool serves =
      std::ranges::any_of(std::array{"multiprocessing.resource_tracker",
                                     "multiprocessing.forkserver", "torch_shm_manager"},
                          is_part);
  return (serves && !is_fork) || read_entry(pid, "comm") == "tee\n" ||
         read_entry(pid, "wchan") == "do_wait";
}

std::vector<Descendant> descendants() {
  constexpr unsigned kForkedWithoutExec = 0x40;
  std::multimap<pid_t, Descendant> by_parent;
  for (const auto& entry : std::filesystem::directory_iterator("/proc")) {
    const auto pid = lockstep::internal::parse_integer(entry.path().filename().string());
    const std::string status = pid ? read_entry(*pid, "stat") : "";
    if (!pid || status.empty()) continue;
    std::istringstream fields(status.substr(status.rfind(')') + 1));  // A name may hold anything.
    char state = 0;
    pid_t parent = 0;
    int skipped = 0;
    unsigned flags = 0;
    fields >> state >> parent >> skipped >> skipped >> skipped >> skipped >> flags;
    if (state == 'Z' || state == 'X') continue;
    by_parent.emplace(parent, Descendant{*pid, parent, state == 'R' || state == 'D',
                                         (flags & kForkedWithoutExec) != 0});
  }
  std::vector<Descendant> found{{.pid = ::getpid()}};
  for (size_t i = 0; i < found.size(); ++i) {
    const auto [first, last] = by_parent.equal_range(found[i].pid);
    for (auto child = first; child != last; ++child) found.push_back(child->second);
  }
  found.erase(found.begin());
  return found;
}

void end_descendants(const std::vector<Descendant>& spared) {
  for (bool found = true; std::exchange(found, false);) {
    const std::vector<Descendant> left = descendants();
    for (const Descendant& each : left) {
      if (std::ranges::count(spared, each.pid, &Descendant::pid) > 0) continue;
      ::kill(each.pid, SIGKILL);
      found = true;
    }
    if (found) std::this_thread::sleep_for(std::chrono::milliseconds(2));
    while (::waitpid(-1, nullptr, WNOHANG) > 0) continue;
  }
}

}  // namespace lockstep::test::guests
