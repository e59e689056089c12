#include "lockstep/testing/internal/replay.h"

#include <algorithm>

#include "lockstep/framework/checkpoint/internal/generators.h"
#include "lockstep/framework/trainer/internal/call.h"

namespace lockstep::test::internal {
namespace {

class BatchRecorder final : public Callback {
 public:
  explicit BatchRecorder(Recording& recording) : recording_(recording) {}

  void on_train_batch_start(const Batch& batch, int64_t index) override {
    const Communicator& ranks = job().data_communicator();
    recording_.batches[job().current_epoch()][index][ranks.rank()] = batch.map(
        [](const at::Tensor& tensor) { return tensor.to(at::kCPU, false, /*copy=*/true); });
    recording_.data_ranks = ranks.world_size();
    recording_.accumulation = call().options().accumulate_grad_batches;
    recording_.syncs_batch_norm = call().options().sync_batchnorm;
    recording_.precision = job().plan().precision;
  }

  void on_before_optimizer_step(torch::optim::Optimizer& optimizer) override {
    if (recording_.precision != PrecisionKind::kFloat16Mixed) return;
    const auto& all = job().optimizers().optimizers();
    const int64_t place = std::ranges::find(all, &optimizer, &OptimizerPtr::get) - all.begin();
    recording_.updates.emplace(job().global_step(),
                               job().module().automatic_optimization ? place : 0);
  }

  void on_before_backward(const at::Tensor& /*loss*/) override {
    if (recording_.precision != PrecisionKind::kFloat16Mixed) return;
    recording_.loss_scales[job().global_step()] =
        call().precision().scale_loss(at::ones({}, job().device())).item<double>();
  }

 private:
  // Every Job is the Trainer's.
  lockstep::internal::Call& call() const { return static_cast<lockstep::internal::Call&>(job()); }

  Recording& recording_;
};

/// Whether a step overflows depends on the size of the batch. So this skips the steps that the
/// ranks skipped, and stays below their scale.
class FollowingScaler final : public Precision {
 public:
  explicit FollowingScaler(const Recording& recording) : recording_(recording) {}

  void follow(const Job& job) { job_ = &job; }

  PrecisionKind kind() const override { return PrecisionKind::kFloat16Mixed; }
  std::optional<at::ScalarType> autocast_dtype() const override { return at::kHalf; }
  at::Tensor scale_loss(const at::Tensor& loss) const override { return scaler().scale_loss(loss); }
  bool unscale_gradients(const std::vector<at::Tensor>& parameters,
                         const Communicator& ranks) override {
    const int64_t step = job_->global_step();
    update_ = {step, update_.first == step ? update_.second + 1 : 0};
    return scaler().unscale_gradients(parameters, ranks) && recording_.updates.contains(update_);
  }

 private:
  Float16MixedPrecision scaler() const {
    const auto next = recording_.loss_scales.upper_bound(job_->global_step());
    const double scale = next == recording_.loss_scales.begin() ? 1 : std::prev(next)->second;
    const auto batches = static_cast<double>(recording_.accumulation * recording_.data_ranks);
    return Float16MixedPrecision({.init_scale = scale / batches});
  }

  const Recording& recording_;
  const Job* job_ = nullptr;
  std::pair<int64_t, int64_t> update_{-1, 0};
};

at::Tensor copy_in_double(const at::Tensor& tensor) {
  return tensor.detach().to(at::kCPU, at::kDouble, /*non_blocking=*/false, /*copy=*/true);
}

std::vector<at::Tensor> states_of_generators(const Job& job) {
  const State saved = lockstep::internal::save_generators(job.plan().own_gpus);
  std::vector<at::Tensor> states = saved.get_list<at::Tensor>("gpus");
  states.push_back(saved.get<at::Tensor>("cpu"));
  return states;
}

/// Runs in the single process, each of whose batches stands for `joined` of a rank's.
class Replayer final : public Callback {
 public:
  Replayer(const Recording& recording, int64_t joined, History& history)
      : scaler(std::make_shared<FollowingScaler>(recording)),
        recording_(recording),
        joined_(joined),
        history_(history) {}

  void on_fit_start() override { scaler->follow(job()); }

