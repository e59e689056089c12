// Events, restarts and time limits, as they play out in virtual time.

#include <csignal>
#include <fstream>

#include <c10/util/ScopeExit.h>

#include "lockstep/testing/internal/support.h"
#include "lockstep/testing/reference/reference.h"

namespace lockstep::test {
namespace {

constexpr int64_t kSteps = 6;

void fit(const Events& events, std::optional<std::chrono::milliseconds> timeout = {}) {
  seed_everything(1);
  ToyModel model;
  const auto saver =
      std::make_shared<ModelCheckpoint>(ModelCheckpointOptions{.every_n_train_steps = 2});
  Trainer(quiet({.strategy = StrategyOptions{.name = "ddp", .timeout = timeout},
                 .max_steps = kSteps,
                 .callbacks = {saver, events.callback()}}))
      .fit(model, {.ckpt_path = "last"});
}

Report run_with(std::vector<Event> list, RunOptions options = {.gpus_per_node = 2}) {
  const Events events(std::move(list));
  return run(std::move(options), [&] { fit(events); });
}

TEST(Faults, AnExceptionBehindACollectiveThatNoRankJoinsIsStillTheCause) {
  const Action sums_alone_and_throws = [](const EventContext& context) {
    const Job& job = context.callback.job();
    const Communicator own(current_host().new_group(job.communicator().process_group(), {}),
                           job.device());
    own.barrier();
    if (job.global_rank() == 0) return;
    own.all_reduce(torch::ones({1}, job.device()));
    throw std::runtime_error("bad sample");
  };
  for (const RunMode mode : {RunMode::kSim, RunMode::kProcess}) {
    EXPECT_THAT(run_with({{.step = 1, .action = sums_alone_and_throws}},
                         {.mode = mode, .gpus_per_node = 2}),
                EndedIn(Outcome::kCrashed, Says("rank 1, step 1: bad sample")));
  }
}

Matcher<const Report&> EndsAsIfUninterrupted(int restarts) {
  const Report whole = run_with({});
  return AllOf(Completed(), Field("restarts", &Report::restarts, restarts),
               Field("ranks", &Report::ranks,
                     Each(Field(&RankReport::weights_digest, whole.rank(0).weights_digest))));
}

TEST(Events, PlainCollectivesOnEveryRankChangeNothing) {
  EXPECT_THAT(run_with({{.step = 1, .action = actions::barrier()},
                        {.step = 2, .action = actions::all_reduce({.shape = {3}})},
                        {.step = 2, .action = actions::all_gather({.dtype = at::kLong})},
                        {.step = 3, .action = actions::save_checkpoint()}}),
              EndsAsIfUninterrupted(0));
}

TEST(Events, EachMistakeOnOneRankHasItsOutcome) {
  for (const auto& [action, outcome, text] :
       {std::tuple{actions::barrier(), Outcome::kCollectiveMismatch, "barrier"},
        {actions::all_reduce(), Outcome::kCollectiveMismatch, "float32[1]"},
        {actions::all_gather({.shape = {2, 3}}), Outcome::kCollectiveMismatch, "float32[2,3]"},
        {actions::save_checkpoint(), Outcome::kCollectiveMismatch, "save_checkpoint"},
        {actions::detach_loss(), Outcome::kCrashed, "depends on no parameter"},
        {actions::allocate(int64_t{81} << 30), Outcome::kOutOfMemory, "rank 1"},
        {actions::throw_exception(), Outcome::kCrashed, "threw an exception"},
        {actions::kill(), Outcome::kCrashed, "SIGKILL"},
        {actions::signal(SIGHUP), Outcome::kCrashed, "SIGHUP"},
        {actions::partition(), Outcome::kDeadlock, "cut off"}}) {
    EXPECT_THAT(run_with({{.step = 3, .ranks = {1}, .action = action}}),
                EndedIn(outcome, Says(text, "step 3")));
  }
}

TEST(Events, LogStopAndSpoilersReachTheJob) {
  EXPECT_THAT(run_with({{.step = 1, .ranks = {0}, .action = actions::log("x", 1)},
                        {.step = 1, .ranks = {1}, .action = actions::log("x", 4)}})
                  .metrics,
              Contains(Pair("x", 2.5)));
  EXPECT_EQ(run_with({{.step = 2, .ranks = {1}, .action = actions::stop()}}).rank(0).steps, 3);
  EXPECT_TRUE(weights_of(run_with({{.step = 2, .action = actions::nan_loss()}}))
                  .isnan()
                  .all()
                  .item<bool>());
  EXPECT_GT(distance(weights_of(run_with({{.step = 5, .action = actions::perturb_weights()}})),
                     weights_of(run_with({}))),
            0.005);
}

TEST(Events, AStallCostsItsTimeOrElseTheTimeout) {
  const auto stall = [](std::chrono::seconds duration) {
    const Events events({{.step = 2, .ranks = {1}, .action = actions::stall(duration)}});
    return run({.gpus_per_node = 2}, [&] { fit(events, 30s); });
  };
  const Report late = stall(29s);
  EXPECT_THAT(late, EndsAsIfUninterrupted(0));
  EXPECT_NEAR(late.virtual_seconds, 29, 0.1);
  const Report too_late = stall(31s);
  EXPECT_THAT(too_late, EndedIn(Outcome::kDeadlock, Says("timed out", "rank 1  stalled")));
  EXPECT_NEAR(too_late.virtual_seconds, 30, 0.1);
}

TEST(Restarts, GetPastEachFaultSinceItFiresOnce) {
  for (const auto& [action, resumed] : {std::pair{actions::kill(), "at step 2"},
                                        {actions::throw_exception(), "at step 2"},
                                        {actions::partition(), "at step 2"},
                                        {actions::stall(1h), "at step 2"},
                                        {actions::kill_during_checkpoint(), "at step 2"},
                                        {actions::signal(SIGTERM), "at step 4"}}) {
    const Report report = run_with({{.step = 3, .ranks = {0}, .action = action}},
                                   {.gpus_per_node = 2, .restarts = 3});
    EXPECT_THAT(report, EndsAsIfUninterrupted(1));
    EXPECT_THAT(report.rank(0).output, HasSubstr(resumed));
    EXPECT_THAT(report.attempts, ElementsAre(Field(&Attempt::outcome, Ne(Outcome::kCompleted)), _));
  }
}

TEST(Restarts, RunOutAndMayChangeTheCluster) {
  const std::vector<Event> kills{{.step = 3, .action = actions::kill()},
                                 {.step = 5, .action = actions::kill()}};
  EXPECT_THAT(run_with(kills, {.gpus_per_node = 2, .restarts = 1}),
              EndedIn(Outcome::kCrashed, Says("step 5")));
  const Report grown =
      run_with(kills, {.gpus_per_node = 2, .restarts = 2, .after_restart = [](RunOptions& next) {
                         ++next.gpus_per_node.counts[0];
                       }});
  EXPECT_THAT(grown, AllOf(Completed(), HasEqualReplicas(), HasFinding("global_batch_changed")));
  EXPECT_EQ(grown.world_size, 4);
}

TEST(Trainer, GivesTheModuleBackWhateverIsThrown) {
  for (const StrategyOptions& strategy :
       {StrategyOptions{.name = "zero", .stage = 3}, {.name = "pipeline"}}) {
    const Report report = run({.gpus_per_node = 2}, [&] {
      const auto thrower = callback({.on_train_start = [](Job&) { throw 3; }});
      Trainer trainer(quiet({.strategy = strategy, .callbacks = {thrower}}));
      ToyModel model(Sequential(nn::Linear(32, 4), nn::Linear(4, 2)));
      EXPECT_THROW(trainer.fit(model), int);
      EXPECT_THAT(model.parameters(), Each(Property(&at::Tensor::is_cpu, true)));
      EXPECT_EQ(model.net().forward(at::ones({1, 32})).size(1), 2);
    });
    EXPECT_THAT(report, Completed());
  }
}

TEST(Trainer, MayOutliveAModuleWhoseFinalGatherNeverEnds) {
  const Report report = run({.gpus_per_node = 2}, [] {
    const auto killer = callback({.on_train_end = [](Job& job) {
      if (job.global_rank() == 1) raise_signal(SIGKILL);
    }});
    std::weak_ptr<nn::Module> net;
    Trainer trainer(quiet({.strategy = StrategyOptions{.name = "zero", .stage = 3},
                           .max_steps = 1,
                           .callbacks = {killer}}));
    // The strategy will still hand the forward pass back to the net.
    const auto check =
        c10::make_scope_exit([&] { EXPECT_EQ(net.expired(), !trainer.is_global_zero()); });
    ToyModel model;
    net = model.children().front();
    trainer.fit(model);
  });
  EXPECT_THAT(report, EndedIn(Outcome::kCrashed, Says("rank 1", "final parameters")));
}

/// Runs a recorded case's script on its cluster.
Report run_script(const nlohmann::json& recorded, int restarts,
                  const std::function<void()>& program) {
  const ScratchFolder folder;
  std::ofstream(folder.path() / "job.sh") << recorded["script"].get<std::string>();
  return run({.nodes = "gpu-[01-04]",
              .launcher = SlurmLauncher{.script = folder.path() / "job.sh"},
              .restarts = restarts},
             program);
}

nlohmann::json recorded_case(const std::string& file, const std::string& name) {
  const nlohmann::json cases = read_reference(file)["cases"];
  return *std::find_if(cases.begin(), cases.end(),
                       [&](const auto& each) { return each["name"] == name; });
}

TEST(Slurm, ASignalReachesThoseWhomItReachedOnARealCluster) {
  for (const char* name :
       {"signal_with_srun", "signal_without_srun", "signal_without_srun_exec",
        "signal_batch_with_srun", "signal_batch_without_srun", "signal_batch_without_srun_exec"}) {
    const nlohmann::json recorded = recorded_case("slurm", name);
    std::vector<int> wanted;
    for (const auto& process : recorded["processes"])
      wanted.push_back(process["signals"].empty() ? 0 : SIGUSR1);
    std::vector<int> got;
    const Report report = run_script(recorded, 0, [&] {
      current_host().catch_signal(SIGUSR1, true);
      current_host().sleep_for(100s);
      got.push_back(current_host().take_signal());
    });
    EXPECT_THAT(report, Completed());
    EXPECT_EQ(got, wanted) << name;
  }
}

TEST(Slurm, ARequeuedJobKeepsItsIdAndCountsAsRecorded) {
  const nlohmann::json recorded = recorded_case("slurm", "requeue");
  std::vector<std::string> wanted;
  for (const auto& process : recorded["processes"]) {
    if (process["role"] == "task")
      wanted.push_back(process["env"].value("SLURM_RESTART_COUNT", "unset"));
  }
  std::vector<std::string> got;
  run_script(recorded, 5, [&] {
    got.push_back(current_host().env("SLURM_RESTART_COUNT").value_or("unset"));
    EXPECT_EQ(current_host().env("SLURM_JOB_ID"), "1000");
    if (got.size() == 1) throw Preempted("Requeued.");
  });
  EXPECT_EQ(got, wanted);
}

TEST(Slurm, TheWarningComesUpToAMinuteEarly) {
  std::set<double> times;
  for (uint64_t seed = 0; seed < 20; ++seed) {
    const Report report =
        run({.launcher = SlurmLauncher{"--time=00:15:00 --signal=SIGUSR1@90"}, .seed = seed},
            [] { current_host().sleep_for(1h); });
    EXPECT_THAT(report, EndedIn(Outcome::kCrashed, Says("SIGUSR1", "--signal")));
    times.insert(report.virtual_seconds);
  }
  EXPECT_THAT(times, AllOf(SizeIs(Gt(5)), Each(AllOf(Ge(900 - 150), Le(900 - 90)))));
}

TEST(Slurm, TheLimitBringsSigtermAndThenSigkill) {
  for (const auto& [time, seconds] : {std::pair{"5", 300},
                                      {"1:01", 120},
                                      {"2:00:00", 7200},
                                      {"1-1", 90000},
                                      {"1-0:30", 88200},
                                      {"0-0:1:00", 60}}) {
    for (const bool caught : {false, true}) {
      const Report report = run({.launcher = SlurmLauncher{std::string("--time=") + time}}, [&] {
        current_host().catch_signal(SIGTERM, caught);
        current_host().sleep_for(100h);
      });
      EXPECT_THAT(report, EndedIn(Outcome::kCrashed,
                                  Says(caught ? "by SIGKILL" : "by SIGTERM", "time limit")));
      EXPECT_EQ(report.virtual_seconds, seconds + (caught ? 30 : 0)) << time;
    }
  }
  for (const char* options :
       {"--time=0", "--time=UNLIMITED", "--signal=USR1", "-t 99999999999999-0"}) {
    EXPECT_THAT(run({.launcher = SlurmLauncher{options}}, [] { current_host().sleep_for(100h); }),
                Completed());
  }
  EXPECT_THAT(run({.launcher = SlurmLauncher{"--signal=USR3@9"}}, [] {}),
              EndedIn(Outcome::kMisconfigured, Says("--signal=USR3@9")));
}

TEST(Slurm, ALimitDoesNotDelayTheVerdictOnAHang) {
  const Report report =
      run_with({{.step = 1, .ranks = {1}, .action = actions::partition()}},
               {.gpus_per_node = 2, .launcher = SlurmLauncher{"-n2 --gres=gpu:2 --time=5"}});
  EXPECT_THAT(report, EndedIn(Outcome::kDeadlock));
  EXPECT_LT(report.virtual_seconds, 1);
}

// A step takes four minutes, and the warning comes in the third step of each allocation.
TEST(Slurm, AJobLongerThanItsLimitRequeuesItselfUntilItIsDone) {
  std::vector<Event> slow;
  slow.reserve(kSteps);
  for (int64_t step = 0; step < kSteps; ++step)
    slow.push_back({.step = step, .action = actions::stall(4min)});
  const Report report =
      run_with(slow, {.gpus_per_node = 2,
                      .launcher = SlurmLauncher{"-n2 --gres=gpu:2 --time=13 --signal=USR1@90"},
                      .restarts = 5});
  EXPECT_THAT(report, EndsAsIfUninterrupted(1));
  EXPECT_THAT(report.attempts.front().message, Says("SIGUSR1", "at step 3"));
  EXPECT_THAT(report.commands, ElementsAre(ElementsAre("scontrol", "requeue", "1000")));
  EXPECT_NEAR(report.virtual_seconds, kSteps * 240, 1);
}

std::string variable(const char* name) { return current_host().env(name).value_or("unset"); }

TEST(Torchrun, RestartsItsWorkersAsRecordedAndNoMoreOften) {
  std::vector<std::string> wanted;
  const nlohmann::json recorded = recorded_case("torchrun", "restart_after_failure");
  for (const auto& process : recorded["processes"]) {
    wanted.push_back(process["env"].value("RANK", "") +
                     process["env"].value("TORCHELASTIC_RESTART_COUNT", ""));
  }
  std::vector<std::string> got;
  const Report report =
      run({.launcher = TorchrunLauncher{"--standalone --nproc-per-node=2 --max-restarts=1"}}, [&] {
        got.push_back(variable("RANK") + variable("TORCHELASTIC_RESTART_COUNT"));
        throw std::runtime_error("It fails every time.");
      });
  EXPECT_THAT(got, UnorderedElementsAreArray(wanted));
  EXPECT_THAT(report, AllOf(EndedIn(Outcome::kCrashed), Field(&Report::restarts, 1)));
}

TEST(Torchrun, UnderSlurmItsRestartsShareOneTimeLimit) {
  std::vector<std::string> counts;
  const Report report =
      run({.launcher = SlurmLauncher{.options = "--time=10", .torchrun = "--max-restarts=9"},
           .restarts = 3},
          [&] {
            counts.push_back(variable("SLURM_RESTART_COUNT") + " " +
                             variable("TORCHELASTIC_RESTART_COUNT"));
            if (counts.size() == 4) return;
            current_host().sleep_for(4min);
            throw std::runtime_error("It fails after four minutes.");
          });
  EXPECT_THAT(counts, ElementsAre("unset 0", "unset 1", "unset 2", "1 0"));
  EXPECT_THAT(report.attempts.at(2).message, HasSubstr("time limit"));
  EXPECT_EQ(report.virtual_seconds, 600);
}

TEST(Seed, ComesFromTheEnvironmentUnlessStated) {
  const std::string before = std::to_string(default_seed());
  ::setenv("LOCKSTEP_SEED", "41", 1);
  EXPECT_EQ(run({}, [] {}).seed, 41);
  EXPECT_EQ(run({.seed = 7}, [] {}).seed, 7);
  ::setenv("LOCKSTEP_SEED", "4l", 1);
  EXPECT_THAT([] { run({}, [] {}); }, Refuses("LOCKSTEP_SEED is 4l"));
  ::setenv("LOCKSTEP_SEED", before.c_str(), 1);
}

TEST(Seed, IsPrintedByAFailingTestWithTheCommandThatReplaysIt) {
  if (std::getenv("FAIL_ON_PURPOSE") !=
      nullptr) {  // In the second process, which is started below.
    EXPECT_THAT(run({}, [] { raise_signal(SIGKILL); }), Completed());
    return;
  }
  const ScratchFolder folder;
  const std::string program = std::filesystem::read_symlink("/proc/self/exe");
  const std::string script =
      R"(env -u TEST_TARGET -u XML_OUTPUT_FILE -u TESTBRIDGE_TEST_ONLY )"
      R"(-u TEST_PREMATURE_EXIT_FILE FAIL_ON_PURPOSE=1 LOCKSTEP_SEED=23 "$0" )"
      R"(--gtest_filter='Seed.IsPrinted*' > "$1")";
  EXPECT_EQ(current_host().run_command({"sh", "-c", script, program, folder.path() / "output"}), 1);
  EXPECT_THAT(DiskFileSystem(folder.path()).read("output"),
              Says("had seed 23", "LOCKSTEP_SEED=23 ", " --gtest_filter=Seed.IsPrintedByAFailing"));
}

TEST(Events, ThatSpoilALossHaveNotHappenedWithoutOne) {
  const Events events({{.step = 0, .action = actions::nan_loss(), .name = "nan_loss"}});
  const Report report = run({}, [&] {
    Scripted model;
    model.train = [](const Batch&, int64_t) { return at::Tensor(); };
    Trainer(quiet({.max_epochs = 1, .callbacks = {events.callback()}})).fit(model);
  });
  EXPECT_THAT(events.unfired(), SizeIs(1));
  EXPECT_THAT(events.missed(report),
              ElementsAre(Field(&Finding::message, Says("nan_loss", "no backward pass"))));
}

}  // namespace
}  // namespace lockstep::test
