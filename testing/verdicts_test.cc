// How the simulator names what went wrong in a job that uses c10d without the Trainer.

#include <atomic>
#include <chrono>
#include <csignal>
#include <stdexcept>

#include <gmock/gmock.h>
#include <torch/torch.h>

#include "lockstep/framework/host/host.h"
#include "lockstep/mocks/sim/faults.h"
#include "lockstep/testing/matchers.h"
#include "lockstep/testing/ranks.h"
#include "lockstep/testing/run.h"

namespace without_lines {

#ifdef __clang__
[[gnu::nodebug, gnu::noinline]]
#endif
void wait_for_all(c10d::ProcessGroup& group) {
  group.barrier()->wait();
}

}  // namespace without_lines

namespace lockstep::test {
namespace {

using namespace std::chrono_literals;
using ::testing::AllOf;
using ::testing::HasSubstr;
using ::testing::IsEmpty;
using ::testing::StartsWith;
using Op = Communicator::Op;

const CallSite kSite("src/train.cc", 41);
const CallSite kOtherSite("src/train.cc", 57);

TEST(Deadlock, NamesTheCallAndWhatEachRankDoes) {
  const Report report = run_ranks({.backend = "nccl"}, [](const Communicator& ranks) {
    const at::Tensor gradients = torch::ones({66}, ranks.device());
    for (int step = 0; step < 7 - ranks.rank(); ++step) {
      ranks.all_reduce(gradients, Op::SUM, "gradients", kSite);
    }
  });
  EXPECT_THAT(report,
              EndedIn(Outcome::kDeadlock,
                      "deadlock: all_reduce #7 (gradients) waits for ranks that will never join\n"
                      "  rank 0  waiting   float32[66] on cuda:0  train.cc:41\n"
                      "  rank 1  finished\n"
                      "Every rank of a group must make the same collectives in the same order."));
}

TEST(Deadlock, FoldsRanksInTheSameState) {
  const Report report = run_ranks({.world_size = 64}, [](const Communicator& ranks) {
    if (ranks.rank() != 31) ranks.barrier();
  });
  EXPECT_THAT(report, EndedIn(Outcome::kDeadlock, AllOf(HasSubstr("ranks 0-30, 32-63  waiting"),
                                                        HasSubstr("rank 31            finished"))));
}

TEST(Deadlock, IsFoundAcrossGroups) {
  const Report report = run_ranks({}, [](const Communicator& ranks) {
    const Communicator other(current_host().new_group(ranks.process_group(), {}), ranks.device());
    (ranks.rank() == 0 ? ranks : other).barrier();
    (ranks.rank() == 0 ? other : ranks).barrier();
  });
  EXPECT_THAT(report, EndedIn(Outcome::kDeadlock, HasSubstr("in barrier #1 of group 1")));
}

TEST(Deadlock, IsFoundWhenBothRanksReceiveFirst) {
  const Report report = run_ranks({}, [](const Communicator& ranks) {
    std::vector<at::Tensor> tensors{torch::zeros({1})};
    ranks.process_group()->recv(tensors, 1 - ranks.rank(), /*tag=*/0)->wait();
  });
  EXPECT_THAT(report, EndedIn(Outcome::kDeadlock,
                              AllOf(HasSubstr("recv from rank 1"), HasSubstr("recv from rank 0"))));
}

TEST(Deadlock, IsFoundInACollectiveThatNobodyAwaits) {
  const Report report = run_ranks({}, [](const Communicator& ranks) {
    if (ranks.rank() == 0) ranks.process_group()->barrier();
  });
  EXPECT_THAT(report, EndedIn(Outcome::kDeadlock, HasSubstr("barrier #1")));
}

TEST(Deadlock, EndsALoopThatPolls) {
  const Report report = run_ranks({}, [](const Communicator& ranks) {
    if (ranks.rank() == 1) return;
    const auto work = ranks.process_group()->barrier();
    while (!work->isCompleted()) {
    }
  });
  EXPECT_THAT(report, EndedIn(Outcome::kDeadlock, HasSubstr("barrier #1")));
}

TEST(Deadlock, NamesRanksThatAreCutOff) {
  const Report report = run_ranks({.world_size = 3}, [](const Communicator& ranks) {
    if (ranks.rank() == 2) cut_off();
    ranks.barrier();
  });
  EXPECT_THAT(report, EndedIn(Outcome::kDeadlock, HasSubstr("rank 2     cut off")));
}

TEST(Deadlock, ComesAfterTheBackendsTimeoutWhenARankStalls) {
  const auto stall = [](const Communicator& ranks) {
    if (ranks.rank() == 1) current_host().sleep_for(20min);
    ranks.barrier();
  };
  EXPECT_THAT(run_ranks({.backend = "gloo"}, stall), Completed());
  const Report report = run_ranks({.backend = "nccl"}, stall);
  EXPECT_THAT(report,
              EndedIn(Outcome::kDeadlock, AllOf(StartsWith("deadlock: barrier #1 timed out"),
                                                HasSubstr("rank 1  stalled  for 1200 s"))));
  EXPECT_NEAR(report.virtual_seconds, 600, 0.01);
}

TEST(Mismatch, OfShapeShowsEachRanksShape) {
  const Report report = run_ranks({.backend = "nccl"}, [](const Communicator& ranks) {
    ranks.all_gather(torch::zeros({8, ranks.rank() == 0 ? 37 : 52}, ranks.device()), {}, kSite);
  });
  EXPECT_THAT(report,
              EndedIn(Outcome::kCollectiveMismatch,
                      "collective_mismatch: the ranks disagree on the shape of all_gather #1\n"
                      "  rank 0  all_gather #1  float32[8,37] on cuda:0  train.cc:41\n"
                      "  rank 1  all_gather #1  float32[8,52] on cuda:1  train.cc:41\n"
                      "Give it the same shape on every rank."));
}

// Under every seed, the verdict names the difference and shows both sides.
void expect_mismatch(void (*body)(const Communicator&), const std::string& difference,
                     const std::string& one, const std::string& other) {
  for (uint64_t seed = 0; seed < 4; ++seed) {
    EXPECT_THAT(run_ranks({.world_size = 3, .seed = seed}, body),
                EndedIn(Outcome::kCollectiveMismatch,
                        AllOf(HasSubstr("disagree on the " + difference + " "), HasSubstr(one),
                              HasSubstr(other))));
  }
}

TEST(Mismatch, OfOperation) {
  expect_mismatch(
      [](const Communicator& ranks) {
        ranks.rank() == 2 ? ranks.barrier() : ranks.all_reduce(torch::ones({1}));
      },
      "operation", "ranks 0-1  all_reduce #1", "rank 2     barrier #1");
}

TEST(Mismatch, OfDtype) {
  expect_mismatch(
      [](const Communicator& ranks) {
        ranks.all_reduce(torch::ones({2}, ranks.rank() == 0 ? at::kDouble : at::kFloat));
      },
      "dtype", "float64[2]", "float32[2]");
}

TEST(Mismatch, OfOperator) {
  expect_mismatch(
      [](const Communicator& ranks) {
        ranks.all_reduce(torch::ones({2}), ranks.rank() == 1 ? Op::MAX : Op::MIN);
      },
      "reduce operator", "float32[2] MAX", "float32[2] MIN");
}

TEST(Mismatch, OfRoot) {
  expect_mismatch(
      [](const Communicator& ranks) { ranks.broadcast(torch::ones({2}), ranks.rank()); }, "root",
      "root 0", "root 2");
}

TEST(Mismatch, OfPurpose) {
  expect_mismatch(
      [](const Communicator& ranks) {
        ranks.all_reduce(torch::ones({2}), Op::SUM, ranks.rank() == 0 ? "loss" : "gradients");
      },
      "purpose", "all_reduce #1 (loss)", "all_reduce #1 (gradients)");
  expect_mismatch([](const Communicator& ranks) { ranks.barrier(ranks.rank() == 0 ? "" : "save"); },
                  "purpose", "barrier #1  ", "barrier #1 (save)");
}

TEST(Mismatch, BetweenSendAndRecv) {
  expect_mismatch(
      [](const Communicator& ranks) {
        std::vector<at::Tensor> tensors{torch::ones({2 + ranks.rank()})};
        if (ranks.rank() == 0) ranks.process_group()->send(tensors, 1, /*tag=*/0)->wait();
        if (ranks.rank() == 1) ranks.process_group()->recv(tensors, 0, /*tag=*/0)->wait();
      },
      "shape", "float32[2]", "float32[3]");
}

TEST(Mismatch, OfAllToAllSplits) {
  expect_mismatch(
      [](const Communicator& ranks) {
        at::Tensor sent = torch::ones({ranks.rank() == 1 ? 6 : 3});
        at::Tensor received = torch::zeros({3});
        std::vector<int64_t> equally;
        ranks.process_group()->alltoall_base(received, sent, equally, equally)->wait();
      },
      "split sizes", "rank 1 sends 2 elements to rank 0", "which expects 1");
}

TEST(CallSites, ThatDifferAreOnlyAFinding) {
  const Report report = run_ranks({}, [](const Communicator& ranks) {
    ranks.barrier({}, ranks.rank() == 0 ? kSite : kOtherSite);
  });
  EXPECT_THAT(report, Completed());
  EXPECT_THAT(report, HasFinding("call_sites_differ",
                                 AllOf(HasSubstr("train.cc:41"), HasSubstr("train.cc:57"))));
  EXPECT_THAT(run_ranks({}, [](const Communicator& ranks) { ranks.barrier(); }).findings,
              IsEmpty());
}

TEST(Crash, NamesTheRankThatThrewAndNotThoseLeftWaiting) {
  for (uint64_t seed = 0; seed < 8; ++seed) {
    const Report report = run_ranks({.world_size = 3, .seed = seed}, [](const Communicator& ranks) {
      if (ranks.rank() == 1) throw std::runtime_error("bad batch");
      ranks.barrier({}, kSite);
    });
    EXPECT_THAT(report,
                EndedIn(Outcome::kCrashed,
                        "crashed: rank 1: bad batch\n"
                        "  ranks 0, 2  waiting  in barrier #1: no data on cpu  train.cc:41"));
  }
}

TEST(Crash, OutOfMemoryIsItsOwnOutcome) {
  const Report report = run_ranks({.backend = "nccl"}, [](const Communicator& ranks) {
    if (ranks.rank() == 1) torch::empty({int64_t{1} << 40}, ranks.device());
    ranks.barrier();
  });
  EXPECT_THAT(report, EndedIn(Outcome::kOutOfMemory, StartsWith("out_of_memory: rank 1: CUDA")));
}

TEST(Crash, AKilledRankHasNoFurtherEffect) {
  const Report report = run_ranks({}, [](const Communicator& ranks) {
    const std::shared_ptr<void> on_exit(nullptr,
                                        [&](void*) { current_host().print("cleaned up"); });
    if (ranks.rank() == 1) raise_signal(SIGKILL);
    ranks.barrier();
  });
  EXPECT_THAT(report, EndedIn(Outcome::kCrashed, AllOf(HasSubstr("rank 1"), HasSubstr("SIGKILL"))));
  EXPECT_THAT(report.rank(1).output, IsEmpty());
}

TEST(Crash, TerminateEndsOnlyThatProcess) {
  const Report report = run_ranks({}, [](const Communicator& ranks) {
    if (ranks.rank() == 0) std::terminate();
  });
  EXPECT_THAT(report, EndedIn(Outcome::kCrashed, HasSubstr("rank 0: It called std::terminate")));
}

TEST(Crash, TwoRanksOnOneGpuAreRefusedByNccl) {
  const Report report = run_ranks({.backend = "nccl"}, [](const Communicator& ranks) {
    ranks.all_reduce(torch::ones({1}, "cuda:0"));
  });
  EXPECT_THAT(report, EndedIn(Outcome::kMisconfigured, HasSubstr("both use GPU 0 of node0")));
}

TEST(Rendezvous, NamesTheRanksThatNeverCame) {
  const Report report = run({}, [] { current_host().init_process_group({.world_size = 3}); });
  EXPECT_THAT(report, EndedIn(Outcome::kMisconfigured, HasSubstr("missing  ranks 1-2")));
}

TEST(Watchdog, StopsAnEndlessLoopAndLeavesTheSimulatorUsable) {
  const Report report = run({.watchdog = 40ms}, [] {
    for (const std::atomic<bool> never = false; !never;) {
    }
  });
  EXPECT_THAT(report, EndedIn(Outcome::kCrashed, HasSubstr("watchdog stopped it after 0.04 s")));
  EXPECT_THAT(run_ranks({}, [](const Communicator& ranks) { ranks.barrier(); }), Completed());
}

TEST(Watchdog, StopsALoopThatOnlySleeps) {
  const Report report = run({.watchdog = 40ms}, [] {
    while (true) current_host().sleep_for(1s);
  });
  EXPECT_THAT(report, EndedIn(Outcome::kCrashed, HasSubstr("watchdog")));
}

TEST(Mismatch, OfAllToAllSplitsIsWordedInFull) {
  const Report report = run_ranks({}, [](const Communicator& ranks) {
    at::Tensor sent = torch::ones({ranks.rank() == 1 ? 4 : 2});
    at::Tensor received = torch::zeros({2});
    std::vector<int64_t> equally;
    ranks.process_group()->alltoall_base(received, sent, equally, equally)->wait();
  });
  EXPECT_THAT(
      report.message,
      AllOf(StartsWith("collective_mismatch: the ranks disagree on the split sizes of "
                       "all_to_all #1\n"),
            ::testing::EndsWith("\nHere rank 1 sends 2 elements to rank 0, which expects 1. Each "
                                "rank must expect from a peer what that peer sends it, so exchange "
                                "the split sizes first.")));
}

TEST(CallSites, OfPlainCollectivesAreTheLinesThatCalledThem) {
  constexpr int kFirstLine = __LINE__ + 4;
  const auto body = [](const Communicator& ranks) {
    const ProcessGroupPtr& group = ranks.process_group();
    std::vector<at::Tensor> tensors{torch::ones({2})};
    if (ranks.rank() == 0) group->allreduce(tensors)->wait();
    if (ranks.rank() == 1) group->barrier()->wait();
    if (ranks.rank() == 2) group->getDefaultBackend()->broadcast(tensors)->wait();
    if (ranks.rank() == 3) group->recv(tensors, 0, /*tag=*/0)->wait();
  };
  for (const RunMode mode : {RunMode::kSim, RunMode::kProcess}) {
    const Report report = run_ranks({.mode = mode, .world_size = 4}, body);
    for (int rank = 0; rank < 4; ++rank) {
      EXPECT_THAT(report,
                  EndedIn(Outcome::kDeadlock, ::testing::ContainsRegex(fmt::format(
                                                  "rank {}  waiting[^\n]*  verdicts_test.cc:{}\n",
                                                  rank, kFirstLine + rank))));
    }
  }
}

TEST(CallSites, WithoutLineInformationAreTheFunctionThatCalled) {
#ifndef __clang__
  GTEST_SKIP() << "Only Clang can leave one function's lines out.";
#endif
  const Report report = run_ranks({}, [](const Communicator& ranks) {
    if (ranks.rank() == 0) without_lines::wait_for_all(*ranks.process_group());
  });
  EXPECT_THAT(report.message,
              HasSubstr("in without_lines::wait_for_all (compile with -g for its line)"));
}

TEST(CallSites, OfPlainCollectivesMayDiffer) {
  const Report report = run_ranks({}, [](const Communicator& ranks) {
    if (ranks.rank() == 0) ranks.process_group()->barrier()->wait();
    if (ranks.rank() == 1) ranks.process_group()->barrier()->wait();
  });
  EXPECT_THAT(report, Completed());
  EXPECT_THAT(report.findings, IsEmpty());
}

}  // namespace
}  // namespace lockstep::test
