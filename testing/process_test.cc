// Runs on real processes. Where the simulator can run the same body, its report is the reference.

#include <sys/prctl.h>
#include <sys/wait.h>

#include <csignal>
#include <random>
#include <thread>

#include <gtest/gtest-spi.h>

#include "lockstep/mocks/process/internal/fork.h"
#include "lockstep/testing/internal/support.h"

namespace lockstep::test {
namespace {

using Body = std::function<void(const Communicator&)>;

Report on_processes(const Body& body, int world_size = 2) {
  return run_ranks({.mode = RunMode::kProcess, .world_size = world_size}, body);
}

void expect_simulators_verdict(Outcome outcome, const Body& body, const char* backend = "gloo") {
  const Report simulated =
      run_ranks({.mode = RunMode::kSim, .world_size = 3, .backend = backend}, body);
  EXPECT_THAT(simulated, EndedIn(outcome));
  EXPECT_THAT(run_ranks({.mode = RunMode::kProcess, .world_size = 3, .backend = backend}, body),
              EndedIn(outcome, simulated.message));
}

TEST(ProcessMode, EachRankIsAProcessWithItsLaunchersVariablesAndTheBodysCaptures) {
  int captured = 7;
  const Report report = run({.mode = RunMode::kProcess,
                             .nodes = "gpu-[01-02]",
                             .gpus_per_node = 1,
                             .launcher = SlurmLauncher{.options = "-N2 --ntasks-per-node=1"}},
                            [&] {
                              std::cout << std::getenv("SLURM_PROCID") << ' ' << captured++ << '\n';
                              ToyModel model;
                              Trainer trainer(quiet({.strategy = "ddp", .max_steps = 2}));
                              trainer.fit(model);
                            });
  ASSERT_THAT(report, AllOf(Completed(), HasEqualReplicas()));
  EXPECT_EQ(report.main_address, "gpu-01");
  EXPECT_THAT(report.ranks, ElementsAre(Field(&RankReport::output, "0 7\n"),
                                        Field(&RankReport::output, "1 7\n")));
  EXPECT_EQ(captured, 7);
}

TEST(ProcessMode, ACrashNamesTheRankAndTheSignal) {
  const auto ending_in = [](void (*end)()) {
    return on_processes([end](const Communicator& ranks) {
      if (ranks.rank() == 1) end();
      ranks.barrier();
    });
  };
  EXPECT_THAT(
      ending_in([] {
        std::signal(SIGSEGV, SIG_DFL);  // Or ASan would make it an exit.
        ::raise(SIGSEGV);
      }),
      EndedIn(Outcome::kCrashed, Says("rank 1: It was killed by SIGSEGV", "rank 0  waiting")));
  EXPECT_THAT(ending_in([] { std::exit(3); }),
              EndedIn(Outcome::kCrashed, Says("rank 1: It exited with status 3")));
  EXPECT_THAT(ending_in([] { std::terminate(); }),
              EndedIn(Outcome::kCrashed, Says("rank 1: It called std::terminate")));
}

TEST(ProcessMode, ADeathInTheMiddleOfTrafficIsNotBlamedOnTheRankThatNotices) {
  const Report report = on_processes([](const Communicator& ranks) {
    const at::Tensor large = at::zeros({1 << 20});
    if (ranks.rank() == 1) ::ualarm(20'000, 0);
    while (true) ranks.all_reduce(large);
  });
  EXPECT_THAT(report,
              EndedIn(Outcome::kCrashed, StartsWith("crashed: rank 1: It was killed by SIGALRM")));
}

TEST(ProcessMode, ARankThatDiesWhileItWaitsIsTheCauseThoughItsPartnerStaysSilent) {
  const Report report = on_processes([](const Communicator& ranks) {
    if (ranks.rank() == 0) ::pause();
    ::ualarm(100'000, 0);
    ranks.barrier();
  });
  EXPECT_THAT(report, EndedIn(Outcome::kCrashed, Says("crashed: rank 1: It was killed by SIGALRM",
                                                      "rank 0  running")));
}

TEST(ProcessMode, AHangGetsTheSimulatorsDiagnosis) {
  expect_simulators_verdict(Outcome::kDeadlock, [](const Communicator& ranks) {
    if (ranks.rank() != 1) ranks.barrier();
  });
  expect_simulators_verdict(Outcome::kDeadlock, [](const Communicator& ranks) {
    std::vector<at::Tensor> tensors{at::ones({1})};
    if (ranks.rank() != 0) return;
    const auto work = ranks.process_group()->allreduce(tensors);
    while (!work->isCompleted()) {
    }
  });
  expect_simulators_verdict(Outcome::kDeadlock, [](const Communicator& ranks) {
    if (ranks.rank() == 2) current_host().sleep_for(1h);
    ranks.barrier();
  });
  expect_simulators_verdict(Outcome::kDeadlock, [](const Communicator& ranks) {
    if (ranks.rank() == 2) cut_off();
    ranks.barrier();
  });
}

TEST(ProcessMode, AMismatchOrAFailureGetsTheSimulatorsDiagnosis) {
  expect_simulators_verdict(Outcome::kCollectiveMismatch, [](const Communicator& ranks) {
    ranks.all_reduce(at::ones({ranks.rank() == 2 ? 3 : 2}));
  });
  expect_simulators_verdict(
      Outcome::kOutOfMemory,
      [](const Communicator& ranks) {
        if (ranks.rank() == 1) at::empty({int64_t{1} << 40}, ranks.device());
        ranks.barrier();
      },
      "nccl");
  expect_simulators_verdict(Outcome::kMisconfigured, [](const Communicator& /*ranks*/) {
    throw MisconfigurationError("No.");
  });
}

TEST(ProcessMode, ARankThatNeverComesIsNamed) {
  const Report report = run({.mode = RunMode::kProcess}, [] {
    current_host().init_process_group({.world_size = 2, .main_address = "node0"});
  });
  EXPECT_THAT(report, EndedIn(Outcome::kMisconfigured, Says("missing  rank 1")));
}

TEST(ProcessMode, TheWatchdogEndsARankThatIsBlockedForReal) {
  const Report report = run({.mode = RunMode::kProcess, .watchdog = 50ms}, [] { ::pause(); });
  EXPECT_THAT(report, EndedIn(Outcome::kCrashed, Says("watchdog", "0.05 s")));
}

TEST(ProcessMode, ProcessesCompeteForAVirtualGpusMemory) {
  const ManualLauncher two{{{.env = {{"RANK", "0"}}}, {.env = {{"RANK", "1"}}}}};
  const Report report =
      run({.mode = RunMode::kProcess, .gpus_per_node = 1, .gpu_memory = 1000, .launcher = two}, [] {
        const int rank = std::stoi(std::getenv("RANK"));
        const Communicator ranks(current_host().init_process_group({.rank = rank, .world_size = 2}),
                                 at::kCPU);
        if (rank == 1) ranks.barrier();
        const at::Tensor held = at::empty({150}, at::kCUDA);
        if (rank == 0) ranks.barrier();
        ranks.barrier();
      });
  EXPECT_THAT(report, EndedIn(Outcome::kOutOfMemory, Says("rank 1", "other processes hold 600")));
}

TEST(ProcessMode, AJobResumesExactlyAfterEachKindOfDeath) {
  const auto train = [](RunMode mode, std::vector<Event> faults) {
    const Events events(std::move(faults));
    return run({.mode = mode, .restarts = 3}, [&] {
      seed_everything(0);
      ToyModel model;
      const auto save =
          std::make_shared<ModelCheckpoint>(ModelCheckpointOptions{.every_n_train_steps = 1});
      Trainer(quiet({.devices = 2,
                     .strategy = "ddp",
                     .max_steps = 8,
                     .callbacks = {events.callback(), save}}))
          .fit(model, {.ckpt_path = "last"});
    });
  };
  const Report report = train(
      RunMode::kProcess, {{.step = 2, .ranks = {1}, .action = actions::kill()},
                          {.step = 4, .ranks = {0}, .action = actions::kill_during_checkpoint()},
                          {.step = 6, .action = actions::signal(SIGTERM)}});
  ASSERT_THAT(report, Completed());
  EXPECT_EQ(report.restarts, 3);
  EXPECT_TRUE(weights_of(report).equal(weights_of(train(RunMode::kSim, {}))));
}

TEST(ProcessMode, EveryStrategyTrainsAsInTheSimulator) {
  for (const StrategyOptions& strategy : std::vector<StrategyOptions>{{.name = "ddp_spawn"},
                                                                      {.name = "dp"},
                                                                      {.name = "zero", .stage = 3},
                                                                      {.name = "ddp_sharded_spawn"},
                                                                      {.name = "pipeline"}}) {
    const auto train = [&](RunMode mode) {
      return run({.mode = mode, .gpus_per_node = 2}, [&] {
        seed_everything(0);
        ToyModel model(Sequential(nn::Linear(32, 4), nn::Tanh(), nn::Linear(4, 2)));
        Trainer trainer(quiet({.strategy = strategy, .precision = "64", .max_steps = 3}));
        trainer.fit(model);
        trainer.test(model, random_loader(4));
      });
    };
    const Report real = train(RunMode::kProcess);
    const Report simulated = train(RunMode::kSim);
    ASSERT_THAT(real, Completed()) << strategy.name;
    EXPECT_LT(distance(weights_of(real), weights_of(simulated)), 1e-10) << strategy.name;
    EXPECT_NEAR(real.metrics.at("test_loss"), simulated.metrics.at("test_loss"), 1e-10);
    EXPECT_EQ(real.ranks.back().gpus_touched, simulated.ranks.back().gpus_touched);
  }
}

TEST(ProcessMode, ASpawnedWorkersExceptionReachesItsCaller) {
  const Events events({{.step = 1, .ranks = {1}, .action = actions::throw_exception()}});
  const Report report = run({.mode = RunMode::kProcess}, [&] {
    ToyModel model;
    Trainer trainer(
        quiet({.devices = 2, .strategy = "ddp_spawn", .callbacks = {events.callback()}}));
    EXPECT_THAT([&] { trainer.fit(model); }, Refuses<Error>("Rank 1 failed", "threw an exception"));
  });
  EXPECT_THAT(report, Completed());
}

TEST(ProcessMode, RanksDieWithATestThatIsKilled) {
  ::prctl(PR_SET_CHILD_SUBREAPER, 1);  // So that the orphans can be waited for here.
  const ScratchFolder folder;
  std::array<int, 2> pids_pipe{};
  ASSERT_EQ(::pipe(pids_pipe.data()), 0);
  internal::Fork test([&](internal::Channel& /*channel*/) {
    run({.mode = RunMode::kProcess, .nodes = 2, .working_directory = folder.path()}, [&] {
      const pid_t own = ::getpid();
      if (::write(pids_pipe[1], &own, sizeof own) > 0) ::pause();
    });
  });
  std::array<pid_t, 2> ranks{};
  for (pid_t& rank : ranks) ASSERT_GT(::read(pids_pipe[0], &rank, sizeof rank), 0);
  test.kill();
  test.wait();
  for (const pid_t rank : ranks) EXPECT_EQ(::waitpid(rank, nullptr, 0), rank);
  for (const int end : pids_pipe) ::close(end);
}

TEST(ProcessMode, RefusesMoreProcessesThanAMachineShouldStart) {
  EXPECT_THAT(on_processes([](const Communicator&) {}, 257),
              EndedIn(Outcome::kMisconfigured, Says("more than 256 processes")));
}

TEST(ProcessMode, RandomCollectivesGiveTheSimulatorsValues) {
  const auto outputs = [](RunMode mode, uint64_t seed) {
    const Report report = run_ranks(
        {.mode = mode, .world_size = 3, .backend = seed % 2 == 0 ? "gloo" : "nccl"},
        [seed](const Communicator& ranks) {
          std::mt19937_64 random(seed);
          at::Tensor state = at::arange(6, ranks.device()) * (ranks.rank() + 1);
          for (int step = 0; step < 30; ++step) {
            const int root = static_cast<int>(random() % 3);
            at::Tensor out = at::empty_like(state);
            std::vector<int64_t> equally;
            switch (random() % 4) {
              case 0:
                ranks.all_reduce(state);
                break;
              case 1:
                ranks.broadcast(state, root);
                break;
              case 2:
                state = ranks.all_gather(state)[root];
                break;
              default:
                ranks.process_group()->alltoall_base(out, state, equally, equally)->wait();
                state = out;
            }
            state = (state * 31 + ranks.rank()) % 1009;
            std::cout << state.sum().item<int64_t>() << ' ';
          }
        });
    EXPECT_THAT(report, Completed());
    return report.rank(0).output + report.rank(1).output + report.rank(2).output;
  };
  for (uint64_t seed = 0; seed < 4; ++seed) {
    EXPECT_EQ(outputs(RunMode::kProcess, seed), outputs(RunMode::kSim, seed)) << "seed " << seed;
  }
}

TEST(Assertions, InARankFailTheTestWithRankFileAndLine) {
  for (const RunMode mode : {RunMode::kSim, RunMode::kProcess}) {
    TestPartResultArray results;
    const int line = __LINE__ + 4;
    {
      const ScopedFakeTestPartResultReporter reporter(&results);
      run_ranks({.mode = mode}, [](const Communicator& ranks) {
        ASSERT_EQ(ranks.rank(), 0) << "a note";
        raise_signal(SIGKILL);
      });
    }
    ASSERT_EQ(results.size(), 1) << mode;
    const TestPartResult& result = results.GetTestPartResult(0);
    EXPECT_TRUE(result.fatally_failed());
    EXPECT_THAT(result.message(), Says("On rank 1", "a note"));
    EXPECT_THAT(result.file_name(), EndsWith("process_test.cc"));
    EXPECT_EQ(result.line_number(), line);
  }
}

TEST(Assertions, OnAThreadOfARealProcessCountToo) {
  EXPECT_NONFATAL_FAILURE(
      on_processes(
          [](const Communicator&) { std::jthread([] { ADD_FAILURE() << "aside"; }).join(); }, 1),
      "aside");
}

TEST(Spawning, CallsInARowOnTwoNodesMeetUnderEverySchedule) {
  const auto three_calls = [] {
    ToyModel model;
    Trainer trainer(quiet({.devices = 2, .num_nodes = 2, .strategy = "ddp_spawn", .max_steps = 1}));
    trainer.fit(model);
    trainer.test(model, random_loader(4));
    trainer.validate(model, random_loader(4));
  };
  for (uint64_t seed = 0; seed < 40; ++seed) {
    EXPECT_THAT(run({.mode = RunMode::kSim, .nodes = 2, .seed = seed}, three_calls), Completed());
  }
  EXPECT_THAT(run({.mode = RunMode::kProcess, .nodes = 2}, three_calls), Completed());
}

TEST(ExitStatus, OtherThanZeroIsACrashInEveryMode) {
  for (const RunMode mode : {RunMode::kSim, RunMode::kProcess}) {
    int (*const fails)() = [] { return 3; };
    const auto crashed = EndedIn(Outcome::kCrashed, Says("It exited with status 3."));
    EXPECT_THAT(run({.mode = mode}, fails), crashed);
    EXPECT_THAT(run({.mode = mode}, *fails), crashed);
    EXPECT_THAT(run({.mode = mode}, std::function<int()>(fails)), crashed);
    EXPECT_THAT(run({.mode = mode}, [status = 2]() mutable { return ++status; }), crashed);
    EXPECT_THAT(run({.mode = mode}, [] { return 0; }), Completed());
    EXPECT_THAT(run({.mode = mode}, [] { return true; }), Completed());
    EXPECT_THAT(run_ranks({.mode = mode}, [](const Communicator& ranks) { return ranks.rank(); }),
                EndedIn(Outcome::kCrashed, Says("rank 1: It exited with status 1.")));
  }
}

}  // namespace
}  // namespace lockstep::test
