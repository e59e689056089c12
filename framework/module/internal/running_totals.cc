#include "lockstep/framework/module/internal/running_totals.h"

#include <cmath>
#include <limits>

#include <ATen/ATen.h>
#include <fmt/format.h>

#include "lockstep/framework/collectives/internal/agreement.h"
#include "lockstep/framework/errors.h"

namespace lockstep::internal {
namespace {

constexpr std::string_view kPurpose = "logged values";

State encode(const KeySettings& settings) {
  State state;
  state.set("reduction", static_cast<int64_t>(settings.reduction));
  state.set("synced", settings.synced);
  state.set("prog_bar", settings.prog_bar);
  state.set("logger", settings.logger);
  state.set("also_per_step", settings.also_per_step);
  return state;
}

KeySettings decode(const State& state) {
  return {static_cast<LogReduction>(state.get<int64_t>("reduction")), state.get<bool>("synced"),
          state.get<bool>("prog_bar"), state.get<bool>("logger"), state.get<bool>("also_per_step")};
}

void require_same_reduction(const std::string& key, const KeySettings& one,
                            const KeySettings& other) {
  if (one.reduction == other.reduction && one.synced == other.synced) return;
  throw MisconfigurationError(
      fmt::format("\"{}\" is logged with different values of reduce_fx or sync_dist.", key));
}

bool is_extreme(LogReduction reduction) {
  return reduction == LogReduction::kMin || reduction == LogReduction::kMax;
}

}  // namespace

void RunningTotals::add(const std::string& key, const at::Tensor& value, double weight,
                        const KeySettings& settings) {
  merge(key,
        {settings, settings.reduction == LogReduction::kMean ? value * weight : value, weight});
}

// Totals are replaced and never changed in place, so that a copy of them stays as it was.
void RunningTotals::merge(const std::string& key, Entry entry) {
  const auto found = entries_.find(key);
  if (found == entries_.end()) {
    entries_.emplace(key, std::move(entry));
    return;
  }
  Entry& sum = found->second;
  require_same_reduction(key, sum.settings, entry.settings);
  const LogReduction reduction = entry.settings.reduction;
  sum.total = reduction == LogReduction::kMin   ? at::minimum(sum.total, entry.total)
              : reduction == LogReduction::kMax ? at::maximum(sum.total, entry.total)
                                                : sum.total + entry.total;
  sum.weight += entry.weight;
}

std::map<std::string, KeySettings> RunningTotals::synced_keys_of_all(
    const Communicator& ranks) const {
  std::map<std::string, KeySettings> keys;
  State own;
  std::string signature;
  for (const auto& [key, entry] : entries_) {
    if (!entry.settings.synced) continue;
    keys.emplace(key, entry.settings);
    const std::string both = fmt::format("{}{}", static_cast<int>(entry.settings.reduction), key);
    own.set(both, encode(entry.settings));
    signature += fmt::format("{:?}", both);
  }
  // The usual case costs one small collective.
  if (ranks.all_equal(signature, kPurpose)) return keys;
  const State all = union_across(own, ranks, kPurpose);
  for (const std::string& both : all.keys()) {
    const std::string key = both.substr(1);
    const KeySettings settings = decode(all.get<State>(both));
    require_same_reduction(key, keys.emplace(key, settings).first->second, settings);
  }
  return keys;
}

std::vector<RunningTotals::Result> RunningTotals::reduce(const Communicator& ranks) const {
  const auto finish = [](const KeySettings& settings, double total, double weight) {
    return settings.reduction == LogReduction::kMean ? total / weight : total;
  };
  std::vector<Result> results;
  for (const auto& [key, entry] : entries_) {
    if (entry.settings.synced) continue;
    results.push_back(
        {key, finish(entry.settings, entry.total.item<double>(), entry.weight), entry.settings});
  }

  // Two numbers per key: a total and its weight, or an extreme and whether it is NaN, which
  // backends do not carry through a maximum. Minima travel negated.
  const std::map<std::string, KeySettings> keys = synced_keys_of_all(ranks);
  std::vector<double> sums;
  std::vector<double> maxima;
  for (const auto& [key, settings] : keys) {
    const auto own = entries_.find(key);
    const bool logged = own != entries_.end() && own->second.settings.synced;
    const double total = logged ? own->second.total.item<double>() : 0;
    if (is_extreme(settings.reduction)) {
      const double sign = settings.reduction == LogReduction::kMin ? -1 : 1;
      maxima.push_back(logged ? sign * total : -std::numeric_limits<double>::infinity());
      maxima.push_back(std::isnan(total) ? 1 : 0);
    } else {
      sums.insert(sums.end(), {total, logged ? own->second.weight : 0});
    }
  }
  if (!sums.empty()) sums = ranks.reduce_numbers(sums, Communicator::Op::SUM, kPurpose);
  if (!maxima.empty()) maxima = ranks.reduce_numbers(maxima, Communicator::Op::MAX, kPurpose);

  auto sum = sums.begin();
  auto maximum = maxima.begin();
  for (const auto& [key, settings] : keys) {
    if (is_extreme(settings.reduction)) {
      const double value = settings.reduction == LogReduction::kMin ? -maximum[0] : maximum[0];
      results.push_back({key, maximum[1] > 0 ? std::nan("") : value, settings});
      maximum += 2;
    } else {
      results.push_back({key, finish(settings, sum[0], sum[1]), settings});
      sum += 2;
    }
  }
  return results;
}

State RunningTotals::state_dict() const {
  State state;
  for (const auto& [key, entry] : entries_) {
    State saved = encode(entry.settings);
    saved.set("total", entry.total.item<double>());
    saved.set("weight", entry.weight);
    state.set(key, saved);
  }
  return state;
}

void RunningTotals::merge(const State& state) {
  for (const std::string& key : state.keys()) {
    const auto saved = state.get<State>(key);
    merge(key, {decode(saved), at::scalar_tensor(saved.get<double>("total"), at::kDouble),
                saved.get<double>("weight")});
  }
}

void RunningTotals::move_to_cpu() {
  for (auto& [key, entry] : entries_) entry.total = entry.total.cpu();
}

}  // namespace lockstep::internal
