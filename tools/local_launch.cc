#include "lockstep/tools/local_launch.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/prctl.h>
#include <sys/wait.h>

#include <algorithm>
#include <array>
#include <csignal>
#include <cstring>
#include <deque>
#include <regex>
#include <thread>

#include <fmt/format.h>

#include "lockstep/framework/errors.h"
#include "lockstep/framework/host/host.h"
#include "lockstep/framework/host/internal/descriptor.h"
#include "lockstep/mocks/process/internal/fork.h"
#include "lockstep/mocks/process/processes.h"
#include "lockstep/mocks/report/internal/text.h"
#include "lockstep/mocks/sim/internal/process_globals.h"
#include "lockstep/testing/free_port.h"
#include "lockstep/testing/scratch_folder.h"

namespace lockstep::tools {
namespace {

using Clock = std::chrono::steady_clock;
using lockstep::internal::Descriptor;
using test::internal::ProcessGlobals;

// How long the survivors of a failure get to print their own errors.
constexpr std::chrono::seconds kGrace(1);
constexpr std::array kStopSignals{SIGINT, SIGTERM, SIGHUP, SIGPIPE};

/// This machine's variables, which a real program needs, less those of any real launcher.
Variables inherited_variables() {
  const std::regex of_a_launcher(
      "(SLURM|OMPI|PMIX?|LSB|JSM|TORCHELASTIC|KUBERNETES|PET|MASTER)_.*|"
      "((LOCAL|GROUP|NODE|ROLE)_)?(RANK|WORLD_SIZE)");
  Variables env = ProcessGlobals::current_env();
  std::erase_if(env, [&](const auto& each) { return std::regex_match(each.first, of_a_launcher); });
  return env;
}

/// LSF's list of hosts, as `node` must see it: this machine in its own place, and loopback
/// addresses for the others.
std::string local_rank_file(const test::Launch& launch, int node) {
  std::string lines = "localhost\n";  // The launch node.
  for (const test::ProcessSpec& process : launch.processes) {
    lines +=
        process.node == node ? current_host().host_name() : fmt::format("127.0.{}.1", process.node);
    lines += '\n';
  }
  return lines;
}

/// Each process's whole environment. Files that it names are written into `folder`.
std::vector<Variables> local_environments(const test::Launch& launch,
                                          const std::filesystem::path& folder) {
  const Variables inherited = inherited_variables();
  const size_t cores = std::thread::hardware_concurrency();
  std::map<std::string, int> ports;
  std::vector<Variables> environments;
  for (const test::ProcessSpec& process : launch.processes) {
    Variables& env = environments.emplace_back(process.env);
    if (const auto file = env.find("LSB_DJOB_RANKFILE"); file != env.end()) {
      file->second = folder / std::to_string(process.node);
      DiskFileSystem().write(file->second, local_rank_file(launch, process.node));
    }
    env["MASTER_ADDR"] = "127.0.0.1";
    int& port = ports[env["MASTER_PORT"]];
    if (port == 0) port = test::free_port();
    env["MASTER_PORT"] = std::to_string(port);
    env["GLOO_SOCKET_IFNAME"] = env["NCCL_SOCKET_IFNAME"] = "lo";
    // There is no agent to serve the store, so rank 0 must.
    if (env.contains("TORCHELASTIC_USE_AGENT_STORE")) env["TORCHELASTIC_USE_AGENT_STORE"] = "False";
    env.insert(inherited.begin(), inherited.end());
    env.emplace("OMP_NUM_THREADS",
                std::to_string(std::max<size_t>(cores / launch.processes.size(), 1)));
    env.emplace("PYTHONUNBUFFERED", "1");
  }
  return environments;
}

std::string label_of(const Variables& env, size_t position) {
  for (const char* name : {"RANK", "OMPI_COMM_WORLD_RANK", "JSM_NAMESPACE_RANK", "SLURM_PROCID"}) {
    if (const auto found = env.find(name); found != env.end()) return "rank " + found->second;
  }
  return fmt::format("process {}", position);
}

/// One program, in a process group of its own, so that what it starts ends with it.
class Rank {
 public:
  Rank(std::string label, std::vector<std::string> program, const Variables& env)
      : label_(std::move(label)) {
    std::array<int, 2> ends{};
    if (::pipe2(ends.data(), O_CLOEXEC) != 0) fail(program.front(), errno);
    output_.emplace(ends[0]);
    ::fcntl(ends[0], F_SETFL, O_NONBLOCK);
    const Descriptor writing_end(ends[1]);
    fork_.emplace([&](test::internal::Channel& parent) {
      ::setpgid(0, 0);
      ::prctl(PR_SET_PDEATHSIG, SIGKILL);
      ::dup2(::open("/dev/null", O_RDONLY | O_CLOEXEC), STDIN_FILENO);
      ::dup2(ends[1], STDOUT_FILENO);
      ::dup2(ends[1], STDERR_FILENO);
      ProcessGlobals::replace_env(env);
      std::vector<char*> words(program.size() + 1);
      std::ranges::transform(program, words.begin(), [](std::string& word) { return word.data(); });
      ::execvp(words.front(), words.data());
      parent.send(std::to_string(errno));
    });
    if (const auto error = fork_->channel().receive()) fail(program.front(), std::stoi(*error));
  }
  Rank(const Rank&) = delete;
  Rank& operator=(const Rank&) = delete;
  ~Rank() {
    if (running()) ::killpg(fork_->pid(), SIGKILL);
  }

