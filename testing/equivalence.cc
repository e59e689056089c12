#include "lockstep/testing/equivalence.h"

#include <map>
#include <set>

#include <fmt/format.h>

#include "lockstep/framework/data/seed.h"
#include "lockstep/framework/internal/require.h"
#include "lockstep/framework/trainer/trainer.h"
#include "lockstep/testing/events.h"
#include "lockstep/testing/run.h"

namespace lockstep::test {
namespace {

using ::testing::AssertionFailure;
using ::testing::AssertionResult;
using ::testing::AssertionSuccess;

/// By epoch, place in the epoch, and rank.
using SeenBatches = std::map<int64_t, std::map<int64_t, std::map<int, Batch>>>;

class BatchRecorder final : public Callback {
 public:
  explicit BatchRecorder(SeenBatches& seen) : seen_(seen) {}

  void on_train_batch_start(const Batch& batch, int64_t index) override {
    seen_[job().current_epoch()][index][job().data_communicator().rank()] = batch.map(
        [](const at::Tensor& tensor) { return tensor.to(at::kCPU, false, /*copy=*/true); });
  }

 private:
  SeenBatches& seen_;
};

DataLoader joined_batches(const SeenBatches& seen) {
  return DataLoader([&seen](const Shard& shard) -> BatchSource {
    return [&epoch = seen.at(shard.epoch), index = int64_t{0}]() mutable -> std::optional<Batch> {
      if (!epoch.contains(index)) return std::nullopt;
      std::vector<Batch> parts;
      for (const auto& [rank, batch] : epoch.at(index++)) parts.push_back(batch);
      return concatenate(parts);
    };
  });
}

/// One module under one set of options, to be fitted in several ways.
class Subject {
 public:
  using Change = std::function<void(TrainerOptions&, FitOptions&)>;

  Subject(const ModuleFactory& make, const EquivalenceOptions& options)
      : make_(make), options_(options) {
    using lockstep::internal::require;
    require(options.ranks >= 1 && options.ranks <= kMaxGpusPerNode, "ranks", options.ranks,
            fmt::format("from 1 to {}", kMaxGpusPerNode));
    require(options.steps >= 1, "steps", options.steps, "at least 1");
  }

  Report fit(int64_t steps, const Change& change, int restarts = 0) {
    return run({.mode = RunMode::kSim, .gpus_per_node = options_.ranks, .restarts = restarts}, [&] {
      seed_everything(0);
      const std::shared_ptr<Module> module = make_();
      for (const auto& buffer : module->named_buffers()) buffers_.insert(buffer.key());
      TrainerOptions trainer{.devices = options_.ranks,
                             .strategy = "ddp",
                             .logger = false,
                             .enable_checkpointing = false,
                             .enable_progress_bar = false,
                             .enable_model_summary = false};
      if (options_.configure) options_.configure(trainer);
      trainer.max_steps = steps;
      FitOptions inputs;
      change(trainer, inputs);
      Trainer(std::move(trainer)).fit(*module, inputs);
    });
  }

  /// Such as "net.1.running_mean by 0.25, and 4 more tensors", or nothing.
  std::string difference(const Report& one, const Report& other, double rtol, double atol) const {
    const std::map<std::string, at::Tensor> theirs(other.weights.begin(), other.weights.end());
    std::vector<std::pair<std::string, double>> differing;
    for (const auto& [name, tensor] : one.weights) {
      const at::Tensor mine = tensor.to(at::kDouble);
      const at::Tensor wanted = theirs.at(name).to(at::kDouble);
      if (at::allclose(mine, wanted, rtol, atol, /*equal_nan=*/true)) continue;
      differing.emplace_back(name, (mine - wanted).abs().max().item<double>());
    }
    if (differing.empty()) return {};
    // The forward pass writes buffers, and only afterwards does the optimizer write parameters.
    std::ranges::stable_partition(differing,
                                  [&](const auto& each) { return buffers_.contains(each.first); });
    std::string text = fmt::format("{} by {:.3g}", differing[0].first, differing[0].second);
    if (differing.size() > 1) text += fmt::format(", and in {} more", differing.size() - 1);
    return text;
  }

