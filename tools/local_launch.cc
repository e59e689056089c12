#include "lockstep/tools/local_launch.h"

#include <fcntl.h>
#include <poll.h>

#include <algorithm>
#include <array>
#include <csignal>
#include <cstring>
#include <deque>
#include <regex>
#include <thread>

#include <c10/util/ScopeExit.h>
#include <fmt/format.h>

#include "lockstep/framework/errors.h"
#include "lockstep/framework/host/host.h"
#include "lockstep/framework/host/internal/child_process.h"
#include "lockstep/framework/host/internal/descriptor.h"
#include "lockstep/mocks/process/processes.h"
#include "lockstep/mocks/report/internal/text.h"
#include "lockstep/mocks/sim/internal/process_globals.h"
#include "lockstep/testing/free_port.h"
#include "lockstep/testing/scratch_folder.h"

namespace lockstep::tools {
namespace {

using lockstep::internal::ChildProcess;
using lockstep::internal::Descriptor;
using test::internal::ProcessGlobals;

// How long the survivors of a failure get to print their own errors.
constexpr std::chrono::seconds kGrace(1);
constexpr std::array kStopSignals{SIGINT, SIGTERM, SIGHUP, SIGPIPE};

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
  drop_launchers_variables();
  const Variables inherited = internal::current_variables();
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
    // A trial leaves dumps only where it is asked to, and none in the user's home.
    if (!env.contains("TORCH_FR_DUMP_TEMP_FILE")) env.emplace("TORCH_NCCL_DUMP_ON_TIMEOUT", "0");
  }
  return environments;
}

std::string label_of(const Variables& env, size_t position) {
  for (const char* name : {"RANK", "OMPI_COMM_WORLD_RANK", "JSM_NAMESPACE_RANK", "SLURM_PROCID"}) {
    if (const auto found = env.find(name); found != env.end()) return "rank " + found->second;
  }
  return fmt::format("process {}", position);
}

/// What one rank prints, which is passed on line by line behind its label.
struct Output {
  /// With `last`, no more is to come.
  void pass_on(std::ostream& out, bool last) {
    std::array<char, 65536> buffer{};  // All that a pipe holds.
    const ssize_t count = pipe ? ::read(pipe->get(), buffer.data(), buffer.size()) : 0;
    if (count > 0) unfinished_line.append(buffer.data(), count);
    if (count == 0 || last) pipe.reset();
    if (!pipe && !unfinished_line.empty() && !unfinished_line.ends_with('\n'))
      unfinished_line += '\n';
    size_t start = 0;
    for (size_t end = 0; (end = unfinished_line.find('\n', start)) != std::string::npos;) {
      out << '[' << label << "] " << unfinished_line.substr(start, end + 1 - start);
      start = end + 1;
    }
    unfinished_line.erase(0, start);
    out.flush();
  }

  std::string label;
  std::optional<Descriptor> pipe;
  std::string unfinished_line;
};

/// Adds a rank that has `env` and no other variables, and returns the pipe of its output.
Descriptor start(const std::vector<std::string>& program, const Variables& env,
                 std::deque<ChildProcess>& ranks) {
  std::array<int, 2> ends{};
  if (::pipe2(ends.data(), O_CLOEXEC) != 0) {
    throw IoError(fmt::format("Cannot start {}: {}.", program.front(), std::strerror(errno)));
  }
  Descriptor reading_end(ends[0]);
  const Descriptor writing_end(ends[1]);
  const Descriptor nothing(::open("/dev/null", O_RDONLY | O_CLOEXEC));
  ::fcntl(ends[0], F_SETFL, O_NONBLOCK);
  const auto restore = c10::make_scope_exit(
      [own = internal::current_variables()] { ProcessGlobals::replace_env(own); });
  ProcessGlobals::replace_env(env);
  ranks.emplace_back(internal::Command{program},
                     internal::ChildOptions{.ends_with_parent = true,
                                            .own_group = true,
                                            .descriptors = {{STDIN_FILENO, nothing.get()},
                                                            {STDOUT_FILENO, ends[1]},
                                                            {STDERR_FILENO, ends[1]}}});
  return reading_end;
}

void follow_to_the_end(std::deque<ChildProcess>& ranks, std::deque<Output>& outputs,
                       std::ostream& out) {
  Host& host = current_host();
  for (const int signal : kStopSignals) host.catch_signal(signal, true);
  internal::watch_together(ranks, kGrace, [&] {
    std::vector<pollfd> pipes;
    for (const Output& output : outputs) {
      if (output.pipe) pipes.push_back({.fd = output.pipe->get(), .events = POLLIN});
    }
    ::poll(pipes.data(), pipes.size(), /*timeout=*/10);
    if (host.take_signal() != 0) std::ranges::for_each(ranks, &ChildProcess::end);
    for (Output& output : outputs) output.pass_on(out, /*last=*/false);
    return false;
  });
  for (Output& output : outputs) output.pass_on(out, /*last=*/true);
  for (const int signal : kStopSignals) host.catch_signal(signal, false);
}

}  // namespace

void drop_launchers_variables() {
  const std::regex of_a_launcher(
      "(SLURM|OMPI|PMIX?|LSB|JSM|TORCHELASTIC|KUBERNETES|PET|MASTER)_.*|"
      "((LOCAL|GROUP|NODE|ROLE)_)?(RANK|WORLD_SIZE)");
  for (const auto& [name, value] : internal::current_variables()) {
    if (std::regex_match(name, of_a_launcher)) ::unsetenv(name.c_str());
  }
}

bool launch_locally(const test::Launch& launch, const std::vector<std::string>& program,
                    std::ostream& out) {
  if (std::ssize(launch.processes) > test::kMaxRealProcesses) {
    throw MisconfigurationError(
        fmt::format("The scenario starts {} processes, but at most {} can be real ones.",
                    launch.processes.size(), test::kMaxRealProcesses));
  }
  for (const Warning& warning : launch.warnings) current_host().warn(warning);
  const test::ScratchFolder folder;
  std::deque<ChildProcess> ranks;
  std::deque<Output> outputs;
  for (const Variables& env : local_environments(launch, folder.path())) {
    outputs.push_back({label_of(env, ranks.size()), start(program, env, ranks)});
  }
  follow_to_the_end(ranks, outputs, out);
  std::vector<std::vector<std::string>> rows;
  for (ChildProcess& rank : ranks) {
    const internal::Ending ending = rank.wait();
    rows.push_back({outputs[rows.size()].label, ending.by_parent
                                                    ? "was still running, and has been ended"
                                                    : ending.describe()});
  }
  out << test::internal::format_table(rows);
  return std::ranges::none_of(ranks, &internal::Ending::failed, &ChildProcess::wait);
}

}  // namespace lockstep::tools
