#include "lockstep/testing/equivalence.h"

#include <cmath>

#include <fmt/format.h>

#include "lockstep/framework/data/seed.h"
#include "lockstep/framework/internal/require.h"
#include "lockstep/framework/trainer/trainer.h"
#include "lockstep/testing/events.h"
#include "lockstep/testing/internal/difference.h"
#include "lockstep/testing/internal/replay.h"
#include "lockstep/testing/run.h"

namespace lockstep::test {
namespace {

using internal::Difference;
using internal::Feeding;
using internal::History;
using ::testing::AssertionFailure;
using ::testing::AssertionResult;
using ::testing::AssertionSuccess;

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
      for (const auto& buffer : module->named_buffers())
        names_.tensors[buffer.key()].is_buffer = true;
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

  std::vector<Difference> differing_bits(const Report& one, const Report& other) const {
    return internal::find_differences(one, other, names_, {});
  }

 private:
  const ModuleFactory& make_;
  const EquivalenceOptions& options_;
  History names_;
};

AssertionResult did_not_complete(const std::string& which, const Report& report) {
  return AssertionFailure() << which << " did not complete:\n" << report;
}

/// The ranks' run of so many steps, and single processes that are given its batches.
class Comparison {
 public:
  Comparison(Subject& subject, int64_t steps, const EquivalenceOptions& options)
      : subject_(subject), steps_(steps), tolerance_{options.rtol, options.atol} {
    many_ = subject.fit(steps, [&](TrainerOptions& trainer, FitOptions&) {
      trainer.callbacks.push_back(internal::record_into(recording_));
    });
    if (const EquivalenceOptions usual; options.rtol == usual.rtol && options.atol == usual.atol)
      tolerance_.precision = recording_.precision;
  }

  AssertionResult result() {
    if (many_.outcome != Outcome::kCompleted) return did_not_complete("The ranks' run", many_);
    const Single whole = run_single(Feeding::kWhole);
    if (!whole.completed()) return did_not_complete("The single process", whole.report);
    if (whole.differences.empty()) return AssertionSuccess();
    return AssertionFailure() << fmt::format("After step {}, {} from one process in {}. {}", steps_,
                                             many_.world_size == 1
                                                 ? "1 rank differs"
                                                 : fmt::format("{} ranks differ", many_.world_size),
                                             internal::describe(whole.differences),
                                             explain(whole.differences.front(), whole.history));
  }

 private:
  struct Single {
    Report report;
    History history;
    std::vector<Difference> differences;

    bool completed() const { return report.outcome == Outcome::kCompleted; }
  };

  Single run_single(Feeding feeding) {
    Single single;
    single.report = subject_.fit(many_.rank(0).steps, [&](TrainerOptions& trainer, FitOptions& in) {
      internal::replay(recording_, feeding, single.history, trainer, in);
    });
    if (!single.completed()) return single;
    single.differences =
        internal::find_differences(many_, single.report, single.history, tolerance_);
    return single;
  }

  /// Tries a suspected cause out.
  bool agrees_under(Feeding feeding, const std::string& name) {
    const Single single = run_single(feeding);
    return single.completed() &&
           std::ranges::count(single.differences, name, &Difference::name) == 0;
  }

  std::string explain(const Difference& difference, const History& history) {
    const auto found = history.tensors.find(difference.name);
    const auto tensor = found == history.tensors.end() ? internal::TensorHistory() : found->second;
    if (tensor.is_buffer && recording_.data_ranks > 1) {
      const bool is_norm =
          difference.name.find("running_") != std::string::npos && !recording_.syncs_batch_norm;
      std::string norm =
          "Batch norm takes its statistics from each rank's samples, unless sync_batchnorm is set.";
      if (agrees_under(Feeding::kRankZeroLast, difference.name)) {
        return "This buffer is fed by one rank only: it holds what rank 0's samples alone give. " +
               (is_norm ? norm : "Gather or reduce what goes into it.");
      }
      if (is_norm) return norm;
    }
    if (history.drew_random_numbers) {
      return "The step draws random numbers, which fall on other samples in one process. Turn "
             "dropout and other noise off for this comparison.";
    }
    if (recording_.accumulation > 1 && agrees_under(Feeding::kAccumulated, difference.name)) {
      return fmt::format(
          "A process that also accumulates {} batches agrees with them, so accumulating is what "
          "differs from one whole batch. {}",
          recording_.accumulation,
          tensor.is_buffer ? "This buffer is updated for each batch, and not for each step."
                           : "Each batch counts the same, however many samples or tokens its loss "
                             "averages over, and its samples do not meet those of the others.");
    }
    if (tensor.is_buffer) return "Look at what each rank writes to this buffer.";
    return explain_update(internal::ratio_of_updates(difference, tensor));
  }

  std::string explain_update(std::optional<double> ratio) const {
    const auto is = [&](double wanted) { return ratio && std::abs(*ratio / wanted - 1) < 0.03; };
    const int ranks = recording_.data_ranks;
    const int64_t batches = ranks * recording_.accumulation;
    if (ranks > 1 && is(1.0 / ranks)) {
      return fmt::format(
          "Its update is 1/{} of one process's, which is 1/world size. The ranks' gradients are "
          "averaged, so look for a loss over gathered tensors whose gradients do not flow back to "
          "the other ranks, and for one that is a sum, or is divided by the count of all ranks.",
          ranks);
    }
    if (ranks > 1 && is(ranks)) {
      return fmt::format(
          "Its update is {} times one process's, which is the world size. Look for a loss, a "
          "gradient or a learning rate that is multiplied by it, or summed over the ranks.",
          ranks);
    }
    if (batches > ranks && is(1.0 / static_cast<double>(batches))) {
      return fmt::format(
          "Its update is 1/{} of one process's, and a step has {} batches on all ranks together. "
          "Look for a loss that is a sum over its samples.",
          batches, batches);
    }
    return (ratio ? fmt::format("Its update is {:.3g} times one process's. ", *ratio)
                  : "Its update is no multiple of one process's. ") +
           "Look for a loss that averages over a count that differs between batches, such as their "
           "real tokens, and for one in which the samples of a batch affect each other.";
  }

  Subject& subject_;
  int64_t steps_;
  internal::Tolerance tolerance_;
  internal::Recording recording_;
  Report many_;
};

}  // namespace

AssertionResult trains_like_one_process(const ModuleFactory& make,
                                        const EquivalenceOptions& options) {
  Subject subject(make, options);
  // Only a finished fit shows the whole model under every strategy, so each step costs a run.
  AssertionResult at_the_end = Comparison(subject, options.steps, options).result();
  for (int64_t steps = 1; !at_the_end && steps < options.steps; ++steps) {
    AssertionResult earlier = Comparison(subject, steps, options).result();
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
    const std::vector<Difference> differences = subject.differing_bits(resumed, whole);
    if (differences.empty()) continue;
    return AssertionFailure() << fmt::format(
               "{} differs from the uninterrupted one in {}. {}", which,
               internal::describe(differences),
               step == 0
                   ? "It had no checkpoint yet, so the training does not repeat itself: look for "
                     "a global, or a generator without a seed."
                   : "Look for state that on_save_checkpoint does not save.");
  }
  return AssertionSuccess();
}

}  // namespace lockstep::test
