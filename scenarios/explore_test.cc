// Explore finds planted bugs, shrinks them, and stays quiet about right programs.

#include "lockstep/scenarios/explore.h"

#include <csignal>

#include <ATen/CPUGeneratorImpl.h>
#include <fmt/format.h>
#include <nlohmann/json.hpp>

#include "lockstep/framework/state/pickle.h"
#include "lockstep/scenarios/registry.h"
#include "lockstep/testing/internal/support.h"

namespace lockstep::test {
namespace {

FileSystem& files() { return current_host().files(); }

/// Has one bug, unless it is `fixed`.
struct Planted : ToyModel {
  bool fixed = false;
};

struct CheckpointWrittenInPlace : Planted {
  void on_fit_start() override {
    if (files().exists("ema.pt")) from_bytes(files().read("ema.pt"), "ema.pt");
  }
  void on_train_batch_end(const at::Tensor& /*loss*/, const Batch& /*batch*/,
                          int64_t /*index*/) override {
    if (!job().is_global_zero()) return;
    const std::string bytes = to_bytes(parameters().front().detach());
    fixed ? write_atomically(files(), "ema.pt", bytes) : files().write("ema.pt", bytes);
  }
};

struct GeneratorNotRestored : Planted {
  at::Tensor training_step(const Batch& batch, int64_t /*index*/) override {
    return loss(batch) * at::rand({}, noise).item<double>();
  }
  void on_save_checkpoint(State& checkpoint) override {
    checkpoint.set("noise", noise.get_state());
  }
  void on_load_checkpoint(const State& checkpoint) override {
    if (fixed) noise.set_state(checkpoint.get<at::Tensor>("noise"));
  }
  at::Generator noise = at::detail::createCPUGenerator(5);
};

struct FileReadWithoutBarrier : Planted {
  void on_train_end() override {
    if (job().is_global_zero()) write_atomically(files(), "vocabulary.txt", "a b c");
    if (fixed) job().communicator().barrier();
    files().read("vocabulary.txt");
  }
};

// A run that resumes in the middle of an epoch starts that epoch a second time.
struct DecayAppliedTwice : Planted {
  void on_train_epoch_start() override {
    if (fixed && job().progress().batch > 0) return;
    for (const at::Tensor& parameter : parameters()) parameter.detach().mul_(0.9);
  }
};

// A rank that comes late finds the cache, and leaves out the barrier in which the others wait.
struct BarrierUnderACacheCheck : Planted {
  void on_fit_start() override {
    const bool cached = files().exists("cache");
    if (!cached && job().is_global_zero()) files().create_directories("cache");
    if (fixed || !cached) job().communicator().barrier();
  }
};

struct Bug {
  std::string name;
  std::function<std::shared_ptr<Planted>()> make;
  Outcome outcome;
  std::string symptom;
  // The least that shows it.
  int ranks;
  int64_t steps;
  int events;
};

void PrintTo(const Bug& bug, std::ostream* out) { *out << bug.name; }

template <typename T>
std::shared_ptr<Planted> make() {
  return std::make_shared<T>();
}

Scenario scenario_for(const std::string& model) {
  return parse_scenario(fmt::format(R"(
cluster: {{nodes: 2, gpus_per_node: 2}}
launcher: {{kind: slurm, options: --nodes=2 --ntasks-per-node=2 --gres=gpu:2}}
trainer: {{strategy: ddp, max_steps: 8}}
model: {{registered: {}}}
)",
                                    model),
                        model + ".yaml");
}

class Explore : public TestWithParam<Bug> {
 protected:
  Exploration search(const Scenario& scenario, int64_t seeds = 200, int workers = 2) const {
    return explore(scenario,
                   {.seeds = seeds, .first_seed = 0, .workers = workers, .folder = folder.path()});
  }
  const ScratchFolder folder;
};

TEST_P(Explore, FindsAndShrinksAPlantedBugWhoseFixPasses) {
  const Bug& bug = GetParam();
  const auto plant = [&](bool fixed) {
    const RegisterModel registered(bug.name, [make = bug.make, fixed] {
      const std::shared_ptr<Planted> model = make();
      model->fixed = fixed;
      return model;
    });
  };
  plant(/*fixed=*/false);
  const Exploration broken = search(scenario_for(bug.name));
  ASSERT_TRUE(broken.failure) << broken;
  const Counterexample& found = *broken.failure;
  RecordProperty("seeds", static_cast<int>(broken.seeds));
  EXPECT_EQ(found.outcome, bug.outcome) << broken;
  EXPECT_THAT(found.message, HasSubstr(bug.symptom));
  EXPECT_THAT(std::tuple(found.ranks, found.steps, found.events),
              FieldsAre(bug.ranks, bug.steps, bug.events))
      << broken;
  const ScenarioResult replayed = run_scenario(read_scenario(found.file));
  EXPECT_FALSE(replayed.passed()) << replayed;
  EXPECT_EQ(replayed.report.outcome, bug.outcome);

  plant(/*fixed=*/true);
  const Exploration fixed = search(scenario_for(bug.name), broken.seeds + 5);
  EXPECT_TRUE(fixed.passed()) << fixed;
}

INSTANTIATE_TEST_SUITE_P(, Explore,
                         Values(Bug{"CheckpointWrittenInPlace", make<CheckpointWrittenInPlace>,
                                    Outcome::kCrashed, "truncated", 1, 1, 1},
                                Bug{"GeneratorNotRestored", make<GeneratorNotRestored>,
                                    Outcome::kCompleted, "first in net.0.weight", 1, 2, 1},
                                Bug{"FileReadWithoutBarrier", make<FileReadWithoutBarrier>,
                                    Outcome::kCrashed, "vocabulary.txt", 2, 1, 0},
                                Bug{"DecayAppliedTwice", make<DecayAppliedTwice>,
                                    Outcome::kCompleted, "first in net.0.weight", 1, 2, 1},
                                Bug{"BarrierUnderACacheCheck", make<BarrierUnderACacheCheck>,
                                    Outcome::kCollectiveMismatch, "barrier", 2, 1, 0}),
                         PrintToStringParamName());

TEST_F(Explore, TheFrameworkSurvivesAQuickShareOfSeedsUnderEachStrategy) {
  for (const auto& file : find_scenarios("scenarios/library/resume")) {
    const Exploration result = search(read_scenario(file), 6);
    EXPECT_TRUE(result.passed()) << result;
    EXPECT_EQ(result.seeds, 6);
    EXPECT_GT(result.restarts, 0) << file;
  }
}

TEST_F(Explore, KeepsOnlyTheEventThatMattersWhateverTheWorkers) {
  const Scenario scenario = parse_scenario(R"(
cluster: {gpus_per_node: 8, env: {NOTE: "007", EMPTY: "", WORD: "null"}}
trainer: {strategy: ddp, limit_train_batches: 1.0, max_steps: 20}
events:
  - {step: 2, do: log, key: "a: b", value: .inf}
  - {step: 11, ranks: [6], do: all_reduce}
  - {step: 4, do: barrier}
)",
                                           "it's.yaml");
  const Exploration result = search(scenario, 5, /*workers=*/1);
  ASSERT_TRUE(result.failure);
  EXPECT_THAT(result.failure->scenario,
              Says("devices: 2", "max_steps: 1", "limit_train_batches: 1.0", R"(NOTE: "007")",
                   "events:\n  - {step: 0, ranks: [1], do: all_reduce}\nexpect"));
  EXPECT_EQ(to_json(search(scenario, 5, /*workers=*/3)), to_json(result));
  EXPECT_THAT(nlohmann::json::parse(to_json(result))[0]["failure"].value("replay", ""),
              AllOf(StartsWith("lockstep run '"), EndsWith(R"(/it'\''s.shrunk.yaml')")));

