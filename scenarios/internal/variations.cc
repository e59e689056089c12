#include "lockstep/scenarios/internal/variations.h"

#include <algorithm>
#include <cmath>
#include <random>
#include <set>

#include <yaml-cpp/yaml.h>

#include "lockstep/scenarios/internal/fields.h"

namespace lockstep::test::internal {
namespace {

constexpr int64_t kMostRestarts = 1000;  // That a scenario can ask for.

bool is_among(const Json& event, std::initializer_list<const char*> actions) {
  return std::ranges::count(actions, event["do"].get<std::string>()) > 0;
}

bool is_mishap(const Json& event) { return is_among(event, {"throw", "partition", "stall"}); }

bool is_signal(const Json& event) {
  return is_among(event, {"kill", "kill_during_checkpoint", "signal"});
}

int64_t step_of(const Json& event) { return event.value("step", int64_t{0}); }

/// Removes a key, and then its section if that is empty.
void erase(Json& scenario, const char* name, const char* key) {
  if (!scenario.contains(name)) return;
  scenario[name].erase(key);
  if (scenario[name].empty()) scenario.erase(name);
}

Json with_events(Json scenario, const std::vector<Json>& events) {
  scenario.erase("events");
  if (!events.empty()) scenario["events"] = events;
  return scenario;
}

std::vector<Json> events_of(const Json& scenario) {
  return scenario.value("events", std::vector<Json>());
}

/// An event fires once, so going back to a checkpoint would undo one that changes the training.
int64_t steps_open_to_faults(const Json& scenario, int64_t steps) {
  for (const Json& event : events_of(scenario)) {
    if (is_among(event, {"stop", "detach_loss", "nan_loss", "perturb_weights"})) {
      steps = std::min(steps, step_of(event));
    }
  }
  return steps;
}

/// Under the local launcher, on `nodes` nodes of `each` ranks.
Json with_ranks(Json scenario, int nodes, int each) {
  const int ranks = nodes * each;
  const Json launcher = section(scenario, "launcher");
  scenario.erase("launcher");
  if (launcher.contains("restarts")) scenario["launcher"]["restarts"] = launcher["restarts"];

  Json& cluster = scenario["cluster"];
  cluster["nodes"] = nodes;
  if (cluster.value("gpus_per_node", Json(0)) != 0) cluster["gpus_per_node"] = each;
  if (nodes == 1) erase(scenario, "cluster", "nodes");

  Json& trainer = scenario["trainer"];
  if (trainer.is_null()) trainer = Json::object();
  trainer.erase("gpus");
  trainer.erase("num_nodes");
  trainer["devices"] = each;
  if (nodes > 1) trainer["num_nodes"] = nodes;
  if (section(trainer, "strategy").contains("balance")) trainer["strategy"].erase("balance");

  for (const char* split : {"train", "val", "test"}) {
    if (!section(section(scenario, "data"), split).contains("batches_per_rank")) continue;
    Json& lengths = scenario["data"][split]["batches_per_rank"];
    if (std::ssize(lengths) <= ranks) continue;
    // The extremes are what makes data uneven.
    std::sort(lengths.begin(), lengths.end());
    lengths.erase(lengths.begin() + std::max(ranks - 1, 0), lengths.end() - 1);
  }

  // Rank 0 stays itself, and the others that events name move down in order.
  std::vector<Json> events = events_of(scenario);
  std::set<int> named{0};
  for (const Json& event : events) named.merge(event.value("ranks", std::set<int>()));
  for (Json& event : events) {
    if (!event.contains("ranks")) continue;
    std::set<int64_t> moved;
    for (const int rank : event["ranks"]) {
      moved.insert(std::min<int64_t>(std::distance(named.begin(), named.find(rank)), ranks - 1));
    }
    event["ranks"] = moved;
  }
  return with_events(std::move(scenario), events);
}

/// Events keep their distances, and move forward as far as they must.
Json with_steps(Json scenario, int64_t steps) {
  scenario["trainer"]["max_steps"] = steps;
  std::vector<Json> events = events_of(scenario);
  int64_t excess = 0;
  for (const Json& event : events) excess = std::max(excess, step_of(event) - (steps - 1));
  for (Json& event : events) event["step"] = std::max<int64_t>(step_of(event) - excess, 0);
  return with_events(std::move(scenario), events);
}

/// Numbers from `least` to below `count`: the first few, then ever fewer, then the last.
std::set<int64_t> below(int64_t count, int64_t least) {
  std::set<int64_t> numbers;
  for (int64_t number = least; number < count; number += 1 + number / 4) numbers.insert(number);
  if (count > least) numbers.insert(count - 1);
  return numbers;
}

void emit(YAML::Emitter& out, const Json& value) {
  if (value.is_object()) {
    out << YAML::Flow << YAML::BeginMap;
    for (const auto& [key, inner] : value.items()) {
      out << key;
      emit(out, inner);
    }
    out << YAML::EndMap;
  } else if (value.is_array()) {
    out << YAML::Flow << YAML::BeginSeq;
    for (const Json& inner : value) emit(out, inner);
    out << YAML::EndSeq;
  } else if (value.is_null()) {
    out << YAML::Null;
  } else if (value.is_string()) {
    const auto& text = value.get_ref<const std::string&>();
    // In quotes, "1" stays text.
    if (text.empty() || std::isalpha(static_cast<unsigned char>(text.front())) == 0)
      out << YAML::DoubleQuoted;
    out << text;
  } else if (value.is_number_float() && !std::isfinite(value.get<double>())) {
    out << value.get<double>();
  } else {
    out << value.dump();  // Which keeps 1.0, a fraction, apart from 1, a count.
  }
}

}  // namespace

bool stages_a_recovery(const Json& scenario) {
  return section(scenario, "launcher").value("restarts", 0) > 0 &&
         std::ranges::any_of(events_of(scenario), is_mishap);
}

Json uninterrupted(Json scenario) {
  erase(scenario, "launcher", "restarts");
  erase(scenario, "launcher", "after_restart");
  std::vector<Json> events = events_of(scenario);
  std::erase_if(events, [](const Json& event) { return is_signal(event) || is_mishap(event); });
  return with_events(std::move(scenario), events);
}

Json with_faults(Json scenario, const Extent& extent, uint64_t seed) {
  std::mt19937_64 engine(seed);
  const auto draw = [&](int64_t count) { return static_cast<int64_t>(engine() % count); };
  scenario["seed"] = seed;
  const int64_t steps = steps_open_to_faults(scenario, extent.steps);
  std::vector<Json> events = events_of(scenario);
  const auto own_events = std::ssize(events);
  const bool is_sharded =
      section(section(scenario, "trainer"), "checkpoint").value("format", "") == "sharded";
  for (int64_t left = steps > 0 ? draw(4) : 0; left > 0; --left) {
    Json& event = events.emplace_back(Json::object());
    event["step"] = draw(steps);
    event["ranks"] = Json::array({draw(extent.ranks)});
    switch (draw(6)) {
      case 0:
      case 1:
        event["do"] = "kill";
        break;
      case 2:
        event["do"] = "kill_during_checkpoint";
        if (!is_sharded) event["ranks"] = Json::array({0});  // No other writes.
        break;
      case 3:
        event.update({{"do", "signal"}, {"name", "SIGUSR1"}});
        break;
      case 4:
        event.erase("ranks");  // As a scheduler sends it.
        event.update({{"do", "signal"}, {"name", "SIGTERM"}});
        break;
      default:
        event.update({{"do", "stall"}, {"duration", "10ms"}});
    }
  }
  // An event strikes in one attempt, so each costs at most one restart.
  if (const auto faults = std::count_if(events.begin() + own_events, events.end(), is_signal);
      faults > 0) {
    // The file's own faults may be counting on torchrun's restarts.
    const auto own = std::max<int64_t>(section(scenario, "launcher").value("restarts", 0),
                                       std::ranges::count_if(events, is_signal) - faults);
    scenario["launcher"]["restarts"] = std::min<int64_t>(own + faults, kMostRestarts);
    const int64_t every = draw(4);
    const Json& trainer = section(scenario, "trainer");
    if (every > 0 && !trainer.contains("checkpoint") && !trainer.contains("enable_checkpointing")) {
      scenario["trainer"]["checkpoint"]["every_n_train_steps"] = every;
    }
  }
  return with_events(std::move(scenario), events);
}

std::vector<Json> smaller_than(const Json& scenario, const Extent& extent) {
  std::vector<Json> smaller;
  for (const int64_t ranks : below(extent.ranks, 1)) {
    const int count = static_cast<int>(ranks);
    smaller.push_back(with_ranks(scenario, 1, count));
    if (count > 1) smaller.push_back(with_ranks(scenario, count, 1));
  }
  const std::vector<Json> events = events_of(scenario);
  for (size_t i = 0; i < events.size(); ++i) {
    std::vector<Json> fewer = events;
    fewer.erase(fewer.begin() + static_cast<ptrdiff_t>(i));
    smaller.push_back(with_events(scenario, fewer));
  }
  for (const int64_t steps : below(extent.steps, 1)) smaller.push_back(with_steps(scenario, steps));
  for (size_t i = 0; i < events.size(); ++i) {
    for (const int64_t step : below(step_of(events[i]), 0)) {
      smaller.emplace_back(scenario)["events"][i]["step"] = step;
    }
  }
  for (const auto& [name, key] :
       {std::pair{"trainer", "checkpoint"}, {"data", "val"}, {"data", "test"}}) {
    if (section(scenario, name).contains(key)) erase(smaller.emplace_back(scenario), name, key);
  }
  // Saving at every step lets a kill come earlier.
  if (section(section(scenario, "trainer"), "checkpoint").value("every_n_train_steps", 1) > 1) {
    smaller.emplace_back(scenario)["trainer"]["checkpoint"]["every_n_train_steps"] = 1;
  }
  return smaller;
}

std::string to_yaml(const Json& scenario) {
  YAML::Emitter out;
  out << YAML::BeginMap;
  for (const auto& [key, schema] : scenario_schema()["properties"].items()) {
    if (!scenario.contains(key)) continue;
    out << key;
    if (key != "events") {
      emit(out, scenario[key]);
      continue;
    }
    out << YAML::BeginSeq;
    for (const Json& event : scenario[key]) emit(out, event);
    out << YAML::EndSeq;
  }
  out << YAML::EndMap;
  return std::string(out.c_str()) + "\n";
}

}  // namespace lockstep::test::internal
