#include "lockstep/testing/events.h"

#include <csignal>

#include <ATen/ATen.h>
#include <fmt/format.h>

#include "lockstep/framework/errors.h"
#include "lockstep/framework/host/host.h"
#include "lockstep/framework/module/module.h"
#include "lockstep/mocks/process/internal/shared_array.h"
#include "lockstep/mocks/sim/faults.h"
#include "lockstep/testing/run.h"

namespace lockstep::test {

struct Events::Shared {
  std::vector<Event> events;
  /// For each event, the restart count when it fired, or -1. Real processes write it too.
  internal::SharedArray<int> fired_in;
};

class Events::Firing final : public Callback {
 public:
  explicit Firing(std::shared_ptr<Shared> shared)
      : shared_(std::move(shared)), fired_(shared_->events.size()) {}

  void on_train_batch_start(const Batch& /*batch*/, int64_t /*index*/) override {
    for (size_t i = 0; i < fired_.size(); ++i) {
      const Event& event = shared_->events[i];
      std::atomic<int>& attempt = shared_->fired_in[i];
      if (event.step != job().global_step() || fired_[i] || !strikes_this_rank(event) ||
          (attempt >= 0 && attempt != restart_count())) {
        continue;
      }
      fired_[i] = true;
      attempt = restart_count();
      const int line = event.line > 0 ? event.line : static_cast<int>(i + 1);
      event.action({*this, CallSite(event.file.c_str(), line), held_, spoilers_});
    }
  }

  void on_before_backward(const at::Tensor& loss) override {
    for (const auto& spoil : std::exchange(spoilers_, {})) spoil(loss);
  }

 private:
  bool strikes_this_rank(const Event& event) const {
    return event.ranks.empty() || std::ranges::count(event.ranks, job().global_rank()) > 0;
  }

  std::shared_ptr<Shared> shared_;
  std::vector<bool> fired_;
  std::vector<at::Tensor> held_;
  std::vector<std::function<void(const at::Tensor&)>> spoilers_;
};

Events::Events(std::vector<Event> events) : shared_(std::make_shared<Shared>()) {
  shared_->fired_in = internal::make_shared_array(events.size(), -1);
  shared_->events = std::move(events);
}

CallbackPtr Events::callback() const { return std::make_shared<Firing>(shared_); }

std::vector<Event> Events::unfired() const {
  std::vector<Event> found;
  for (size_t i = 0; i < shared_->events.size(); ++i) {
    if (shared_->fired_in[i] < 0) found.push_back(shared_->events[i]);
  }
  return found;
}

namespace actions {
namespace {

at::Tensor make_tensor(const TensorSpec& spec, const Job& job) {
  return at::ones(spec.shape, at::dtype(spec.dtype).device(spec.device.value_or(job.device())));
}

}  // namespace

Action barrier(std::optional<at::Device> device) {
  return [device](const EventContext& context) {
    const Job& job = context.callback.job();
    const at::Device on = device && *device != at::kCUDA ? *device : job.device();
    Communicator(job.communicator().process_group(), on).barrier({}, context.site);
  };
}

Action all_reduce(TensorSpec tensor) {
  return [spec = std::move(tensor)](const EventContext& context) {
    const Job& job = context.callback.job();
    job.communicator().all_reduce(make_tensor(spec, job), Communicator::Op::SUM, {}, context.site);
  };
}

Action all_gather(TensorSpec tensor) {
  return [spec = std::move(tensor)](const EventContext& context) {
    const Job& job = context.callback.job();
    job.communicator().all_gather(make_tensor(spec, job), {}, context.site);
  };
}

Action log(std::string key, double value, bool rank_zero_only) {
  return [key = std::move(key), value, rank_zero_only](const EventContext& context) {
    context.callback.log(key, value,
                         {.on_step = false, .on_epoch = true, .rank_zero_only = rank_zero_only},
                         context.site);
  };
}

Action save_checkpoint() {
  return [](const EventContext& context) {
    Job& job = context.callback.job();
    const std::string name = fmt::format("event-step={}.ckpt", job.global_step());
    job.save_checkpoint(job.log_dir() / "checkpoints" / name, context.site);
  };
}

Action stop() {
  return [](const EventContext& context) { context.callback.job().request_stop(); };
}

Action detach_loss() {
  return [](const EventContext& context) {
    context.spoilers.emplace_back([](const at::Tensor& loss) { loss.detach_(); });
  };
}

Action nan_loss() {
  return [](const EventContext& context) {
    context.spoilers.emplace_back([](const at::Tensor& loss) { loss.mul_(std::nan("")); });
  };
}

Action perturb_weights() {
  return [](const EventContext& context) {
    for (const at::Tensor& parameter : context.callback.job().module().parameters()) {
      // One that another rank holds is a placeholder here.
      if (!parameter.is_non_overlapping_and_dense()) continue;
      parameter.detach().add_(0.01);
      return;
    }
  };
}

Action allocate(int64_t bytes, std::optional<at::Device> device) {
  return [bytes, device](const EventContext& context) {
    const at::Device on = device.value_or(context.callback.job().device());
    if (!on.is_cuda()) {
      throw MisconfigurationError("An allocate event holds GPU memory, but its device is the CPU.");
    }
    context.held.push_back(at::empty({bytes}, at::dtype(at::kByte).device(on)));
  };
}

Action throw_exception() {
  return [](const EventContext& context) {
    const std::string file = std::filesystem::path(context.site.file).filename();
    throw std::runtime_error(
        fmt::format("The event at {}:{} threw an exception.", file, context.site.line));
  };
}

Action kill() { return signal(SIGKILL); }

Action signal(int number) {
  return [number](const EventContext& /*context*/) { raise_signal(number); };
}

Action stall(std::chrono::nanoseconds duration) {
  return [duration](const EventContext& /*context*/) { current_host().sleep_for(duration); };
}

Action partition() {
  return [](const EventContext& /*context*/) { cut_off(); };
}

Action kill_during_checkpoint() {
  return [](const EventContext& /*context*/) { kill_during_next_checkpoint(); };
}

}  // namespace actions
}  // namespace lockstep::test
