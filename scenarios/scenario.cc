#include "lockstep/scenarios/scenario.h"

#include <algorithm>

#include <fmt/format.h>

#include "lockstep/framework/data/seed.h"
#include "lockstep/framework/internal/text.h"
#include "lockstep/framework/trainer/trainer.h"
#include "lockstep/mocks/process/processes.h"
#include "lockstep/scenarios/internal/data.h"
#include "lockstep/scenarios/internal/events.h"
#include "lockstep/scenarios/internal/fields.h"
#include "lockstep/scenarios/internal/model.h"
#include "lockstep/scenarios/internal/options.h"
#include "lockstep/scenarios/internal/report_json.h"
#include "lockstep/scenarios/internal/variations.h"

namespace lockstep::test {
namespace {

namespace fs = std::filesystem;
using internal::Document;
using internal::Json;
using internal::read_text;

/// What every process of the job runs.
void train(const Document& document, const Json& setup, const internal::ModelFacts& facts,
           const internal::ScenarioData& data, const Events& events, bool wants_weights) {
  if (!document.errors_for_job.empty())
    throw MisconfigurationError(document.errors_for_job.front());
  seed_everything(document.root.value("job_seed", uint64_t{0}));
  TrainerOptions options = internal::trainer_options(setup);
  if (document.root.contains("events")) options.callbacks.push_back(events.callback());
  // Gathering a small transformer costs nothing, and lets the report compare the ranks.
  constexpr int64_t kMostGathered = 4'000'000;
  if (wants_weights || facts.parameters <= kMostGathered)
    options.strategy.options.gather_at_end = true;
  Trainer trainer(std::move(options));
  const int64_t copies = internal::copies_of_model(facts, trainer);
  if (facts.parameters > internal::kMaxParametersOfAllRanks / copies) {
    throw MisconfigurationError(fmt::format(
        "{} ranks with {} parameters each are more than the {} that a scenario may hold.", copies,
        facts.parameters, internal::kMaxParametersOfAllRanks));
  }

  const bool in_double = trainer.plan().precision == PrecisionKind::kFloat64;
  const std::shared_ptr<Module> model = internal::make_model(document, facts, in_double);
  const bool own_data = !document.root.contains("data") && model->train_dataloader();
  FitOptions fit{.ckpt_path = "last"};
  if (!own_data) fit.train_dataloader = data.loader("train", in_double);
  if (auto validation = data.loader("val", in_double)) fit.val_dataloaders = *validation;
  trainer.fit(*model, fit, {document.file.c_str(), document.line_of("trainer")});

  DataLoaders tests = own_data ? model->test_dataloader() : DataLoaders();
  if (auto test = data.loader("test", in_double)) tests = *test;
  if (!tests.empty()) trainer.test(*model, tests);
}

/// How a run's end differs from that of the same file without its faults, or nothing.
std::string compare_with_uninterrupted(Scenario scenario, const ScenarioOptions& options,
                                       const Report& resumed) {
  const auto document = std::make_shared<Document>(*scenario.document);
  document->root = internal::uninterrupted(document->root);
  document->root.erase("expect");
  scenario.document = document;
  const Report whole = run_scenario(scenario, {options.mode, options.seed}).report;
  if (whole.outcome != Outcome::kCompleted || whole.restarts > 0) {
    return "the run without faults did not complete at once: " + whole.attempts.front().message;
  }
  if (resumed.restarts == 0) return "the job was never restarted";
  const auto differing =
      std::ranges::mismatch(whole.weights, resumed.weights, [](auto& one, auto& other) {
        return one.second.equal(other.second);
      }).in1;
  if (differing != whole.weights.end())
    return differing->first + " differs from the uninterrupted run's";
  const auto digest = &RankReport::weights_digest;
  return std::ranges::equal(whole.ranks, resumed.ranks, {}, digest, digest)
             ? ""
             : "some rank's parameters differ from the uninterrupted run's";
}

bool expects_finding(const Json& expect, std::initializer_list<std::string_view> codes) {
  return std::ranges::any_of(internal::section(expect, "findings"), [&](const Json& code) {
    return std::ranges::count(codes, lockstep::internal::lower_case(code.get<std::string>())) > 0;
  });
}

/// The checks read tensors where they lie, and follow their order on virtual GPUs.
bool needs_the_checks(const Json& expect) {
  return lockstep::internal::lower_case(expect.value("outcome", "")) == "diverged" ||
         expects_finding(expect,
                         {"dropped_samples", "duplicate_samples", "memory_growth", "memory_left",
                          "non_finite", "parameters_unchanged", "pending_at_exit", "same_order",
                          "same_random_numbers", "split_differs", "unordered_access"});
}

bool tells_gpus_apart(const Json& root, const Json& expect) {
  const auto names_a_gpu = [](const Json& fields) {
    return fields.contains("device") || fields.contains("physical_gpu") ||
           fields.contains("gpus_touched") || fields.contains("barrier_devices");
  };
  return expects_finding(expect, {"foreign_gpu", "idle_gpus"}) ||
         std::ranges::any_of(internal::section(expect, "ranks"), names_a_gpu) ||
         std::ranges::any_of(internal::section(root, "events"), names_a_gpu);
}

std::optional<std::string> why_skipped(const Document& document, const RunOptions& options) {
  if (options.mode == RunMode::kSim) return std::nullopt;
  if (document.root.contains("sim_only")) {
    return "It runs only in sim: " + document.root["sim_only"].get<std::string>();
  }
  if (options.mode == RunMode::kProcess) return std::nullopt;
  if (internal::section(document.root, "cluster").contains("gpu_memory")) {
    return "It sets gpu_memory, which a real GPU cannot be held to.";
  }
  const Json& expect = internal::section(document.root, "expect");
  if (!expect.empty() && needs_the_checks(expect)) {
    return "It expects a verdict of the checks for silent errors, which are off on real GPUs.";
  }
  int gpus = 0;
  for (const Node& node : make_cluster(options).nodes) gpus += node.gpus;
  if (internal::shares_one_gpu(gpus) && tells_gpus_apart(document.root, expect)) {
    return "It tells its GPUs apart, and here they would be one.";
  }
  return why_no_real_gpus(gpus);
}

}  // namespace

Scenario parse_scenario(const std::string& text, const std::string& file, Use use) {
  if (std::ssize(text) > internal::kMaxScenarioBytes) {
    throw ScenarioError(file, 0,
                        fmt::format("is larger than {} MiB, the limit for a scenario.",
                                    internal::kMaxScenarioBytes >> 20));
  }
  const auto document =
      std::make_shared<Document>(internal::read_document(text, file, internal::scenario_schema()));
  document->holds_values = use == Use::kRun;
  internal::check_setup(*document);
  const internal::ModelFacts facts = internal::check_model(*document);
  internal::check_data(*document, facts.shape);
  if (document->holds_values) internal::check_weights_file(*document, facts);
  internal::read_events(*document);
  return {document->root.value("name", fs::path(file).stem().string()), file, document};
}

Scenario read_scenario(const fs::path& path, Use use) {
  return parse_scenario(read_text(path), path.string(), use);
}

std::vector<fs::path> find_scenarios(const fs::path& path) {
  std::error_code ignored;
  if (!fs::is_directory(path, ignored)) return {path};
  std::vector<fs::path> files;
  try {
    for (auto entry = fs::recursive_directory_iterator(path); entry != fs::end(entry); ++entry) {
      const std::string extension =
          lockstep::internal::lower_case(entry->path().extension().string());
      if (entry->path().filename().string().starts_with('.')) {
        entry.disable_recursion_pending();
      } else if ((extension == ".yaml" || extension == ".yml" || extension == ".json") &&
                 !entry->is_directory() && !internal::is_manifest(read_text(*entry))) {
        files.push_back(*entry);
      }
    }
  } catch (const fs::filesystem_error& error) {
    throw ScenarioError(path.string(), 0,
                        fmt::format("cannot be read: {}.", error.code().message()));
  }
  if (files.empty()) throw ScenarioError(path.string(), 0, "holds no .yaml, .yml or .json file.");
  std::ranges::sort(files);
  return files;
}

ScenarioResult run_scenario(const Scenario& scenario, const ScenarioOptions& options) {
  const Document& document = *scenario.document;
  if (!document.holds_values) throw Error(scenario.file + " was read for an estimate only.");
  const internal::ModelFacts facts = internal::check_model(document);
  const internal::ScenarioData data(document, facts.shape);
  const Events events(internal::read_events(document));
  Json setup = internal::setup_of(document, /*restarted=*/false);

  RunOptions run_options{.seed = options.seed.value_or(document.root.value("seed", uint64_t{0})),
                         .timeline = options.timeline};
  internal::apply_setup(setup, document, run_options);
  run_options.mode = options.mode;
  if (const auto reason = why_skipped(document, run_options)) {
    return {.name = scenario.name, .file = scenario.file, .mode = options.mode, .skipped = reason};
  }
  run_options.after_restart = [&](RunOptions& next) {
    setup = internal::setup_of(document, /*restarted=*/true);
    internal::apply_setup(setup, document, next);
  };
  const Json& expect = internal::section(document.root, "expect");
  const bool wants_weights = options.weights || expect.contains("weights");
  ScenarioResult result{scenario.name, scenario.file, run(run_options, [&] {
                          train(document, setup, facts, data, events, wants_weights);
                        })};
  result.mode = options.mode;
  const std::vector<Finding> missed = events.missed(result.report);
  std::ranges::copy(missed, std::back_inserter(result.report.findings));
  for (auto& [name, tensor] : result.report.weights) {
    if (facts.parameters > 0 && !facts.transformer) name.erase(0, internal::kLayersPrefix.size());
  }
  result.unmet =
      internal::find_unmet(expect, internal::report_json(result, expect.contains("weights")));
  internal::fail_for_missed(missed, expect, result);
  if (expect.contains("resumes_exactly")) {
    const std::string difference = compare_with_uninterrupted(scenario, options, result.report);
    if (difference.empty() != expect["resumes_exactly"].get<bool>()) {
      result.unmet.push_back("resumes_exactly: " + (difference.empty() ? "it did" : difference));
    }
  }
  return result;
}

Launch launch_of(const Scenario& scenario) {
  RunOptions options;
  const Document& document = *scenario.document;
  internal::apply_setup(internal::setup_of(document, /*restarted=*/false), document, options);
  return launch(options.launcher, make_cluster(options));
}

std::ostream& operator<<(std::ostream& out, const ScenarioResult& result) {
  if (result.skipped) {
    return out << fmt::format("{} ({})\n  {}\n", result.name, result.file, *result.skipped);
  }
  out << fmt::format("{} ({})\n", result.name, result.file) << result.report;
  for (const std::string& unmet : result.unmet) out << "not as expected: " << unmet << '\n';
  return out;
}

std::string to_json(const std::vector<ScenarioResult>& results, bool with_weights) {
  Json reports = Json::array();
  for (const ScenarioResult& result : results) {
    reports.push_back(internal::report_json(result, with_weights));
  }
  return internal::to_text(reports, 2) + "\n";
}

std::string scenario_json_schema() {
  return internal::to_text(internal::scenario_schema(), 2) + "\n";
}

}  // namespace lockstep::test
