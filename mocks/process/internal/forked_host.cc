#include "lockstep/mocks/process/internal/forked_host.h"

#include <torch/csrc/distributed/c10d/PrefixStore.hpp>

#include "lockstep/framework/errors.h"
#include "lockstep/framework/host/forwarding_host.h"
#include "lockstep/framework/host/internal/group_options.h"
#include "lockstep/framework/host/internal/network.h"
#include "lockstep/framework/host/process_group.h"
#include "lockstep/mocks/process/internal/gated_backend.h"
#include "lockstep/mocks/process/internal/hardware.h"
#include "lockstep/mocks/process/internal/uplink.h"
#include "lockstep/mocks/sim/internal/simulated_host.h"

namespace lockstep::test::internal {
namespace {

using Children = std::vector<Child>;
using StorePtr = c10::intrusive_ptr<c10d::Store>;

// The ranks have all arrived by the time they connect, and the supervisor keeps the job's timeouts.
constexpr std::chrono::minutes kRealTimeout(30);

class ForkedHost final : public ForwardingHost {
 public:
  ForkedHost(Uplink& uplink, Host& real_host)
      : uplink_(uplink), process_(uplink.process()), real_host_(real_host) {}

  int free_port() const override {
    return uplink_.ask([](Proxy& proxy) { return proxy.host().free_port(); });
  }

  // A sleep is skipped once every other rank waits, so real time and skipped time add up.
  std::chrono::nanoseconds now() const override {
    return std::chrono::steady_clock::now().time_since_epoch() +
           uplink_.ask([](Proxy& proxy) { return proxy.host().now(); });
  }
  void sleep_for(std::chrono::nanoseconds duration) override {
    uplink_.ask([](Proxy& proxy, Time time) { proxy.host().sleep_for(time); }, duration);
  }

  GpuMemory gpu_memory(int index) const override {
    return (uplink_.mode() == RunMode::kGpu ? real_host_ : target()).gpu_memory(index);
  }

  void relaunch(const Children& children) override {
    uplink_.tell(
        [](Proxy& proxy, const Variables& env, const Children& copies) {
          ProcessGlobals::replace_env(env);
          proxy.host().relaunch(copies);
        },
        current_variables(), children);
  }

  std::string spawn(const Spawn& spawn) override {
    // A worker's copy of the simulated host knows the earlier results, and its assignment.
    if (replaying()) {
      return target().spawn({.work = [&](const std::string& input) { return work(spawn, input); }});
    }
    const std::string input = spawn.input();
    process_.record.job.reset();
    return uplink_.ask(
        [](Proxy& proxy, const Variables& env, const Children& workers, const std::string& text) {
          ProcessGlobals::replace_env(env);
          return proxy.host().spawn({.workers = workers, .input = [&] { return text; }});
        },
        current_variables(), spawn.workers, input);
  }

  int run_command(const std::vector<std::string>& arguments) override {
    return uplink_.ask(
        [](Proxy& proxy, const std::vector<std::string>& command) {
          return proxy.host().run_command(command);
        },
        arguments);
  }

  ProcessGroupPtr init_process_group(const ProcessGroupOptions& options) override {
    const auto timeout = prepare_to_join(process_, options);
    c10::intrusive_ptr<c10d::TCPStore> store;
    if (options.rank == 0) store = lockstep::internal::serve_on_loopback(kRealTimeout);
    const auto [id, port] = uplink_.ask([](Proxy& proxy, const ProcessGroupOptions& asked,
                                           int own) { return proxy.join(asked, own); },
                                        options, store ? int{store->getPort()} : 0);
    if (!store) {
      store = c10::make_intrusive<c10d::TCPStore>(
          "127.0.0.1",
          c10d::TCPStoreOptions{
              .port = static_cast<uint16_t>(port), .waitWorkers = false, .timeout = kRealTimeout});
    }
    return connect(make_backend(id, options.backend, options.rank, options.world_size, timeout),
                   store);
  }

