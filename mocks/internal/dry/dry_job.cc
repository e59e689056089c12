#include "lockstep/mocks/internal/dry/dry_job.h"

#include <fmt/format.h>

#include "lockstep/framework/errors.h"
#include "lockstep/framework/internal/text.h"
#include "lockstep/framework/module/job.h"
#include "lockstep/framework/module/module.h"

namespace lockstep::test::internal {
namespace {

/// Follows the two steps, and says what each piece of memory is for.
class TwoSteps final : public Callback {
 public:
  TwoSteps(DryHost& host, int64_t batches_per_step, DryRank& result)
      : host_(host), memory_(host.gpus().memory()), per_step_(batches_per_step), result_(result) {
    host.before_batch = [this] {
      if (batches_ != per_step_) return;
      memory_.recorder.start(
          host_.gpus().process().context(job().device().index()).current_stream());
    };
  }

  void on_train_start() override {
    for (const at::Tensor& parameter : job().module().parameters()) {
      if (!parameter.requires_grad()) continue;
      parameter.register_hook([memory = memory_.weak_from_this()](const at::Tensor& gradient) {
        if (const auto alive = memory.lock()) alive->classify(gradient, Holding::kGradients);
      });
    }
  }

  void on_before_optimizer_step(torch::optim::Optimizer& optimizer) override {
    memory_.end_fusion();
    for (const at::Tensor& each : parameters_of(optimizer))
      memory_.classify(each.grad(), Holding::kGradients);
    memory_.recorder.begin_optimizer();
    if (!optimizer_began_) optimizer_began_ = memory_.ledger.end();
  }

  void on_train_batch_end(const at::Tensor& /*loss*/, const Batch& /*batch*/,
                          int64_t /*index*/) override {
    memory_.end_fusion();
    if (const auto first = std::exchange(optimizer_began_, {}))
      memory_.ledger.reclassify_since(*first, Holding::kOptimizerState);
    if (++batches_ < 2 * per_step_) return;
    result_.tape = memory_.recorder.take();
    result_.gpus = memory_.ledger.peaks();
    result_.readers = host_.gpus().readers();
    result_.warnings = host_.warnings;
    host_.gpus().close();
    throw Killed();
  }

 private:
  DryHost& host_;
  DryMemory& memory_;
  int64_t per_step_;
  DryRank& result_;
  int64_t batches_ = 0;
  std::optional<MemoryLedger::Line> optimizer_began_;
};

class DryTask final : public Task {
 public:
  DryTask(std::function<void()> body, std::optional<std::string>& first_error)
      : body_(std::move(body)), first_error_(first_error) {}

 private:
  void run() override {
    try {
      body_();
    } catch (const c10::Error& error) {
      fail(error.what_without_backtrace());
    } catch (const std::exception& error) {
      fail(error.what());
    }
  }
  void on_enter() override {}
  void on_leave() override {}
  void on_terminate() override { fail("A rank has called std::terminate."); }
  void fail(const char* message) {
    if (!first_error_) first_error_ = message;
  }

  std::function<void()> body_;
  std::optional<std::string>& first_error_;
};

}  // namespace

std::vector<DryRank> run_dry(const DryCluster& cluster, const std::vector<int>& ranks,
                             int64_t batches_per_step,
                             const std::function<void(const CallbackPtr&)>& fit) {
  Scheduler scheduler(/*seed=*/0, /*watchdog=*/std::chrono::hours(1));
  Exchange exchange(scheduler, ranks, std::max(cluster.ranks_per_node, 1));
  std::vector<DryRank> results(ranks.size());
  std::optional<std::string> error;
  std::deque<DryTask> tasks;
  for (size_t i = 0; i < ranks.size(); ++i) {
    results[i].rank = ranks[i];
    const auto body = [&, &result = results[i]] {
      DryHost host(cluster, result.rank, exchange);
      fit(std::make_shared<TwoSteps>(host, batches_per_step, result));
    };
    scheduler.add(tasks.emplace_back(body, error));
  }
  scheduler.run();
  const std::optional<std::string> cause = error;  // Those that are now ended may fail too.
  scheduler.finish();
  if (cause) throw Error(*cause);
  std::vector<int> unfinished;
  for (const DryRank& each : results) {
    if (each.gpus.empty()) unfinished.push_back(each.rank);
  }
  if (unfinished.empty()) return results;
  throw Error(
      fmt::format("Two steps were not finished by {}. `lockstep run` on a small model says why.",
                  lockstep::internal::format_ranks(unfinished)));
}

}  // namespace lockstep::test::internal
