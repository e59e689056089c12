#include "lockstep/scenarios/explore.h"

#include <algorithm>
#include <cstdlib>

#include <fmt/format.h>

#include "lockstep/framework/host/file_system.h"
#include "lockstep/framework/internal/require.h"
#include "lockstep/mocks/report/internal/text.h"
#include "lockstep/scenarios/internal/document.h"
#include "lockstep/scenarios/internal/fields.h"
#include "lockstep/scenarios/internal/report_json.h"
#include "lockstep/scenarios/internal/trials.h"
#include "lockstep/testing/internal/seed_in_use.h"

namespace lockstep::test {
namespace {

namespace fs = std::filesystem;
using internal::counted;
using internal::Extent;
using internal::Json;
using internal::section;
using internal::Trial;

constexpr int64_t kMostSeeds = 1'000'000'000;
constexpr int kMostWorkers = 1024;
/// So many schedules are tried on each smaller scenario, if the failure depends on the schedule.
constexpr int64_t kSchedules = 16;

/// Without what is true only of the file's own run or of its place on disk.
Json starting_point(const internal::Document& document) {
  if (!document.errors_for_job.empty()) {
    throw ScenarioError(document.file, 0, "cannot be explored. " + document.errors_for_job.front());
  }
  Json scenario = document.root;
  for (const char* key : {"name", "description", "expect"}) scenario.erase(key);
  for (const std::string launcher : {"/launcher", "/launcher/after_restart/launcher"}) {
    for (const char* key : {"/script", "/manifest"}) {
      const Json::json_pointer path(launcher + key);
      if (!scenario.contains(path)) continue;
      scenario[path] =
          fs::absolute(fs::path(document.file).parent_path() / scenario[path].get<std::string>());
    }
  }
  return scenario;
}

/// The first of the tensors that differ, or nothing.
std::string first_difference(const Trial& seen, const Trial& whole) {
  const auto differing = std::ranges::mismatch(whole.tensors, seen.tensors).in1;
  return differing == whole.tensors.end() ? "" : differing->first;
}

/// A scenario with what it did, and with what its uninterrupted run did.
struct Case {
  Json scenario;
  Trial seen;
  Trial whole;
};

class Search {
 public:
  Search(const Scenario& scenario, const ExploreOptions& options)
      : options_(options),
        start_(starting_point(*scenario.document)),
        expected_(section(scenario.document->root, "expect").value("outcome", "completed")),
        changes_on_restart_(section(start_, "launcher").contains("after_restart")),
        trials_(scenario.file, options.workers > 0 ? options.workers : internal::usable_cores(),
                internal::stages_a_recovery(start_)),
        result_{.name = scenario.name, .file = scenario.file} {}

  Exploration run() {
    result_.requirement = !injects()            ? "ended in " + expected_
                          : changes_on_restart_ ? "completed"
                                                : "ended with the uninterrupted run's weights";
    if (std::optional<Case> failing = find_failure()) {
      const auto seed = failing->scenario["seed"].get<uint64_t>();
      shrink(*failing);
      result_.failure = describe(*failing, seed);
    }
    return result_;
  }

 private:
  // A scenario that is meant to fail must do so under every schedule.
  bool injects() const { return expected_ == "completed"; }

  void report(const std::string& line) const {
    if (options_.on_progress) options_.on_progress(line);
  }

  bool fails(const Trial& seen, const Trial& whole) const {
    if (!injects()) return to_string(seen.last_outcome) != expected_;
    if (seen.outcome != Outcome::kCompleted) return true;
    if (changes_on_restart_ || whole.outcome != Outcome::kCompleted) return false;
    return seen.digests != whole.digests || seen.tensors != whole.tensors;
  }

  /// Its seed stays the file's, so that a result that depends on the schedule shows.
  Json reference_for(const Json& scenario) const {
    Json reference = internal::uninterrupted(scenario);
    reference["seed"] = start_.value("seed", uint64_t{0});
    return reference;
  }

  std::optional<Case> find_failure() {
    const Json reference = reference_for(start_);
    const Trial whole = trials_.observe(reference);
    if (injects() && whole.outcome != Outcome::kCompleted) {
      result_.seeds = 1;
      return Case{reference, whole, whole};
    }
    const auto variation = [&](int64_t index) {
      const uint64_t seed = options_.first_seed + index;
      Json scenario =
          injects() ? with_faults(start_, Extent{whole.ranks, whole.steps}, seed) : start_;
      scenario["seed"] = seed;
      return scenario;
    };
    std::optional<Case> failing;
    trials_.search(options_.seeds, variation, [&](int64_t index, const Trial& seen) {
      report(fmt::format("{} of {} seeds", ++result_.seeds, options_.seeds));
      result_.restarts += seen.restarts;
      if (fails(seen, whole)) failing = {variation(index), seen, whole};
      return failing.has_value();
    });
    return failing;
  }