 private:
  const ModuleFactory& make_;
  const EquivalenceOptions& options_;
  std::set<std::string> buffers_;
};

AssertionResult did_not_complete(const std::string& which, const Report& report) {
  return AssertionFailure() << which << " did not complete:\n" << report;
}

AssertionResult compare_with_one_process(Subject& subject, int64_t steps,
                                         const EquivalenceOptions& options) {
  SeenBatches seen;
  const Report many = subject.fit(steps, [&](TrainerOptions& trainer, FitOptions&) {
    trainer.callbacks.push_back(std::make_shared<BatchRecorder>(seen));
  });
  if (many.outcome != Outcome::kCompleted) return did_not_complete("The ranks' run", many);
  const Report one =
      subject.fit(many.rank(0).steps, [&](TrainerOptions& trainer, FitOptions& inputs) {
        trainer.devices = 1;
        trainer.strategy = "single";
        trainer.sync_batchnorm = false;
        trainer.limit_train_batches = 1.0;
        inputs.train_dataloader = joined_batches(seen);
      });
  if (one.outcome != Outcome::kCompleted) return did_not_complete("The single process", one);
  const std::string difference = subject.difference(many, one, options.rtol, options.atol);
  if (difference.empty()) return AssertionSuccess();
  const bool batch_norm = difference.find("running_") != std::string::npos;
  return AssertionFailure() << fmt::format(
             "After step {}, {} ranks differ from one process in {}. {}", steps, options.ranks,
             difference,
             batch_norm ? "Batch norm takes its statistics from each rank's samples, unless "
                          "sync_batchnorm is set."
                        : "Look for a loss that is not a mean over samples, and for random draws "
                          "such as dropout.");
}

}  // namespace

AssertionResult trains_like_one_process(const ModuleFactory& make,
                                        const EquivalenceOptions& options) {
  Subject subject(make, options);
  // Only a finished fit shows the whole model under every strategy, so each step costs a run.
  AssertionResult at_the_end = compare_with_one_process(subject, options.steps, options);
  for (int64_t steps = 1; !at_the_end && steps < options.steps; ++steps) {
    AssertionResult earlier = compare_with_one_process(subject, steps, options);
    if (!earlier) return earlier;
  }
  return at_the_end;
}

AssertionResult resumes_exactly(const ModuleFactory& make, const EquivalenceOptions& options) {
  Subject subject(make, options);
  const Report whole = subject.fit(options.steps, [](TrainerOptions&, FitOptions&) {});
  if (whole.outcome != Outcome::kCompleted) return did_not_complete("The uninterrupted run", whole);
  // After a kill at step 0 the job starts afresh, which tests that it repeats itself at all.
  for (int64_t step = 0; step < whole.rank(0).steps; ++step) {
    const Events events({{.step = step, .ranks = {0}, .action = actions::kill()}});
    const auto interrupt = [&](TrainerOptions& trainer, FitOptions& inputs) {
      trainer.enable_checkpointing = true;
      trainer.callbacks.push_back(std::make_shared<ModelCheckpoint>(
          ModelCheckpointOptions{.dirpath = "each_step", .every_n_train_steps = 1}));
      trainer.callbacks.push_back(events.callback());
      inputs.ckpt_path = "last";
    };
    const Report resumed = subject.fit(options.steps, interrupt, /*restarts=*/1);
    const std::string which = fmt::format("The run that resumed from step {}", step);
    if (resumed.outcome != Outcome::kCompleted) return did_not_complete(which, resumed);
    const std::string difference = subject.difference(resumed, whole, 0, 0);
    if (difference.empty()) continue;
    return AssertionFailure() << fmt::format(
               "{} differs from the uninterrupted one in {}. {}", which, difference,
               step == 0
                   ? "It had no checkpoint yet, so the training does not repeat itself: look for "
                     "a global, or a generator without a seed."
                   : "Look for state that on_save_checkpoint does not save.");
  }
  return AssertionSuccess();
}

}  // namespace lockstep::test