  bool running() const { return !status_; }
  bool failed() const { return status_.value_or(0) != 0; }
  int output() const { return output_ ? output_->get() : -1; }
  std::vector<std::string> summary() const {
    return {label_, stopped_ ? "was still running, and has been ended"
                             : test::internal::describe_ending(*status_)};
  }

  /// Prints the lines that have come, and notes whether the program has ended.
  void follow(std::ostream& out, bool stop) {
    siginfo_t ending{};
    ::waitid(P_PID, fork_->pid(), &ending, WEXITED | WNOHANG | WNOWAIT);
    stopped_ = stop && ending.si_pid == 0;
    if (stop || ending.si_pid != 0) {
      ::killpg(fork_->pid(), SIGKILL);  // Its id cannot be reused before it is waited for.
      status_ = fork_->wait();
    }
    std::array<char, 65536> buffer{};  // All that a pipe holds.
    const ssize_t count = output_ ? ::read(output(), buffer.data(), buffer.size()) : 0;
    if (count > 0) unfinished_line_.append(buffer.data(), count);
    if (count == 0 || !running()) output_.reset();
    if (!output_ && !unfinished_line_.empty() && !unfinished_line_.ends_with('\n')) {
      unfinished_line_ += '\n';
    }
    size_t start = 0;
    for (size_t end = 0; (end = unfinished_line_.find('\n', start)) != std::string::npos;) {
      out << '[' << label_ << "] " << unfinished_line_.substr(start, end + 1 - start);
      start = end + 1;
    }
    unfinished_line_.erase(0, start);
    out.flush();
  }

 private:
  [[noreturn]] static void fail(const std::string& program, int error) {
    throw IoError(fmt::format("Cannot start {}: {}.", program, std::strerror(error)));
  }

  std::string label_;
  std::optional<Descriptor> output_;
  std::optional<test::internal::Fork> fork_;
  std::string unfinished_line_;
  std::optional<int> status_;
  bool stopped_ = false;
};

void follow_to_the_end(std::deque<Rank>& ranks, std::ostream& out) {
  Host& host = current_host();
  for (const int signal : kStopSignals) host.catch_signal(signal, true);
  auto stop_at = Clock::time_point::max();
  while (std::ranges::any_of(ranks, &Rank::running)) {
    std::vector<pollfd> outputs;
    outputs.reserve(ranks.size());
    for (const Rank& rank : ranks) outputs.push_back({.fd = rank.output(), .events = POLLIN});
    ::poll(outputs.data(), outputs.size(), /*timeout=*/10);
    if (host.take_signal() != 0) stop_at = Clock::now();
    for (Rank& rank : ranks) {
      if (rank.running()) rank.follow(out, /*stop=*/Clock::now() >= stop_at);
      if (rank.failed()) stop_at = std::min(stop_at, Clock::now() + kGrace);
    }
  }
  for (const int signal : kStopSignals) host.catch_signal(signal, false);
}

}  // namespace

bool launch_locally(const test::Launch& launch, const std::vector<std::string>& program,
                    std::ostream& out) {
  if (std::ssize(launch.processes) > test::kMaxRealProcesses) {
    throw MisconfigurationError(
        fmt::format("The scenario starts {} processes, but at most {} can be real ones.",
                    launch.processes.size(), test::kMaxRealProcesses));
  }
  for (const Warning& warning : launch.warnings) current_host().warn(warning);
  const test::ScratchFolder folder;
  std::deque<Rank> ranks;
  for (const Variables& env : local_environments(launch, folder.path())) {
    ranks.emplace_back(label_of(env, ranks.size()), program, env);
  }
  follow_to_the_end(ranks, out);
  std::vector<std::vector<std::string>> rows;
  rows.reserve(ranks.size());
  for (const Rank& rank : ranks) rows.push_back(rank.summary());
  out << test::internal::format_table(rows);
  return std::ranges::none_of(ranks, &Rank::failed);
}

}  // namespace lockstep::tools