  DiskFileSystem disk(folder.path());
  disk.write("it's.shrunk.yaml", "# My notes");
  EXPECT_EQ(search(scenario).failure.value().file.filename(), "it's.shrunk-2.yaml");
  EXPECT_EQ(disk.read("it's.shrunk.yaml"), "# My notes");
}

TEST_F(Explore, AReplayShowsABufferThatAloneIsWrong) {
  struct Counting : ToyModel {
    void on_train_start() override { starts.add_(1); }
    at::Tensor starts = register_buffer("starts", at::zeros({1}));
  };
  const RegisterModel registered("counting", [] { return std::make_shared<Counting>(); });
  const Counterexample found =
      search(parse_scenario("model: {registered: counting}")).failure.value();
  EXPECT_THAT(run_scenario(read_scenario(found.file)).unmet,
              ElementsAre(Says("starts is [2.0]", "[1.0]")));
}

TEST_F(Explore, OutlivesAJobThatTakesItsProcessDown) {
  struct Fatal : ToyModel {
    void on_load_checkpoint(const State& /*checkpoint*/) override { std::raise(SIGKILL); }
  };
  const RegisterModel registered("fatal", [] { return std::make_shared<Fatal>(); });
  const Counterexample found =
      search(parse_scenario("{model: {registered: fatal}, trainer: {max_steps: 3}}"))
          .failure.value();
  EXPECT_THAT(found.message, HasSubstr("was killed by SIGKILL"));
  EXPECT_EQ(found.steps, 2);
}

TEST_F(Explore, AScenarioThatIsMeantToFailMustDoSoUnderEverySchedule) {
  const Exploration hang = search(read_scenario("scenarios/library/hangs/uneven_batches.yaml"), 4);
  EXPECT_TRUE(hang.passed()) << hang;
  EXPECT_EQ(hang.restarts, 0);
  EXPECT_FALSE(search(parse_scenario("expect: {outcome: deadlock}"), 4).passed());
}

TEST_F(Explore, RefusesWhatItCannotSearch) {
  EXPECT_THAT([&] { search(parse_scenario("seed: 1"), 0); }, Refuses("seeds is 0"));
  EXPECT_THAT([&] { search(parse_scenario("trainer: {max_steps: many}")); },
              Refuses<ScenarioError>("max_steps"));
}

TEST(ShardedBackgroundSaves, SurviveEverySeedOnAMesh) {
  const ScratchFolder folder;
  const Exploration search = explore(parse_scenario(R"(
    cluster: {gpus_per_node: 4}
    trainer:
      strategy: {name: mesh, shard: 2, pipeline: 2}
      max_steps: 4
      checkpoint: {every_n_train_steps: 1, save_last: true, format: sharded, background: true}
    model:
      transformer: {layers: 2, width: 4, heads: 1, vocabulary: 5}
      optimizer: {kind: adamw}
    data: {batch_size: 1, sequence: 2, train: {samples: 8}})"),
                                     {.seeds = 40, .folder = folder.path()});
  EXPECT_TRUE(search.passed()) << search;
  EXPECT_GT(search.restarts, 20);
}

}  // namespace
}  // namespace lockstep::test
