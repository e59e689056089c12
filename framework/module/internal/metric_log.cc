#include "lockstep/framework/module/internal/metric_log.h"

#include <algorithm>

#include <c10/util/ScopeExit.h>
#include <fmt/format.h>
#include <fmt/ranges.h>

#include "lockstep/framework/collectives/internal/agreement.h"
#include "lockstep/framework/metrics/composition.h"
#include "lockstep/framework/metrics/internal/metric_access.h"

namespace lockstep::internal {
namespace {

constexpr std::string_view kMetricsPurpose = "logged metrics";

bool is_inside_another(const std::string& path, const Metrics& metrics) {
  return std::ranges::any_of(metrics,
                             [&](auto& other) { return path.starts_with(other.first + '.'); });
}

// A collection has a value for each member, and a metric has one without a name.
MetricCollection::Values values_of(Accumulator& metric, bool synced) {
  const auto as_before =
      c10::make_scope_exit([&, before = std::exchange(metric.sync_on_compute, synced)] {
        metric.sync_on_compute = before;
      });
  if (auto* collection = metric.as<MetricCollection>()) return collection->compute({});
  return {{"", dynamic_cast<Metric&>(metric).compute({})}};
}

}  // namespace

Metrics metrics_in(const torch::nn::Module& module) {
  Metrics metrics;
  for (const auto& each : module.named_modules("", /*include_self=*/false)) {
    if (auto metric = std::dynamic_pointer_cast<Accumulator>(each.value())) {
      metrics.emplace(each.key(), std::move(metric));
    }
  }
  return metrics;
}

Metrics outermost_metrics_in(const torch::nn::Module& module) {
  const Metrics all = metrics_in(module);
  Metrics outermost = all;
  std::erase_if(outermost, [&](const auto& each) { return is_inside_another(each.first, all); });
  return outermost;
}

ScopedMetricRanks::ScopedMetricRanks(const torch::nn::Module& module, const Communicator& ranks) {
  for (const auto& [path, metric] : metrics_in(module)) {
    previous_.emplace_back(metric, metric->communicator());
  }
  for (const auto& [metric, own] : previous_) metric->set_communicator(ranks);
}

ScopedMetricRanks::~ScopedMetricRanks() {
  for (const auto& [metric, own] : previous_) metric->set_communicator(own);
}

void MetricLog::add(const torch::nn::Module& module, const Accumulator& metric, const Place& place,
                    const LogOptions& options) {
  if (options.on_step.value_or(false) || !options.on_epoch.value_or(true)) {
    throw MisconfigurationError(
        fmt::format("\"{}\" is a metric, which is logged per epoch. For a value per step, log what "
                    "its forward() returns under another name.",
                    place.name));
  }
  const auto known = entries_.find(place);
  if (known != entries_.end() && known->second.last == &metric) {
    known->second.due = true;
    return;
  }
  const Metrics metrics = metrics_in(module);
  const auto found =
      std::ranges::find(metrics, &metric, [](auto& each) { return each.second.get(); });
  if (found == metrics.end()) {
    throw MisconfigurationError(
        fmt::format("The metric logged as \"{}\" is not part of the module. Register it there with "
                    "register_module, so that every rank and every checkpoint has it.",
                    place.name));
  }
  if (known != entries_.end() && known->second.path != found->first) {
    throw MisconfigurationError(fmt::format("The metrics {} and {} are both logged as \"{}\".",
                                            known->second.path, found->first, place.name));
  }
  for (const auto& [other, entry] : entries_) {
    if (entry.path == found->first &&
        (other.evaluating != place.evaluating || other.key_suffix != place.key_suffix)) {
      throw MisconfigurationError(fmt::format(
          "The metric {} is logged as \"{}\" and as \"{}\", which would mix their data. Give each "
          "loop and each loader a metric of its own.",
          entry.path, other.name + other.key_suffix, place.name + place.key_suffix));
    }
  }
  entries_[place] = {.path = found->first,
                     .settings = {.synced = options.sync_dist.value_or(metric.sync_on_compute) &&
                                            !options.rank_zero_only,
                                  .prog_bar = options.prog_bar,
                                  .logger = options.logger},
                     .last = &metric};
}

State MetricLog::encode(const Place& place, const Entry& entry) {
  State state;
  state.set("evaluating", place.evaluating);
  state.set("name", place.name);
  state.set("key_suffix", place.key_suffix);
  state.set("path", entry.path);
  state.set("synced", entry.settings.synced);
  state.set("prog_bar", entry.settings.prog_bar);
  state.set("logger", entry.settings.logger);
  return state;
}

void MetricLog::adopt(const State& encoded) {
  const Place place{encoded.get<bool>("evaluating"), encoded.get<std::string>("name"),
                    encoded.get<std::string>("key_suffix")};
  entries_[place] = {.path = encoded.get<std::string>("path"),
                     .settings = {.synced = encoded.get<bool>("synced"),
                                  .prog_bar = encoded.get<bool>("prog_bar"),
                                  .logger = encoded.get<bool>("logger")}};
}

void MetricLog::agree_on_what_is_due(bool evaluating, const Communicator& ranks) {
  State due;
  std::string signature;
  for (const auto& [place, entry] : entries_) {
    if (place.evaluating != evaluating || !entry.due || !entry.settings.synced) continue;
    const auto key = fmt::format("{:?}{:?}{:?}", place.name, place.key_suffix, entry.path);
    due.set(key, encode(place, entry));
    signature += key;
  }
  if (ranks.all_equal(signature, kMetricsPurpose)) return;
  const State all = union_across(due, ranks, kMetricsPurpose);
  for (const std::string& key : all.keys()) adopt(all.get<State>(key));
}

std::vector<RunningTotals::Result> MetricLog::compute(const torch::nn::Module& module,
                                                      bool evaluating, const Communicator& ranks) {
  const Metrics metrics = metrics_in(module);
  if (metrics.empty()) return {};
  agree_on_what_is_due(evaluating, ranks);
  std::vector<RunningTotals::Result> results;
  for (auto& [place, entry] : entries_) {
    if (place.evaluating != evaluating || !std::exchange(entry.due, false)) continue;
    if (!metrics.contains(entry.path)) {
      throw MisconfigurationError(
          fmt::format("\"{}\" is logged from the metric {}, which the module of rank {} lacks.",
                      place.name, entry.path, ranks.rank()));
    }
    for (const auto& [member, value] : values_of(*metrics.at(entry.path), entry.settings.synced)) {
      const std::string key = place.name + member + place.key_suffix;
      if (value.numel() != 1) {
        throw MisconfigurationError(fmt::format(
            "\"{}\" must be logged as one number, but has shape {}.", key, value.sizes().vec()));
      }
      results.push_back({key, value.item<double>(), entry.settings});
    }
  }
  return results;
}

void MetricLog::reset(const torch::nn::Module& module, bool evaluating) {
  if (entries_.empty()) return;
  const Metrics metrics = metrics_in(module);
  std::erase_if(entries_, [&](const auto& each) {
    const auto& [place, entry] = each;
    if (place.evaluating != evaluating) return false;
    if (metrics.contains(entry.path)) metrics.at(entry.path)->reset();
    return true;
  });
}

void MetricLog::suspend(const torch::nn::Module& module) {
  reset(module, /*evaluating=*/true);
  if (!suspended_.empty()) return;
  const Metrics metrics = metrics_in(module);
  for (const auto& [place, entry] : entries_) {
    if (metrics.contains(entry.path))
      suspended_.emplace(entry.path, metrics.at(entry.path)->snapshot());
  }
  for (const auto& [path, snapshot] : suspended_) metrics.at(path)->reset();
}

void MetricLog::resume(const torch::nn::Module& module) {
  const Metrics metrics = metrics_in(module);
  for (const auto& [path, snapshot] : std::exchange(suspended_, {})) {
    if (metrics.contains(path)) metrics.at(path)->restore({snapshot});
  }
}

State MetricLog::state_dict(const torch::nn::Module& module) const {
  State snapshots;
  for (const auto& [path, metric] : outermost_metrics_in(module)) {
    snapshots.set(path, metric->snapshot());
  }
  for (const auto& [path, snapshot] : suspended_) snapshots.set(path, snapshot);
  std::vector<State> logged;
  logged.reserve(entries_.size());
  for (const auto& [place, entry] : entries_) logged.push_back(encode(place, entry));
  State state;
  state.set("states", snapshots);
  state.set("logged", logged);
  return state;
}

void MetricLog::restore(const torch::nn::Module& module, const std::vector<State>& ranks) {
  const Metrics metrics = metrics_in(module);
  for (const auto& [path, metric] : metrics) {
    std::vector<State> snapshots;
    for (const State& rank : ranks) {
      const auto states = rank.get<State>("states");
      if (states.contains(path)) snapshots.push_back(states.get<State>(path));
    }
    if (!snapshots.empty() || !is_inside_another(path, metrics))
      MetricAccess::take_over(*metric, snapshots);
  }
  for (const State& rank : ranks) {
    for (const State& encoded : rank.get_list<State>("logged")) {
      if (metrics.contains(encoded.get<std::string>("path"))) adopt(encoded);
    }
  }
  reset(module, /*evaluating=*/true);  // An unfinished validation starts over.
}

}  // namespace lockstep::internal
