#include "lockstep/framework/module/internal/log_book.h"

#include <ATen/ATen.h>
#include <fmt/format.h>
#include <fmt/ranges.h>

#include "lockstep/framework/internal/require.h"

namespace lockstep::internal {
namespace {

at::Tensor across_ranks(const at::Tensor& value, double weight, LogReduction reduction,
                        const std::string& key, const Communicator& ranks, CallSite site) {
  using Op = Communicator::Op;
  const bool mean = reduction == LogReduction::kMean;
  const bool extreme = reduction == LogReduction::kMin || reduction == LogReduction::kMax;
  const at::Tensor pair = at::full({2}, weight, value.options().device(ranks.device()));
  const double sign = reduction == LogReduction::kMin ? -1 : 1;
  pair[0].copy_(mean ? value * weight : value);
  // Backends do not carry a NaN through a minimum or a maximum, so a flag goes beside it.
  if (extreme) pair[1].copy_(pair[0].isnan() * sign);
  const Op op = !extreme ? Op::SUM : sign < 0 ? Op::MIN : Op::MAX;
  ranks.all_reduce(pair, op, "logged key " + key, site);
  if (extreme) return pair[0].masked_fill(pair[1] != 0, std::nan(""));
  return mean ? pair[0] / pair[1] : pair[0];
}

}  // namespace

void LogBook::log(const std::string& name, const at::Tensor& value, const LogOptions& options,
                  const Communicator& ranks, CallSite site) {
  if (!value.defined() || value.numel() != 1) {
    throw Error(fmt::format("\"{}\" must be logged as one number, but has shape {}.", name,
                            value.defined() ? value.sizes().vec() : std::vector<int64_t>{0}));
  }
  const bool training_batch = !context.evaluating && context.batch_size.has_value();
  const bool on_step = options.on_step.value_or(training_batch);
  const bool on_epoch = options.on_epoch.value_or(!training_batch || !on_step);
  if (!on_step && !on_epoch) {
    throw MisconfigurationError(
        fmt::format("\"{}\" is logged with on_step and on_epoch both false.", name));
  }
  if (options.batch_size)
    require(*options.batch_size > 0, "batch_size", *options.batch_size, "above 0");
  const auto weight = static_cast<double>(
      options.batch_size.value_or(std::max<int64_t>(context.batch_size.value_or(1), 1)));
  const std::string key = name + context.key_suffix;
  const KeySettings settings{.reduction = options.reduce_fx,
                             .synced = options.sync_dist.value_or(true) && !options.rank_zero_only,
                             .prog_bar = options.prog_bar,
                             .logger = options.logger,
                             .also_per_step = on_step && on_epoch};
  at::Tensor number = value.detach().to(at::kDouble, /*non_blocking=*/false, /*copy=*/true);
  if (number.dim() > 0) number = number.reshape({});
  if (context.recording != nullptr) {
    context.recording->push_back({name, number, options});
    context.recording->back().options.batch_size = static_cast<int64_t>(weight);
    return;
  }
  if (context.parts != nullptr && number.is_cuda()) number = number.to(ranks.device());

  if (on_epoch) (context.evaluating ? evaluation : training).add(key, number, weight, settings);
  if (!on_step) return;
  // Ranks evaluate different numbers of batches, so there a collective per step could not pair.
  KeySettings of_step = settings;
  of_step.synced &= options.sync_dist.has_value() && !context.evaluating;
  if (of_step.synced && context.ranks_may_sit_out) {
    throw MisconfigurationError(fmt::format(
        "\"{}\" is logged per step with sync_dist, which needs every rank at every batch, and "
        "join_uneven_inputs rules that out. Log it per epoch.",
        name));
  }
  if (context.parts != nullptr) return context.parts->add(key, number, weight, of_step);
  if (of_step.synced) number = across_ranks(number, weight, options.reduce_fx, key, ranks, site);
  publish(key, number, settings, /*per_step=*/true);
}

void LogBook::join_parts(const RunningTotals& parts, const Communicator& ranks) {
  for (const auto& [key, entry] : parts.entries()) {
    const LogReduction reduction = entry.settings.reduction;
    at::Tensor number = reduction == LogReduction::kMean ? entry.total / entry.weight : entry.total;
    if (entry.settings.synced)
      number = across_ranks(number, entry.weight, reduction, key, ranks, {});
    publish(key, number, entry.settings, /*per_step=*/true);
  }
}

void LogBook::publish(const std::string& key, const Number& value, const KeySettings& settings,
                      bool per_step) {
  const Latest shown{value, ++serial_, settings.prog_bar, per_step, settings.logger};
  if (settings.also_per_step) {
    latest_[key + (per_step ? "_step" : "_epoch")] = shown;
    latest_[key] = {value, serial_};
  } else {
    latest_[key] = shown;
  }
}

LoggedValues LogBook::finish_epoch(const torch::nn::Module& module, const Communicator& ranks) {
  LoggedValues values;
  const RunningTotals totals = std::exchange(context.evaluating ? evaluation : training, {});
  std::vector<RunningTotals::Result> results = totals.reduce(ranks);
  std::ranges::move(metrics.compute(module, context.evaluating, ranks),
                    std::back_inserter(results));
  for (const auto& [key, value, settings] : results) {
    if (!values.emplace(key, value).second) {
      throw MisconfigurationError(fmt::format(
          "\"{}\" is logged both as a metric and as a number, or by two metrics.", key));
    }
    publish(key, value, settings, /*per_step=*/false);
  }
  return values;
}

double LogBook::Latest::read() const {
  if (const auto* tensor = std::get_if<at::Tensor>(&value)) value = tensor->item<double>();
  return std::get<double>(value);
}

std::optional<LogBook::Reading> LogBook::read(const std::string& key) const {
  const auto found = latest_.find(key);
  if (found == latest_.end()) return std::nullopt;
  return Reading{found->second.read(), found->second.serial};
}

LoggedValues LogBook::all() const {
  LoggedValues values;
  for (const auto& [key, latest] : latest_) values[key] = latest.read();
  return values;
}

LoggedValues LogBook::for_progress_bar() const {
  LoggedValues values;
  for (const auto& [key, latest] : latest_) {
    if (latest.prog_bar) values[key] = latest.read();
  }
  return values;
}

LoggedValues LogBook::take_for_logger(bool per_step) {
  LoggedValues values;
  for (auto& [key, latest] : latest_) {
    if (latest.per_step == per_step && std::exchange(latest.unwritten, false))
      values[key] = latest.read();
  }
  return values;
}

State LogBook::state_dict() const {
  State state;
  for (const auto& [key, latest] : latest_) {
    State saved;
    saved.set("value", latest.read());
    saved.set("serial", latest.serial);
    saved.set("prog_bar", latest.prog_bar);
    state.set(key, saved);
  }
  return state;
}

void LogBook::load_state_dict(const State& state) {
  for (const std::string& key : state.keys()) {
    const auto saved = state.get<State>(key);
    latest_[key] = {saved.get<double>("value"), saved.get<int64_t>("serial"),
                    saved.get<bool>("prog_bar")};
    serial_ = std::max(serial_, latest_[key].serial);
  }
}

void LogBook::forget_values() {
  LogBook fresh;
  fresh.context = context;
  *this = std::move(fresh);
}

void LogBook::move_to_cpu() {
  training.move_to_cpu();
  evaluation = {};
  for (const auto& [key, latest] : latest_) latest.read();
}

}  // namespace lockstep::internal
