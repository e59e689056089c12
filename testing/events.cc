#include "lockstep/testing/events.h"

#include <csignal>
#include <map>
#include <set>

#include <ATen/ATen.h>
#include <fmt/format.h>

#include "lockstep/framework/errors.h"
#include "lockstep/framework/host/host.h"
#include "lockstep/framework/internal/text.h"
#include "lockstep/framework/module/module.h"
#include "lockstep/mocks/internal/shared_array.h"
#include "lockstep/mocks/sim/faults.h"
#include "lockstep/testing/run.h"

namespace lockstep::test {

namespace {

using lockstep::internal::counted;
using lockstep::internal::format_ranks;

/// What has become of an event. Real processes write it too, and as forks they share its literals.
struct Fate {
  explicit Fate(const Event& event)
      : slots(std::max<size_t>(event.ranks.size(), 1)),
        effects(internal::make_shared_array(slots, 0)),
        why_not(internal::make_shared_array<const char*>(
            slots, "no batch began there at that step. Steps count from 0")) {}

  bool happened() const {
    return std::any_of(effects.get(), effects.get() + slots, [](int count) { return count > 0; });
  }

  size_t slots;  ///< One for each rank that the event lists, or else one for all together.
  internal::SharedArray<int> effects;
  internal::SharedArray<const char*> why_not;
  /// The restart count and the world size of the attempt that reached its step.
  internal::SharedArray<int> attempt = internal::make_shared_array(1, -1);
  internal::SharedArray<int> world_size = internal::make_shared_array(1, 0);
};

/// Past the last slot if the event does not strike the rank.
size_t slot_of(const Event& event, int rank) {
  return std::ranges::find(event.ranks, rank) - event.ranks.begin();
}

bool strikes_all(const Event& event, int world_size) {
  const std::set<int> ranks(event.ranks.begin(), event.ranks.end());
  return ranks.empty() || std::distance(ranks.begin(), ranks.lower_bound(world_size)) == world_size;
}

int line_of(const Event& event, size_t index) {
  return event.line > 0 ? event.line : static_cast<int>(index + 1);
}

/// The ranks on which an event should have happened and did not, by the reason.
std::map<std::string, std::vector<int>> misses(const Event& event, const Fate& fate,
                                               const Report& run) {
  if (event.ranks.empty()) {
    if (fate.happened()) return {};
    return {{fate.why_not[0].load(), {}}};
  }
  const int attempt = fate.attempt[0];
  const int world_size = attempt < 0 ? run.world_size : fate.world_size[0].load();
  // What the event did to one rank may have stopped the next short of it.
  const bool cut_short =
      fate.happened() && (attempt < run.restarts || run.outcome != Outcome::kCompleted);
  std::map<std::string, std::vector<int>> found;
  for (const int rank : event.ranks) {
    const size_t slot = slot_of(event, rank);
    if (world_size > 0 && rank >= world_size) {
      found[fmt::format("the job has {}, which count from 0", counted(world_size, "rank"))]
          .push_back(rank);
    } else if (fate.effects[slot] == 0 && !cut_short) {
      found[fate.why_not[slot].load()].push_back(rank);
    }
  }
  return found;
}

}  // namespace

struct Events::Shared {
  std::vector<Event> events;
  std::vector<Fate> fates;
};

class Events::Firing final : public Callback {
 public:
  explicit Firing(std::shared_ptr<Shared> shared)
      : shared_(std::move(shared)), fired_(shared_->events.size()) {}

  void on_train_batch_start(const Batch& /*batch*/, int64_t /*index*/) override {
    for (size_t i = 0; i < fired_.size(); ++i) {
      const Event& event = shared_->events[i];
      const Fate& fate = shared_->fates[i];
      if (event.step != job().global_step() || fired_[i]) continue;
      const size_t slot = slot_of(event, job().global_rank());
      if (slot == fate.slots || (fate.attempt[0] >= 0 && fate.attempt[0] != restart_count()))
        continue;
      fired_[i] = true;
      fate.attempt[0] = restart_count();
      fate.world_size[0] = job().world_size();
      ++fate.effects[slot];  // First, since the action may not return.
      const auto postpone = [&](const char* until_then) -> std::function<void()> {
        fate.why_not[slot] = until_then;
        --fate.effects[slot];
        return [effects = fate.effects, slot] { ++effects[slot]; };
      };
      event.action({*this, CallSite(event.file.c_str(), line_of(event, i)), held_, spoilers_,
                    strikes_all(event, job().world_size()), postpone});
    }
  }

  void on_before_backward(const at::Tensor& loss) override {
    for (const auto& spoil : std::exchange(spoilers_, {})) spoil(loss);
  }

 private:
  std::shared_ptr<Shared> shared_;
  std::vector<bool> fired_;
  std::vector<at::Tensor> held_;
  std::vector<std::function<void(const at::Tensor&)>> spoilers_;
};

Events::Events(std::vector<Event> events) : shared_(std::make_shared<Shared>()) {
  for (const Event& event : events) shared_->fates.emplace_back(event);
  shared_->events = std::move(events);
}

CallbackPtr Events::callback() const { return std::make_shared<Firing>(shared_); }

std::vector<Event> Events::unfired() const {
  std::vector<Event> found;
  for (size_t i = 0; i < shared_->events.size(); ++i) {
    if (!shared_->fates[i].happened()) found.push_back(shared_->events[i]);
  }
  return found;
}

std::vector<Finding> Events::missed(const Report& run) const {
  std::vector<Finding> findings;
  for (size_t i = 0; i < shared_->events.size(); ++i) {
    const Event& event = shared_->events[i];
    for (const auto& [reason, ranks] : misses(event, shared_->fates[i], run)) {
      findings.push_back(
          {"event_never_fired", ranks,
           fmt::format("The event {}at {}:{}, for step {}, never happened on {}: {}.",
                       event.name.empty() ? "" : event.name + " ",
                       std::filesystem::path(event.file).filename().string(), line_of(event, i),
                       event.step, ranks.empty() ? "any rank" : format_ranks(ranks), reason)});
    }
  }
  return findings;
}

namespace actions {
namespace {

at::Tensor make_tensor(const TensorSpec& spec, const Job& job) {
  return at::ones(spec.shape, at::dtype(spec.dtype).device(spec.device.value_or(job.device())));
}

Action spoil_loss(void (*spoil)(const at::Tensor&)) {
  return [spoil](const EventContext& context) {
    context.spoilers.emplace_back(
        [spoil, done = context.postpone("no backward pass from a loss followed there")](
            const at::Tensor& loss) {
          done();
          spoil(loss);
        });
  };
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
  return spoil_loss([](const at::Tensor& loss) { loss.detach_(); });
}

Action nan_loss() {
  return spoil_loss([](const at::Tensor& loss) { loss.mul_(std::nan("")); });
}

Action perturb_weights() {
  return [](const EventContext& context) {
    for (const at::Tensor& parameter : context.callback.job().module().parameters()) {
      // One that another rank holds is a placeholder here.
      if (!parameter.is_non_overlapping_and_dense()) continue;
      parameter.detach().add_(0.01);
      return;
    }
    context.postpone("no whole parameter is held there");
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
  return [](const EventContext& context) {
    if (context.strikes_all) context.postpone("it leaves no rank on the other side");
    cut_off();
  };
}

Action kill_during_checkpoint() {
  return [](const EventContext& context) {
    kill_during_next_checkpoint(
        context.postpone("no checkpoint was written there from that step on"));
  };
}

}  // namespace actions
}  // namespace lockstep::test