  static Json reseeded(Json scenario, int64_t schedule) {
    if (schedule > 0) scenario["seed"] = schedule - 1;
    return scenario;
  }

  bool fails_alike(const Trial& seen, const Trial& whole, const Case& known) const {
    return fails(seen, whole) && seen.outcome == known.seen.outcome &&
           seen.killed == known.seen.killed;
  }

  bool depends_on_schedule(const Case& known) {
    bool depends = false;
    trials_.search(
        kSchedules / 2, [&](int64_t index) { return reseeded(known.scenario, index + 1); },
        [&](int64_t, const Trial& seen) {
          return depends = !fails_alike(seen, known.whole, known);
        });
    return depends;
  }

  std::optional<Case> try_smaller(const Json& scenario, int64_t schedules, const Case& known) {
    const Json reference = reference_for(scenario);
    const Trial whole =
        reference == reference_for(known.scenario) ? known.whole : trials_.observe(reference);
    std::optional<Case> failing;
    trials_.search(
        schedules, [&](int64_t index) { return reseeded(scenario, index); },
        [&](int64_t index, const Trial& seen) {
          if (fails_alike(seen, whole, known)) failing = {reseeded(scenario, index), seen, whole};
          return failing.has_value();
        });
    return failing;
  }

  static Extent extent_of(const Case& known) {
    // A run that fails does so in the step after its last whole one.
    const bool completed = known.whole.outcome == Outcome::kCompleted;
    const int64_t limit = section(known.scenario, "trainer").value("max_steps", int64_t{-1});
    const int64_t steps = std::max(known.whole.steps + (completed ? 0 : 1), known.seen.steps);
    return {std::max(known.whole.ranks, known.seen.ranks),
            limit >= 0 ? std::min(steps, limit) : steps};
  }

  void shrink(Case& known) {
    // Any scenario can be made misconfigured, and a failure to fail survives any change.
    if (!injects() || known.seen.outcome == Outcome::kMisconfigured) return;
    // Stopping where it fails costs nothing, even if no step can be saved.
    const int64_t steps = extent_of(known).steps;
    if (Json bounded = known.scenario;
        known.whole.outcome != Outcome::kCompleted && known.whole.ranks > 0) {
      bounded["trainer"]["max_steps"] = steps;
      if (auto smaller = try_smaller(bounded, 1, known)) known = std::move(*smaller);
    }
    std::vector<Json> tried{known.scenario};
    for (bool shrank = true; std::exchange(shrank, false);) {
      const Extent extent = extent_of(known);
      report(fmt::format("shrinking: {}, {}", counted(extent.ranks, "rank"),
                         counted(extent.steps, "step")));
      const int64_t schedules = depends_on_schedule(known) ? kSchedules : 1;
      for (const Json& scenario : smaller_than(known.scenario, extent)) {
        if (std::ranges::count(tried, scenario) > 0) continue;
        tried.push_back(scenario);
        if (auto smaller = try_smaller(scenario, schedules, known)) {
          known = std::move(*smaller);
          shrank = true;
          break;
        }
      }
    }
  }

  /// What the scenario does once it is right.
  Json expectation(const Case& known) {
    Json expect{{"outcome", expected_}};
    if (!injects() || known.seen.outcome != Outcome::kCompleted) return expect;
    const auto& digests = known.whole.digests;
    const auto wrong = std::ranges::mismatch(digests, known.seen.digests).in1;
    if (wrong != digests.end()) {
      expect["ranks"][std::to_string(wrong - digests.begin())]["weights_digest"] = *wrong;
    } else {  // A buffer, which the digest does not cover.
      const std::string name = first_difference(known.seen, known.whole);
      expect["weights"][name] = trials_.observe(reference_for(known.scenario), true).values[name];
    }
    return expect;
  }

