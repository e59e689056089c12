#include "lockstep/mocks/guests/internal/guest.h"

#include <pthread.h>
#include <sys/socket.h>

#include <csignal>
#include <sstream>

#include <fmt/format.h>
#include <torch/csrc/autograd/engine.h>

#include "lockstep/framework/errors.h"
#include "lockstep/framework/internal/digest.h"
#include "lockstep/framework/internal/text.h"
#include "lockstep/mocks/gpu/internal/process.h"
#include "lockstep/mocks/gpu/internal/registration.h"
#include "lockstep/mocks/gpu/visible_devices.h"

namespace lockstep::test::guests {
namespace {

using lockstep::internal::current_variable, lockstep::internal::Ending;

std::atomic<Guest*> own_guest = nullptr;
std::atomic<bool> forked_with_gpus = false;
std::atomic<bool> is_fork = false;

std::optional<int> number_in(std::initializer_list<const char*> names) {
  for (const char* name : names) {
    if (const auto number = lockstep::internal::parse_integer(current_variable(name).value_or("")))
      return number;
  }
  return std::nullopt;
}

std::vector<int> accessible_gpus() {
  std::vector<int> gpus;
  std::istringstream list(current_variable(kGpusVariable).value_or(""));
  for (std::string each; std::getline(list, each, ',');) gpus.push_back(std::stoi(each));
  return gpus;
}

/// What the launcher says, which holds until the process joins a group.
JobFacts launchers_facts(int node) {
  const int local_rank =
      number_in({"LOCAL_RANK", "SLURM_LOCALID", "OMPI_COMM_WORLD_LOCAL_RANK"}).value_or(0);
  return {.accelerator = "cpu",
          .rank = number_in({"RANK", "SLURM_PROCID", "OMPI_COMM_WORLD_RANK"}).value_or(local_rank),
          .local_rank = local_rank,
          .node_rank = node};
}

// A process that dies of one of these can do no more than write a byte, which is no whole frame.
void tell_of_fatal_signals() {
  for (const int fatal : {SIGSEGV, SIGBUS, SIGABRT, SIGFPE, SIGILL}) {
    struct sigaction action{};
    if (::sigaction(fatal, nullptr, &action) != 0 || action.sa_handler != SIG_DFL) continue;
    action.sa_flags = static_cast<int>(SA_RESETHAND | SA_NODEFER);
    action.sa_handler = [](int signal) {
      const std::array<size_t, 2> frame{1, static_cast<size_t>(signal)};
      if (Guest* guest = own_guest)
        ::send(guest->uplink().descriptor(), &frame, sizeof(size_t) + 1, MSG_NOSIGNAL);
      ::raise(signal);
    };
    ::sigaction(fatal, &action, nullptr);
  }
}

}  // namespace

void Guest::prepare_process() {
  if (!gpu_internal::register_virtual_gpus()) {
    throw MisconfigurationError(
        "This program links LibTorch's CUDA library, so it cannot have virtual GPUs.");
  }
  // It sees no device yet, and so starts no thread for one.
  torch::autograd::Engine::get_default_engine().initialize_device_threads_pool();
  gpu_internal::bind_all_threads(
      {.get = []() -> gpu_internal::Process& {
         c10::AutogradState::get_tls_state().set_multithreading_enabled(false);
         return get().gpu_state();
       },
       .get_if_made =
           [] { return own_guest != nullptr ? &own_guest.load()->gpu_state() : nullptr; },
       .count_gpus =
           [] {
             const auto visible = current_variable("CUDA_VISIBLE_DEVICES");
             return static_cast<int>(visible_gpus(visible, accessible_gpus()).size());
           }});
  ::pthread_atfork(nullptr, nullptr, [] {
    is_fork = true;
    Guest* parent = own_guest.exchange(nullptr);
    if (parent == nullptr) return;
    forked_with_gpus = !parent->gpus().touched().empty();
    parent->gpu_state().host_watch().pause(true);
    parent->ledger_.detach();
    ::close(parent->uplink_->descriptor());
  });
  finish_at_exit();
}

Guest& Guest::get() {
  if (Guest* guest = own_guest) return *guest;
  TORCH_CHECK(!forked_with_gpus,
              "Cannot re-initialize CUDA in forked subprocess. To use CUDA with multiprocessing, "
              "you must use the 'spawn' start method");
  static std::mutex mutex;
  const std::scoped_lock lock(mutex);
  if (Guest* guest = own_guest) return *guest;
  const int node = number_in({kNodeVariable}).value_or(0);
  auto uplink = std::make_unique<Uplink>(node);
  const message::Welcome& welcome = uplink->welcome();
  const auto gpus = std::make_shared<GpuNode>(
      GpuNodeOptions{welcome.host,
                     welcome.gpus,
                     welcome.gpu_memory_bytes,
                     GpuBacking::kVirtual,
                     {welcome.caching_allocator, welcome.workspace_bytes}});
  own_guest = new Guest(node, std::move(uplink), gpus);
  tell_of_fatal_signals();
  return *own_guest;
}

Guest* Guest::get_if_made() { return own_guest; }
bool Guest::is_bad_fork() { return forked_with_gpus; }
void Guest::forget_parent() { forked_with_gpus = false; }

Guest::Guest(int node, std::unique_ptr<Uplink> uplink, const std::shared_ptr<GpuNode>& gpus)
    : Rank({.node = node,
            .host = uplink->welcome().host,
            .accessible_gpus = accessible_gpus(),
            .gpu_seed = lockstep::internal::Digest()
                            .add(uplink->welcome().seed)
                            .add(launchers_facts(node).rank)
                            .value(),
            .checks = uplink->welcome().checks},
           gpus),
      uplink_(std::move(uplink)) {
  record.job = launchers_facts(node);
  uplink_->take_update = [this] { return take_record_update(*this); };
  gpu_state().node().count_in(ledger_.account(node), ledger_.account(uplink_->welcome().account));
}

void Guest::note_first_touch(int gpu) {
  const Uplink::Turn turn(*uplink_);
  // A library's own thread starts on cuda:0, as that of PyTorch's async_save does. No user can
  // mend that.
  if (const auto place = gpu_internal::interpreters_place.load(); place && place().empty()) return;
  Rank::note_first_touch(gpu);
  if (!record.job || !record.job->strategy.empty()) return;
  record.job->accelerator = "gpu";
  // Until a collective shows which GPU is its own, the report has the first that it used.
  for (const auto& context : gpu_state().known_contexts()) {
    if (context->physical() == gpu && record.job->gpus.empty())
      record.job->gpus = {context->device().index()};
  }
}

void Guest::suffer_faults() {
  static const bool has_faults = current_variable(kFaultsVariable) == "1";
  if (!has_faults) return;
  const Uplink::Turn turn(*uplink_);
  for (const Fault& fault : uplink_->ask(message::TakeFaults())) {
    if (fault.kind == Fault::Kind::kPartition) record.cut_off = true;
    if (fault.kind == Fault::Kind::kSignal) raise_signal(fault.signal);
    if (fault.kind == Fault::Kind::kThrow)
      throw std::runtime_error(fmt::format("The event at {} threw an exception.", fault.place));
  }
}

void Guest::fail(internal::Failure failure, bool by_signal) {
  const Uplink::Turn turn(*uplink_);
  if (std::exchange(has_ended_, true)) return;
  uplink_->ask(message::Fail{std::move(failure), by_signal});
}

void Guest::finish(int status) {
  const Uplink::Turn turn(*uplink_);
  if (status != 0) {
    return fail(last_error_.value_or(
        internal::Failure{.message = fmt::format("It {}.", Ending{.status = status}.describe())}));
  }
  if (has_ended_) return;
  relay_.drop_outputs();
  try {
    if (probe) probe->flush();
    finish_calls();
  } catch (const std::exception&) {
    return fail(internal::classify(std::current_exception()));
  }
  has_ended_ = true;
  uplink_->tell(message::Finish());
}

void Guest::finish_at_exit() {
  ::on_exit(
      [](int status, void* /*data*/) {
        // A rank that gives up before it has used a GPU is still the cause.
        const bool is_rank =
            !is_fork && number_in({"RANK", "LOCAL_RANK", "SLURM_PROCID", "OMPI_COMM_WORLD_RANK"});
        if (own_guest == nullptr && (status == 0 || !is_rank)) return;
        try {
          get().finish(status & 0xff);
        } catch (const IoError&) {  // NOLINT(bugprone-empty-catch): there is nobody left to tell.
        }
      },
      nullptr);
}

void Guest::publish() {
  const Uplink::Turn turn(*uplink_);
  uplink_->tell(message::Publish());
}

void Guest::observe(const internal::Observation& observation) {
  const Uplink::Turn turn(*uplink_);
  uplink_->tell(observation);
}

void Guest::raise_signal(int signal) {
  struct sigaction action{};
  ::sigaction(signal, nullptr, &action);
  if (action.sa_handler == SIG_DFL || signal == SIGSEGV || signal == SIGABRT)
    fail({.message = fmt::format("It {}.", Ending{.signal = signal}.describe())},
         /*by_signal=*/true);
  ::raise(signal);
}

void Guest::die(const std::string& reason) {
  fail({.message = reason}, /*by_signal=*/true);
  ::raise(SIGKILL);
}

}  // namespace lockstep::test::guests
