#include "lockstep/framework/module/internal/tally.h"

#include <cmath>
#include <limits>

#include <ATen/ATen.h>
#include <fmt/format.h>

#include "lockstep/framework/errors.h"

namespace lockstep::internal {
namespace {

constexpr std::string_view kPurpose = "logged values";

State encode(const Treatment& treatment) {
  State state;
  state.set("reduction", static_cast<int64_t>(treatment.reduction));
  state.set("synced", treatment.synced);
  state.set("prog_bar", treatment.prog_bar);
  state.set("logger", treatment.logger);
  state.set("also_per_step", treatment.also_per_step);
  return state;
}

Treatment decode(const State& state) {
  return {static_cast<LogReduction>(state.get<int64_t>("reduction")), state.get<bool>("synced"),
          state.get<bool>("prog_bar"), state.get<bool>("logger"), state.get<bool>("also_per_step")};
}

void require_same_reduction(const std::string& key, const Treatment& one, const Treatment& other) {
  if (one.reduction == other.reduction && one.synced == other.synced) return;
  throw MisconfigurationError(
      fmt::format("\"{}\" is logged with different values of reduce_fx or sync_dist.", key));
}

bool is_extreme(LogReduction reduction) {
  return reduction == LogReduction::kMin || reduction == LogReduction::kMax;
}

}  // namespace

void Tally::add(const std::string& key, const at::Tensor& value, double weight,
                const Treatment& treatment) {
  merge(key,
        {treatment, treatment.reduction == LogReduction::kMean ? value * weight : value, weight});
}

// Totals are replaced and never changed in place, so that a copy of a Tally stays as it was.
void Tally::merge(const std::string& key, Entry entry) {
  const auto found = entries_.find(key);
  if (found == entries_.end()) {
    entries_.emplace(key, std::move(entry));
    return;
  }
  Entry& sum = found->second;
  require_same_reduction(key, sum.treatment, entry.treatment);
  const LogReduction reduction = entry.treatment.reduction;
  sum.total = reduction == LogReduction::kMin   ? at::minimum(sum.total, entry.total)
              : reduction == LogReduction::kMax ? at::maximum(sum.total, entry.total)
                                                : sum.total + entry.total;
  sum.weight += entry.weight;
}

std::map<std::string, Treatment> Tally::synced_keys_of_all(const Communicator& ranks) const {
  std::map<std::string, Treatment> keys;
  State own;
  std::string signature;
  for (const auto& [key, entry] : entries_) {
    if (!entry.treatment.synced) continue;
    keys.emplace(key, entry.treatment);
    own.set(key, encode(entry.treatment));
    signature += fmt::format("{:?}{}", key, static_cast<int>(entry.treatment.reduction));
  }
  // The usual case costs one small collective, whatever the size of the world.
  if (ranks.all_equal(signature, kPurpose)) return keys;
  for (const c10::IValue& value : ranks.all_gather_values(own.value(), kPurpose)) {
    const State theirs(value);
    for (const std::string& key : theirs.keys()) {
      const Treatment treatment = decode(theirs.get<State>(key));
      require_same_reduction(key, keys.emplace(key, treatment).first->second, treatment);
    }
  }
  return keys;
}

std::vector<Tally::Result> Tally::reduce(const Communicator& ranks) const {
  const auto finish = [](const Treatment& treatment, double total, double weight) {
    return treatment.reduction == LogReduction::kMean ? total / weight : total;
  };
  std::vector<Result> results;
  for (const auto& [key, entry] : entries_) {
    if (entry.treatment.synced) continue;
    results.push_back(
        {key, finish(entry.treatment, entry.total.item<double>(), entry.weight), entry.treatment});
  }

  // Two numbers per key: a total and its weight, or an extreme and whether it is NaN, which
  // backends do not carry through a maximum. Minima travel negated.
  const std::map<std::string, Treatment> keys = synced_keys_of_all(ranks);
  std::vector<double> sums;
  std::vector<double> maxima;
  for (const auto& [key, treatment] : keys) {
    const auto own = entries_.find(key);
    const bool logged = own != entries_.end() && own->second.treatment.synced;
    const double total = logged ? own->second.total.item<double>() : 0;
    if (is_extreme(treatment.reduction)) {
      const double sign = treatment.reduction == LogReduction::kMin ? -1 : 1;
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
  for (const auto& [key, treatment] : keys) {
    if (is_extreme(treatment.reduction)) {
      const double value = treatment.reduction == LogReduction::kMin ? -maximum[0] : maximum[0];
      results.push_back({key, maximum[1] > 0 ? std::nan("") : value, treatment});
      maximum += 2;
    } else {
      results.push_back({key, finish(treatment, sum[0], sum[1]), treatment});
      sum += 2;
    }
  }
  return results;
}

State Tally::state_dict() const {
  State state;
  for (const auto& [key, entry] : entries_) {
    State saved = encode(entry.treatment);
    saved.set("total", entry.total.item<double>());
    saved.set("weight", entry.weight);
    state.set(key, saved);
  }
  return state;
}

void Tally::merge(const State& state) {
  for (const std::string& key : state.keys()) {
    const auto saved = state.get<State>(key);
    merge(key, {decode(saved), at::scalar_tensor(saved.get<double>("total"), at::kDouble),
                saved.get<double>("weight")});
  }
}

void Tally::move_to_cpu() {
  for (auto& [key, entry] : entries_) entry.total = entry.total.cpu();
}

}  // namespace lockstep::internal