  void on_train_batch_start(const Batch& /*batch*/, int64_t index) override {
    const int64_t left = std::ssize(recording_.batches.at(job().current_epoch())) - index * joined_;
    weight_ = static_cast<double>(std::min(left, joined_)) / static_cast<double>(joined_);
    generators_ = states_of_generators(job());
    for_each_tensor([](const at::Tensor& tensor, TensorHistory& history) {
      history.before_last_step = copy_in_double(tensor);
    });
  }

  // An epoch's last step may have fewer batches, and the Trainer then makes it that much smaller.
  void on_before_backward(const at::Tensor& loss) override {
    if (weight_ == 1 || !loss.requires_grad()) return;
    loss.register_hook(
        [weight = weight_](const at::Tensor& gradient) { return gradient * weight; });
  }

  void on_before_optimizer_step(torch::optim::Optimizer& /*optimizer*/) override {
    for_each_tensor([](const at::Tensor& tensor, TensorHistory& history) {
      if (history.is_buffer || !tensor.grad().defined() || tensor.grad().is_sparse()) return;
      const at::Tensor size = copy_in_double(tensor.grad()).abs().nan_to_num(0, 0, 0);
      history.gradient_size = history.gradient_size.defined() ? history.gradient_size + size : size;
    });
  }

  void on_train_batch_end(const at::Tensor& /*loss*/, const Batch& /*batch*/,
                          int64_t /*index*/) override {
    history_.drew_random_numbers |=
        !std::ranges::equal(generators_, states_of_generators(job()), &at::Tensor::equal);
    for_each_tensor([](const at::Tensor& tensor, TensorHistory& history) {
      const at::Tensor& before = history.before_last_step;
      if (!before.defined() || before.sizes() != tensor.sizes()) return;
      history.squared_steps += (copy_in_double(tensor) - before).square().nansum().item<double>();
    });
  }

  const std::shared_ptr<FollowingScaler> scaler;

 private:
  void for_each_tensor(const std::function<void(const at::Tensor&, TensorHistory&)>& visit) {
    for (const bool buffers : {false, true}) {
      const Module& module = job().module();
      for (const auto& tensor : buffers ? module.named_buffers() : module.named_parameters()) {
        if (!tensor->defined()) continue;
        TensorHistory& history = history_.tensors[tensor.key()];
        history.is_buffer = buffers;
        visit(*tensor, history);
      }
    }
  }

  const Recording& recording_;
  int64_t joined_;
  History& history_;
  double weight_ = 1;
  std::vector<at::Tensor> generators_;
};

DataLoader joined_batches(const Recording& recording, int64_t joined, bool ends_with_rank_zero) {
  return DataLoader([=, &recording](const Shard& shard) -> BatchSource {
    const auto& epoch = recording.batches.at(shard.epoch);
    const bool is_last_epoch = shard.epoch == recording.batches.rbegin()->first;
    return [=, &epoch, next = int64_t{0}]() mutable -> std::optional<Batch> {
      const int64_t end = std::min(next + joined, std::ssize(epoch));
      const bool alone = ends_with_rank_zero && is_last_epoch && end == std::ssize(epoch);
      std::vector<Batch> parts;
      for (; next < end; ++next) {
        for (const auto& [rank, batch] : epoch.at(next)) {
          if (!alone || rank == 0) parts.push_back(batch);
        }
      }
      return parts.empty() ? std::nullopt : std::optional(concatenate(parts));
    };
  });
}

}  // namespace

CallbackPtr record_into(Recording& recording) { return std::make_shared<BatchRecorder>(recording); }

void replay(const Recording& recording, Feeding feeding, History& history, TrainerOptions& trainer,
            FitOptions& inputs) {
  const int64_t joined = feeding == Feeding::kAccumulated ? 1 : recording.accumulation;
  trainer.devices = 1;
  trainer.strategy = "single";
  trainer.sync_batchnorm = false;
  trainer.limit_train_batches = 1.0;
  trainer.accumulate_grad_batches = recording.accumulation / joined;
  if (auto* interval = std::get_if<int64_t>(&trainer.val_check_interval.value))
    *interval = (*interval + joined - 1) / joined;
  const auto replayer = std::make_shared<Replayer>(recording, joined, history);
  trainer.callbacks.push_back(replayer);
  if (recording.precision == PrecisionKind::kFloat16Mixed) trainer.precision = replayer->scaler;
  inputs.train_dataloader = joined_batches(recording, joined, feeding == Feeding::kRankZeroLast);
}

}  // namespace lockstep::test::internal