  ProcessGroupPtr new_group(const ProcessGroupPtr& parent,
                            const SubgroupOptions& options) override {
    const std::optional<int> rank = lockstep::internal::rank_in_subgroup(*parent, options);
    if (!rank) return nullptr;
    const auto found = groups_.find(parent->getGroupName());
    if (found == groups_.end()) {
      throw Error("A subgroup needs a parent that this process's host has made.");
    }
    const auto& [above, store] = found->second;
    const std::string name = options.backend.empty() ? parent->getBackendName() : options.backend;
    check_gpus_for(process_, name);
    const int id = uplink_.ask([](Proxy& proxy, int group, const std::vector<int>& ranks, int own,
                                  Rules rules) { return proxy.subgroup(group, ranks, own, rules); },
                               above->id(), options.ranks, *rank, rules_of(name));
    const int size =
        options.ranks.empty() ? parent->getSize() : static_cast<int>(options.ranks.size());
    const auto backend = make_backend(id, name, *rank, size, above->timeout());
    backend->meet();
    return connect(backend, store);
  }

  // A signal is either real, or one that a fake launcher has sent to the proxy.
  void catch_signal(int signal, bool caught) override {
    real_host_.catch_signal(signal, caught);
    uplink_.tell([](Proxy& proxy, int number, bool on) { proxy.host().catch_signal(number, on); },
                 signal, caught);
  }
  int take_signal() override {
    const int real = real_host_.take_signal();
    return real != 0 ? real : uplink_.ask([](Proxy& proxy) { return proxy.host().take_signal(); });
  }

 private:
  using BackendPtr = c10::intrusive_ptr<GatedBackend>;

  static Rules rules_of(const std::string& backend) {
    return backend == "nccl" ? Rules::kNccl : Rules::kGloo;
  }

  BackendPtr make_backend(int id, const std::string& name, int rank, int size,
                          std::chrono::milliseconds timeout) {
    return c10::make_intrusive<GatedBackend>(uplink_, id, rules_of(name), rank, size, timeout);
  }

  ProcessGroupPtr connect(const BackendPtr& backend, const StorePtr& store) {
    const std::string name = std::to_string(backend->id());
    const size_t printed = process_.record.output.size();
    backend->connect(lockstep::internal::make_backend(
        backend->uses_real_nccl() ? "nccl" : "gloo",
        {.store = c10::make_intrusive<c10d::PrefixStore>(name, store),
         .rank = backend->getRank(),
         .size = backend->getSize(),
         .timeout = kRealTimeout,
         .loopback_only = true}));
    process_.record.output.resize(printed);  // Gloo's greeting is not the program's output.
    uplink_.ask([](Proxy& proxy, int group) { proxy.finish_connecting(group); }, backend->id());
    ProcessGroupPtr group = make_process_group(backend);
    group->setGroupName(name);
    groups_[name] = {backend, store};
    return group;
  }

  [[noreturn]] std::string work(const Spawn& spawn, const std::string& input) {
    // The proxy inherits these from the worker of the call before, as this copy just has.
    process_.record.output.clear();
    process_.record.warnings.clear();
    uplink_.tell([](Proxy& proxy) {
      Spawning& own = proxy.process().spawning;
      own.history = own.assignment->earlier;
      proxy.host().spawn({.work = [&](const std::string& /*input*/) { return proxy.serve(); }});
    });
    uplink_.finish_with([&] { return spawn.work(input); });
  }

  Uplink& uplink_;
  Process& process_;
  Host& real_host_;
  /// By group name, which a mock that wraps a backend passes on.
  std::map<std::string, std::pair<BackendPtr, StorePtr>> groups_;
};

Uplink* own_uplink = nullptr;

[[noreturn]] void on_terminate() {
  const std::exception_ptr exception = std::current_exception();
  own_uplink->tell([](Proxy& proxy, const std::string& cause) { proxy.process().die(cause); },
                   "It called std::terminate. " + (exception ? classify(exception).message : ""));
  std::_Exit(EXIT_FAILURE);
}

}  // namespace

void run_forked(Process& process, Channel& channel, Host& real_host, RunMode mode,
                const std::function<void()>& program) {
  Uplink uplink(process, channel, mode);
  own_uplink = &uplink;
  std::set_terminate(on_terminate);
  const auto from_other_threads = process.intercept_assertions(/*of_all_threads=*/true);
  ForkedHost host(uplink, real_host);
  const ScopedHost scope(host);
  uplink.finish_with([&] {
    if (mode == RunMode::kGpu) claim_real_gpus(process);
    program();
    return std::string();
  });
}

}  // namespace lockstep::test::internal
