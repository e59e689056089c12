#include "lockstep/mocks/internal/rank/rank.h"

#include <c10/util/ScopeExit.h>
#include <fmt/format.h>

#include "lockstep/framework/errors.h"
#include "lockstep/framework/host/internal/child_process.h"
#include "lockstep/mocks/gpu/internal/process.h"
#include "lockstep/mocks/internal/rank/order_findings.h"

namespace lockstep::test::internal {
namespace {

thread_local Rank* thread_rank = nullptr;

}  // namespace

Rank& Rank::current() {
  if (thread_rank != nullptr) return *thread_rank;
  throw Error(
      "This thread is not a simulated process. The simulator does not schedule threads that the "
      "program starts, and a process group or host of a run cannot be used after it.");
}

Rank::Rank(RankSetup given, std::shared_ptr<GpuNode> node)
    : setup(std::move(given)),
      record{.index = setup.index, .node = setup.node, .host = setup.host},
      gpus_(std::make_shared<GpuProcess>(
          std::move(node),
          GpuProcessOptions{
              .accessible = setup.accessible_gpus,
              .visible_devices =
                  [] { return lockstep::internal::current_variable("CUDA_VISIBLE_DEVICES"); },
              .seed = setup.gpu_seed,
              .on_first_touch = [this](int gpu) { note_first_touch(gpu); }})),
      gpu_state_(&gpu_internal::state_of(*gpus_)) {
  // Enough for a small test, and a loop shows its race again. Ranks mostly run the same code.
  constexpr int kRanksWithPlaces = 8;
  constexpr int kFirstAccesses = 256;
  if (setup.index < kRanksWithPlaces) gpu_state_->races().note_places_of_next(kFirstAccesses);
  if (!setup.checks) return;
  probe = std::make_unique<Probe>(
      Probe::Outlets{.observe = [this](const Observation& observation) { observe(observation); },
                     .warn = [this](const Warning& warning) { record.warnings.push_back(warning); },
                     .gpu_bytes = [this] { return gpus_->allocated_bytes(); }});
}

Rank::~Rank() {
  gpu_state_->order().abandon();
  gpu_state_->host_watch().pause(true);
}

void Rank::note_races() {
  const auto races = gpu_state_->races().take_new();
  if (setup.checks) warn_of_races(races, record.warnings);
}

void Rank::finish_calls() {
  const auto pending = gpu_state_->order().never_awaited();
  if (setup.checks && !pending.empty() && !record.killed)
    record.warnings.push_back(describe_pending(pending));
  gpu_state_->order().drain();
  gpu_state_->host_watch().update();
}

void Rank::enter(Host& host, const std::function<void()>& body) {
  thread_rank = this;
  const auto leave = c10::make_scope_exit([] { thread_rank = nullptr; });
  const ScopedGpuProcess gpu_scope(gpus_);
  const ScopedHost host_scope(host);
  const auto assertions = intercept_assertions(/*of_all_threads=*/false);
  body();
}

std::shared_ptr<void> Rank::intercept_assertions(bool of_all_threads) {
  if (assertion_hooks.intercept == nullptr) return nullptr;
  return assertion_hooks.intercept(of_all_threads,
                                   [this](const Assertion& failed) { report(failed); });
}

void Rank::note_first_touch(int gpu) {
  if (record.killed) return;
  std::string cause = activity.empty() ? "with a tensor" : fmt::format("during {}", activity);
  std::string site = describe_site(current_label().site);
  if (const auto place = gpu_internal::interpreters_place.load(); place && activity.empty())
    site = place();
  if (!site.empty()) cause += " at " + site;
  if (record.step >= 0) cause += fmt::format(" in step {}", record.step);
  record.gpus_touched.emplace(gpu, std::move(cause));
}

std::string describe_termination() {
  const std::exception_ptr exception = std::current_exception();
  return "It called std::terminate. " + (exception ? classify(exception).message : "");
}

}  // namespace lockstep::test::internal