  Counterexample describe(const Case& known, uint64_t seed) {
    const Extent extent = extent_of(known);
    Counterexample found{.seed = seed,
                         .outcome = injects() ? known.seen.outcome : known.seen.last_outcome,
                         .message = known.seen.message,
                         .ranks = extent.ranks,
                         .steps = extent.steps,
                         .events = static_cast<int>(section(known.scenario, "events").size())};
    if (injects() && found.outcome == Outcome::kCompleted) {
      const std::string name = first_difference(known.seen, known.whole);
      found.message = fmt::format("the final weights differ from the uninterrupted run's{}",
                                  name.empty() ? "" : ", first in " + name);
    }
    Json scenario = known.scenario;
    // With restarts to spare, a replay could get past the failure.
    if (injects() && !known.seen.worker_died &&
        section(scenario, "launcher").value("restarts", 0) > known.seen.restarts) {
      scenario["launcher"]["restarts"] = known.seen.restarts;
    }
    scenario["name"] = result_.name + ", shrunk";
    scenario["description"] = found.message.substr(0, found.message.find('\n'));
    scenario["expect"] = expectation(known);
    found.scenario = internal::to_yaml(scenario);
    return found;
  }

  const ExploreOptions& options_;
  const Json start_;
  const std::string expected_;
  const bool changes_on_restart_;
  internal::Trials trials_;
  Exploration result_;
};

fs::path write_new_file(const fs::path& folder, const std::string& stem, const std::string& text) {
  DiskFileSystem disk;
  fs::path path = folder / (stem + ".shrunk.yaml");
  for (int number = 2; disk.exists(path) && disk.read(path) != text; ++number) {
    path = folder / fmt::format("{}.shrunk-{}.yaml", stem, number);
  }
  write_atomically(disk, path, text);
  return path;
}

std::string replay_command(const Counterexample& failure) {
  const std::string file = failure.file.string();
  return "lockstep run " + internal::shell_word(file.starts_with('-') ? "./" + file : file);
}

}  // namespace

Exploration explore(const Scenario& scenario, const ExploreOptions& options) {
  using lockstep::internal::require;
  require(options.seeds >= 1 && options.seeds <= kMostSeeds, "seeds", options.seeds,
          fmt::format("from 1 to {}", kMostSeeds));
  require(options.first_seed <= INT64_MAX - kMostSeeds, "the first seed", options.first_seed,
          fmt::format("at most {}", INT64_MAX - kMostSeeds));
  require(options.workers >= 0 && options.workers <= kMostWorkers, "workers", options.workers,
          fmt::format("from 0 to {}", kMostWorkers));
  Exploration result = Search(scenario, options).run();
  if (!result.failure) return result;

  Counterexample& failure = *result.failure;
  internal::seed_in_use = {failure.seed, failure.seed};
  const char* outputs = std::getenv("TEST_UNDECLARED_OUTPUTS_DIR");
  failure.file =
      write_new_file(options.folder.empty() && outputs != nullptr ? outputs : options.folder,
                     fs::path(scenario.file).stem(), failure.scenario);
  return result;
}

std::ostream& operator<<(std::ostream& out, const Exploration& exploration) {
  out << fmt::format("{} ({})\n", exploration.name, exploration.file);
  if (exploration.passed()) {
    return out << fmt::format("{} with {} {}.\n", counted(exploration.seeds, "seed"),
                              counted(exploration.restarts, "restart"), exploration.requirement);
  }
  const Counterexample& failure = *exploration.failure;
  out << fmt::format("Seed {} failed.", failure.seed);
  if (failure.ranks > 0) {
    out << fmt::format(" The smallest case found has {}, {} and {}.",
                       counted(failure.ranks, "rank"), counted(failure.steps, "step"),
                       counted(failure.events, "event"));
  }
  return out << fmt::format("\n\n{}\n{}\n\nReplay it with: {}\n", failure.scenario, failure.message,
                            replay_command(failure));
}

std::string to_json(const Exploration& exploration) {
  Json json{{"version", internal::kReportVersion},
            {"name", exploration.name},
            {"file", exploration.file},
            {"passed", exploration.passed()},
            {"seeds", exploration.seeds},
            {"restarts", exploration.restarts},
            {"failure", nullptr}};
  if (const auto& failure = exploration.failure) {
    json["failure"] = {{"seed", failure->seed},          {"outcome", to_string(failure->outcome)},
                       {"message", failure->message},    {"ranks", failure->ranks},
                       {"steps", failure->steps},        {"events", failure->events},
                       {"file", failure->file.string()}, {"replay", replay_command(*failure)}};
  }
  return internal::to_text(Json::array({json}), 2) + "\n";
}

}  // namespace lockstep::test
