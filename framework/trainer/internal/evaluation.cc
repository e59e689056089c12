#include "lockstep/framework/trainer/internal/evaluation.h"

#include <ATen/ATen.h>
#include <fmt/format.h>

#include "lockstep/framework/checkpoint/internal/together.h"
#include "lockstep/framework/errors.h"
#include "lockstep/framework/trainer/internal/settings.h"

namespace lockstep::internal {
namespace {

/// Evaluation mode for a scope, after which each layer is as it was: a frozen one stays frozen.
class ScopedEvaluation {
 public:
  ScopedEvaluation(Call& job, Phase phase)
      : job_(job),
        loop_(std::exchange(job.loop(), {.phase = phase})),
        context_(std::exchange(job.logs().context, {.evaluating = true})) {
    modes_.emplace_back(&job.module(), job.module().is_training());
    for (const auto& layer : job.module().modules(/*include_self=*/false)) {
      modes_.emplace_back(layer.get(), layer->is_training());
    }
    job.module().eval();
  }
  ScopedEvaluation(const ScopedEvaluation&) = delete;
  ScopedEvaluation& operator=(const ScopedEvaluation&) = delete;
  ~ScopedEvaluation() {
    for (const auto& [layer, training] : modes_) layer->train(training);
    job_.loop() = loop_;
    job_.logs().context = context_;
  }

 private:
  Call& job_;
  Call::Loop loop_;
  LogContext context_;
  std::vector<std::pair<torch::nn::Module*, bool>> modes_;
  at::NoGradGuard no_grad_;
};

struct EvaluationHooks {
  void (Hooks::*start)();
  void (Hooks::*epoch_start)();
  void (Hooks::*batch_start)(const Batch&, int64_t);
  void (Module::*step)(const Batch&, int64_t);
  void (Hooks::*batch_end)(const Batch&, int64_t);
  void (Hooks::*epoch_end)();
  void (Hooks::*end)();
};

constexpr EvaluationHooks kValidation{
    &Hooks::on_validation_start,       &Hooks::on_validation_epoch_start,
    &Hooks::on_validation_batch_start, &Module::validation_step,
    &Hooks::on_validation_batch_end,   &Hooks::on_validation_epoch_end,
    &Hooks::on_validation_end};
constexpr EvaluationHooks kTest{&Hooks::on_test_start,       &Hooks::on_test_epoch_start,
                                &Hooks::on_test_batch_start, &Module::test_step,
                                &Hooks::on_test_batch_end,   &Hooks::on_test_epoch_end,
                                &Hooks::on_test_end};

std::optional<int64_t> batch_limit(const Call& job, std::optional<int64_t> total) {
  const TrainerOptions& options = job.options();
  if (job.phase() == Phase::kTest) {
    return batches_in(options.limit_test_batches, total, "limit_test_batches");
  }
  if (job.phase() == Phase::kPredict) {
    return batches_in(options.limit_predict_batches, total, "limit_predict_batches");
  }
  const auto limit = batches_in(options.limit_val_batches, total, "limit_val_batches");
  if (job.phase() == Phase::kValidate || options.num_sanity_val_steps < 0) return limit;
  return batches_in(options.num_sanity_val_steps, limit, {});
}

using Visit = std::function<void(const Batch&, int64_t index, std::span<const int64_t> samples)>;

void for_each_batch(Call& job, const DataLoaders& loaders, const Visit& visit) {
  const Communicator& ranks = job.data_communicator();
  job.strategy().begin_evaluation();
  for (int i = 0; i < std::ssize(loaders); ++i) {
    Batches batches = loaders[i].open({ranks.rank(), ranks.world_size(), job.current_epoch()},
                                      Reading::kEvaluation);
    const std::optional<int64_t> limit = batch_limit(job, batches.remaining());
    job.loop().dataloader_index = i;
    job.loop().num_batches = limit;
    if (loaders.size() > 1) job.logs().context.key_suffix = fmt::format("/dataloader_idx_{}", i);
    Observer& observer = current_host().observer();
    const bool observed = job.stage() == Stage::kFit && job.phase() == Phase::kValidate;
    if (observed) observer.on_pass_start(batches.pass());
    for (int64_t index = 0; index != limit && !batches.done(); ++index) {
      const Batch loaded = *batches.next();
      if (observed) observer.on_samples(/*training=*/false, loaded, batches.last_indices());
      visit(job.begin_batch(loaded), index, batches.last_indices());
      job.end_batch();
    }
    if (observed) observer.on_pass_end(/*training=*/false, batches.remaining() == 0);
  }
  job.logs().context.key_suffix.clear();
  job.strategy().end_evaluation();
}

Batch run_step(Call& job, const Batch& batch, const Strategy::Step& step) {
  const ScopedAutocast autocast(job.device().type(), job.precision().autocast_dtype());
  return job.strategy().evaluation_step(step, batch);
}

/// One rank's predictions for one loader.
struct Predictions {
  std::vector<Batch> outputs;
  std::vector<int64_t> samples;  ///< Empty for a stream.

  void add(const Batch& rows, int64_t expected, std::span<const int64_t> indices) {
    for (const auto& [name, tensor] : rows) {
      if (tensor.defined() && tensor.dim() > 0 && tensor.size(0) == expected) continue;
      throw Error(fmt::format(
          "predict_step must return a row for each of its {} samples, but \"{}\" has {}.", expected,
          name, tensor.defined() && tensor.dim() > 0 ? tensor.size(0) : 0));
    }
    outputs.push_back(rows.map([](const at::Tensor& tensor) {
      return tensor.to(at::kCPU, tensor.scalar_type(), /*non_blocking=*/false, /*copy=*/true);
    }));
    samples.insert(samples.end(), indices.begin(), indices.end());
  }

  Batch gather(const Communicator& ranks) const {
    State own;
    own.set("outputs", outputs.empty() ? State() : state_of(concatenate(outputs)));
    own.set("samples", at::tensor(samples, at::kLong));
    constexpr std::string_view kPurpose = "predictions";
    const std::vector<c10::IValue> each = ranks.gather_values(own.value(), 0, kPurpose);
    State all;
    on_rank_zero(ranks, kPurpose, {}, [&] { all = state_of(in_order(each)); });
    return batch_of(State(ranks.broadcast_value(all.value(), 0, kPurpose)));
  }

  static Batch in_order(const std::vector<c10::IValue>& of_each_rank) {
    std::vector<Batch> parts;
    std::vector<at::Tensor> indices;
    for (const c10::IValue& value : of_each_rank) {
      const auto part = State(value).get<State>("outputs");
      if (part.keys().empty()) continue;
      parts.push_back(batch_of(part));
      indices.push_back(State(value).get<at::Tensor>("samples"));
    }
    if (parts.empty()) return {};
    const at::Tensor order = at::cat(indices).argsort();
    return concatenate(parts).map([&](const at::Tensor& tensor) {
      return order.numel() == 0 ? tensor : tensor.index_select(0, order);
    });
  }
};

}  // namespace

Batch batch_of(const State& tensors) {
  Batch batch;
  for (const std::string& name : tensors.keys()) batch.set(name, tensors.get<at::Tensor>(name));
  return batch;
}

LoggedValues evaluate(Call& job, const DataLoaders& loaders, Phase phase) {
  const EvaluationHooks& hooks = phase == Phase::kTest ? kTest : kValidation;
  const ScopedEvaluation scope(job, phase);
  job.notify(hooks.start);
  job.notify(hooks.epoch_start);
  for_each_batch(job, loaders, [&](const Batch& batch, int64_t index, auto /*samples*/) {
    job.notify(hooks.batch_start, batch, index);
    run_step(job, batch, [&](Module& module, const Batch& part) {
      (module.*hooks.step)(part, index);
      return Batch();
    });
    job.notify(hooks.batch_end, batch, index);
  });

  // Before the hooks, so that they can read the epoch's values, and again for what they log.
  LoggedValues values = job.logs().finish_epoch(job.module(), job.data_communicator());
  job.notify(hooks.epoch_end);
  for (const auto& [key, value] : job.logs().finish_epoch(job.module(), job.data_communicator())) {
    values[key] = value;
  }
  job.logs().metrics.reset(job.module(), /*evaluating=*/true);
  if (phase == Phase::kValidate && job.stage() == Stage::kFit) {
    ++job.state().position.validations;
    job.state().position.validation_due = false;
  }
  if (phase != Phase::kSanityCheck) job.write_logs(/*per_step=*/false, job.current_epoch());
  job.notify_without_logs(hooks.end);
  return values;
}

std::vector<Batch> predict(Call& job, const DataLoaders& loaders) {
  const ScopedEvaluation scope(job, Phase::kPredict);
  job.notify(&Hooks::on_predict_start);
  job.notify(&Hooks::on_predict_epoch_start);
  std::vector<Predictions> own(loaders.size());
  for_each_batch(job, loaders, [&](const Batch& batch, int64_t index, auto samples) {
    job.notify(&Hooks::on_predict_batch_start, batch, index);
    const Batch outputs = run_step(job, batch, [&](Module& module, const Batch& part) {
      return module.predict_step(part, index);
    });
    own[job.dataloader_index()].add(outputs, batch.size(), samples);
    job.notify(&Hooks::on_predict_batch_end, outputs, batch, index);
  });
  job.notify(&Hooks::on_predict_epoch_end);
  std::vector<Batch> results;
  results.reserve(own.size());
  for (const Predictions& each : own) results.push_back(each.gather(job.data_communicator()));
  job.notify(&Hooks::on_predict_end);
  return results;
}

}  // namespace lockstep::internal
