// The rules of docs/order.md that decide who waits for whom, in both modes that need no GPU. A
// test's name starts with the number of its rule.

#include <chrono>
#include <csignal>
#include <iostream>

#include <torch/torch.h>

#include "lockstep/framework/host/host.h"
#include "lockstep/mocks/sim/faults.h"
#include "lockstep/testing/internal/streams.h"
#include "lockstep/testing/ranks.h"

namespace lockstep::test::order_rules {
namespace {

using namespace std::chrono_literals;
using ::testing::AllOf;
using ::testing::HasSubstr;
using Tensors = std::vector<at::Tensor>;
using Body = std::function<void(const Communicator&)>;

Communicator another_group(const Communicator& ranks, const std::string& backend = "") {
  return {current_host().new_group(ranks.process_group(), {.backend = backend}), ranks.device()};
}

at::Tensor one(const Communicator& ranks) { return torch::ones({1}, ranks.transport_device()); }

/// An all-reduce that rank 1 has not joined yet.
struct Unjoined {
  c10d::Work& work;
  at::Tensor tensor;
  at::Device gpu;
};

class Order : public ::testing::TestWithParam<RunMode> {
 protected:
  static Report on(const std::string& backend, const Body& body, int world_size = 2) {
    return run_ranks({.mode = GetParam(), .world_size = world_size, .backend = backend}, body);
  }

  // In these two, rank 1 joins a call only once the host of rank 0 has got past it. So the job
  // deadlocks exactly if that host is held.

  static bool first_call_holds_host(const Body& call) {
    const Report run = on("nccl", [&](const Communicator& world) {
      const Communicator hosts(another_group(world, "gloo").process_group(), at::kCPU);
      world.barrier();
      const Communicator ranks = another_group(world);
      if (ranks.rank() == 0) call(ranks);
      hosts.barrier();
      if (ranks.rank() == 1) call(ranks);
    });
    EXPECT_THAT(run, ::testing::AnyOf(Completed(), EndedIn(Outcome::kDeadlock)));
    return run.outcome == Outcome::kDeadlock;
  }

  static bool holds_host(const std::function<void(const Unjoined&)>& act,
                         const std::string& backend = "nccl", const char* variable = nullptr) {
    const Report run = on(backend, [&](const Communicator& world) {
      const Communicator hosts(another_group(world, "gloo").process_group(), at::kCPU);
      if (variable != nullptr) current_host().set_env(variable, "1");
      const Communicator ranks = another_group(world);
      ranks.barrier();  // Makes the communicator.
      const auto meet = [&] { hosts.barrier(); };
      if (ranks.rank() == 1) meet();
      Tensors tensors{one(ranks)};
      const auto work = ranks.process_group()->allreduce(tensors);
      if (ranks.rank() == 0) {
        act({*work, tensors[0], ranks.device()});
        meet();
      }
      work->wait();
      EXPECT_EQ(tensors[0].item<int>(), 2);
    });
    EXPECT_THAT(run, ::testing::AnyOf(CompletedWithoutFindings(), EndedIn(Outcome::kDeadlock)));
    return run.outcome == Outcome::kDeadlock;
  }
};

void do_nothing(const Communicator& /*ranks*/) {}
void wait(const Unjoined& call) { call.work.wait(); }

TEST_P(Order, N1NcclsWaitLetsTheHostGoOn) {
  EXPECT_FALSE(holds_host(wait));
  EXPECT_FALSE(holds_host([](const Unjoined& call) {
    EXPECT_TRUE(call.work.getFuture()->completed());
    call.work.getFuture()->wait();
    EXPECT_FALSE(call.work.isCompleted());
  }));
}

TEST_P(Order, N1ATimeoutOrBlockingModeHoldsTheHost) {
  EXPECT_TRUE(holds_host([](const Unjoined& call) { call.work.wait(1min); }));
  EXPECT_TRUE(holds_host(wait, "nccl", "TORCH_NCCL_BLOCKING_WAIT"));
}

TEST_P(Order, N1GloosWaitHoldsTheHostButItsFutureDoesNot) {
  EXPECT_TRUE(holds_host(wait, "gloo"));
  EXPECT_FALSE(holds_host([](const Unjoined& call) { call.work.getFuture(); }, "gloo"));
}

TEST_P(Order, N2BlockingCopiesWaitForWhatTheCurrentStreamWaitsFor) {
  const std::vector<std::function<void(at::Device)>> copies = {
      [](at::Device gpu) { torch::ones({1}, gpu).item(); },
      [](at::Device gpu) { torch::ones({1}, gpu).cpu(); },
      [](at::Device gpu) { torch::ones({1}).to(gpu); }};
  for (const auto& copy : copies) {
    EXPECT_FALSE(holds_host([&](const Unjoined& call) { copy(call.gpu); }));
    EXPECT_TRUE(holds_host([&](const Unjoined& call) {
      call.work.wait();
      copy(call.gpu);
    }));
  }
}

TEST_P(Order, N2ADeviceSynchronizeWaitsForEveryStream) {
  EXPECT_TRUE(holds_host([](const Unjoined& call) { torch::cuda::synchronize(call.gpu.index()); }));
  EXPECT_FALSE(holds_host([](const Unjoined& call) { current_stream(call.gpu).synchronize(); }));
}

TEST_P(Order, N3ANonBlockingCopyIsOnlyQueued) {
  EXPECT_FALSE(holds_host([](const Unjoined& call) {
    call.work.wait();
    torch::ones({1}, call.gpu).to(at::kCPU, at::kFloat, /*non_blocking=*/true);
    torch::ones({1}).pin_memory().to(call.gpu, at::kFloat, /*non_blocking=*/true);
  }));
}

TEST_P(Order, N3PinnedMemoryBelongsToTheCopyUntilASynchronize) {
  for (const bool upward : {false, true}) {
    const auto copy_and_change = [&](bool synchronizes) {
      return on("nccl", [&](const Communicator& ranks) {
        const at::Tensor pinned = torch::ones({1}).pin_memory();
        const at::Tensor gpu = one(ranks);
        (upward ? gpu : pinned).copy_(upward ? pinned : gpu, /*non_blocking=*/true);
        if (synchronizes) current_stream(ranks.device()).synchronize();
        pinned.add_(1);
      });
    };
    EXPECT_THAT(copy_and_change(false), HasFinding("unordered_access", HasSubstr("aten::copy_")));
    EXPECT_THAT(copy_and_change(true), CompletedWithoutFindings());
  }
}

TEST_P(Order, N4OnlySynchronizingWithAnEventHoldsTheHost) {
  const auto after_wait = [](const Unjoined& call) {
    call.work.wait();
    return event_on(current_stream(call.gpu));
  };
  EXPECT_TRUE(holds_host([&](const Unjoined& call) { after_wait(call).synchronize(); }));
  EXPECT_FALSE(holds_host([&](const Unjoined& call) {
    after_wait(call).block(side_stream(call.gpu));
    EXPECT_FALSE(after_wait(call).query());
  }));
  EXPECT_FALSE(holds_host([](const Unjoined& call) {
    const c10::Event before_wait = event_on(current_stream(call.gpu));
    call.work.wait();
    before_wait.synchronize();
  }));
}

TEST_P(Order, N5ATensorIsTheCollectivesUntilSomethingWaitsForIt) {
  const auto halve_after = [](const std::string& backend, const Body& between) {
    return on(backend, [&](const Communicator& ranks) {
      const at::Tensor tensor = one(ranks);
      PendingCollective sum =
          ranks.start_all_reduce(tensor, Communicator::Op::SUM, "", {"train.cc", 41});
      between(ranks);
      tensor.div_(2);
      sum.wait();
    });
  };
  const auto races = HasFinding(
      "unordered_access", AllOf(HasSubstr("aten::div_"), HasSubstr("all_reduce at train.cc:41")));
  const Body later_call = [](const Communicator& ranks) { ranks.all_reduce(one(ranks)); };
  const Body other_group = [&](const Communicator& ranks) { later_call(another_group(ranks)); };
  const Body whole_gpu = [](const Communicator& ranks) {
    torch::cuda::synchronize(ranks.device().index());
  };
  EXPECT_THAT(halve_after("nccl", do_nothing), races);
  EXPECT_THAT(halve_after("nccl", other_group), races);
  EXPECT_THAT(halve_after("nccl", later_call), CompletedWithoutFindings());
  const Body later_blocking_call = [](const Communicator& ranks) {
    Tensors tensors{one(ranks)};
    ranks.process_group()->allreduce(tensors, {.asyncOp = false});
  };
  EXPECT_THAT(halve_after("nccl", later_blocking_call), CompletedWithoutFindings());
  EXPECT_THAT(halve_after("nccl", whole_gpu), CompletedWithoutFindings());
  // Gloo runs two calls at a time.
  EXPECT_THAT(halve_after("gloo", later_call), races);
}

TEST_P(Order, N5AnInputMayBeReadButNotChanged) {
  const auto gather_and = [](void (*touch)(const at::Tensor&)) {
    return on("nccl", [&](const Communicator& ranks) {
      const at::Tensor own = one(ranks);
      PendingCollective all = ranks.start_all_gather(torch::zeros({2}, ranks.device()), own);
      touch(own);
      all.wait();
    });
  };
  EXPECT_THAT(gather_and([](const at::Tensor& own) { own.sum(); }), CompletedWithoutFindings());
  EXPECT_THAT(gather_and([](const at::Tensor& own) { own.zero_(); }),
              HasFinding("unordered_access", HasSubstr("may still be reading")));
}

enum class Swap { kSendFirst, kReceiveFirst, kInTurn, kBatched };

void swap_values(const Communicator& ranks, Swap how) {
  const auto& group = ranks.process_group();
  const int peer = 1 - ranks.rank();
  Tensors mine{one(ranks) + ranks.rank()};
  Tensors theirs{one(ranks)};
  const bool sends_first = how == Swap::kInTurn ? peer == 1 : how != Swap::kReceiveFirst;
  if (how == Swap::kBatched) group->startCoalescing(c10::kCUDA);
  const auto first = sends_first ? group->send(mine, peer, 0) : group->recv(theirs, peer, 0);
  const auto second = sends_first ? group->recv(theirs, peer, 0) : group->send(mine, peer, 0);
  if (how == Swap::kBatched) group->endCoalescing(c10::kCUDA)->wait();
  first->wait();
  second->wait();
  EXPECT_EQ(theirs[0].item<int>(), 1 + peer);
}

TEST_P(Order, N7UngroupedTransfersOfAPairRunInOrder) {
  const auto swap = [](const std::string& backend, Swap how) {
    return on(backend, [&](const Communicator& ranks) { swap_values(ranks, how); });
  };
  for (const Swap how : {Swap::kSendFirst, Swap::kReceiveFirst}) {
    EXPECT_THAT(swap("nccl", how), EndedIn(Outcome::kDeadlock, HasSubstr("startCoalescing")));
    EXPECT_THAT(swap("gloo", how), CompletedWithoutFindings());
  }
  EXPECT_THAT(swap("nccl", Swap::kInTurn), CompletedWithoutFindings());
  EXPECT_THAT(swap("nccl", Swap::kBatched), CompletedWithoutFindings());
}

void pass_one_on(const Communicator& ranks) {
  Tensors tensors{one(ranks)};
  const auto& group = ranks.process_group();
  (ranks.rank() == 0 ? group->send(tensors, 1, 0) : group->recv(tensors, 0, 0))->wait();
}

TEST_P(Order, N7APairsFirstTransferHoldsTheHost) {
  EXPECT_TRUE(first_call_holds_host(pass_one_on));
}

TEST_P(Order, N8OnlyTheClosingWorkOfABatchCounts) {
  const Report run = on("nccl", [](const Communicator& ranks) {
    const auto& group = ranks.process_group();
    Tensors tensors{one(ranks)};
    group->startCoalescing(c10::kCUDA);
    const auto inner = group->allreduce(tensors);
    const auto closing = group->endCoalescing(c10::kCUDA);
    inner->wait();
    tensors[0].div_(2);
    closing->wait();
  });
  EXPECT_THAT(run, HasFinding("unordered_access"));
}

TEST_P(Order, N8ABatchThatIsAGroupsFirstUseNeedsEveryMember) {
  const auto two_of_three_swap = [](bool used_before) {
    const Body body = [&](const Communicator& world) {
      const Communicator ranks = another_group(world);
      if (used_before) ranks.barrier();
      if (ranks.rank() < 2) swap_values(ranks, Swap::kBatched);
    };
    return on("nccl", body, 3);
  };
  EXPECT_THAT(two_of_three_swap(false), EndedIn(Outcome::kDeadlock, HasSubstr("the whole group")));
  EXPECT_THAT(two_of_three_swap(true), CompletedWithoutFindings());
}

TEST_P(Order, N9AllRanksLaunchOnTheirGroupsInOneOrder) {
  const auto two_sums = [](const std::string& backend, bool crossed) {
    return on(backend, [&](const Communicator& ranks) {
      std::vector groups{ranks, another_group(ranks)};
      for (const Communicator& group : groups) group.barrier();
      if (crossed && ranks.rank() == 1) std::swap(groups[0], groups[1]);
      const auto start = [](const Communicator& group) {
        return group.start_all_reduce(one(group));
      };
      PendingCollective first = start(groups[0]);
      PendingCollective second = start(groups[1]);
      first.wait();
      second.wait();
    });
  };
  EXPECT_THAT(two_sums("nccl", true), EndedIn(Outcome::kDeadlock, HasSubstr("group 1")));
  EXPECT_THAT(two_sums("nccl", false), CompletedWithoutFindings());
  EXPECT_THAT(two_sums("gloo", true), CompletedWithoutFindings());
}

TEST_P(Order, N10AGroupsFirstCollectiveHoldsTheHost) {
  const Body sum = [](const Communicator& ranks) { ranks.all_reduce(one(ranks)); };
  EXPECT_TRUE(first_call_holds_host(sum));
}

TEST_P(Order, N11OnlyAWaitOfTheHostLearnsThatAPeerHasDied) {
  const auto survivor_says = [](const std::string& backend, std::chrono::milliseconds timeout) {
    const Report run = on(backend, [&](const Communicator& ranks) {
      ranks.barrier();
      if (ranks.rank() == 1) {
        current_host().sleep_for(1s);
        raise_signal(SIGKILL);
      }
      Tensors tensors{one(ranks)};
      try {
        ranks.process_group()->allreduce(tensors)->wait(timeout);
        tensors[0].item();
        current_host().print("went on");
      } catch (const std::exception&) {
        current_host().print("handled");
      }
    });
    EXPECT_THAT(run, EndedIn(Outcome::kCrashed, AllOf(HasSubstr("rank 1"), HasSubstr("SIGKILL"))));
    return run.rank(0).output;
  };
  EXPECT_THAT(survivor_says("gloo", 0ms), HasSubstr("handled"));
  EXPECT_THAT(survivor_says("nccl", 1min), HasSubstr("handled"));
  EXPECT_EQ(survivor_says("nccl", 0ms), "");
}

TEST_P(Order, N12OnlyGlooHonoursTheTimeoutOfACall) {
  const Body rank_1_is_late = [](const Communicator& ranks) {
    ranks.barrier();
    if (ranks.rank() == 1) current_host().sleep_for(1min);
    Tensors tensors{one(ranks)};
    ranks.process_group()->allreduce(tensors, {.timeout = 10s})->wait();
    tensors[0].item();
  };
  EXPECT_THAT(on("gloo", rank_1_is_late), EndedIn(Outcome::kDeadlock));
  EXPECT_THAT(on("nccl", rank_1_is_late), CompletedWithoutFindings());
}

TEST_P(Order, N12NcclCountsItsTimeoutFromTheStartOfACall) {
  const Report run = on("nccl", [](const Communicator& ranks) {
    ranks.barrier();
    if (ranks.rank() == 1) current_host().sleep_for(11min);
    PendingCollective sum = ranks.start_all_reduce(one(ranks));
    if (ranks.rank() == 0) current_host().sleep_for(9min);
    sum.wait();
    torch::cuda::synchronize(ranks.device().index());
  });
  EXPECT_THAT(run, EndedIn(Outcome::kDeadlock));
}

TEST_P(Order, N13AViewWithGapsIsNamed) {
  const Report run = on("gloo", [](const Communicator& ranks) {
    ranks.all_reduce(torch::ones({2, 2}).select(1, 0));
  });
  EXPECT_THAT(run, HasFinding("strided_collective", HasSubstr("sizes [2] have strides [2]")));
}

TEST_P(Order, N22GloosFlatReduceScatterEndsOnlyInsideWait) {
  const Report run = on("gloo", [](const Communicator& ranks) {
    const at::Tensor own = one(ranks);
    PendingCollective part = ranks.start_reduce_scatter(own, torch::ones({2}));
    ranks.barrier();
    own.item();
    part.wait();
  });
  EXPECT_THAT(run, HasFinding("unordered_access", HasSubstr("reduce_scatter")));
}

TEST_P(Order, AProcessThatEndsWithACallPendingIsNamed) {
  for (const std::string backend : {"gloo", "nccl"}) {
    const Report run = on(backend, [](const Communicator& ranks) {
      PendingCollective sum =
          ranks.start_all_reduce(one(ranks), Communicator::Op::SUM, "", {"train.cc", 41});
      if (ranks.rank() == 0) sum.wait();
    });
    EXPECT_THAT(run, AllOf(Completed(),
                           HasFinding("pending_at_exit", HasSubstr("all_reduce at train.cc:41"))));
    ASSERT_EQ(run.findings.size(), 1);
    EXPECT_EQ(run.findings[0].ranks, std::vector{1});
  }
}

TEST_P(Order, ABackwardPassThatMeetsAForwardPassIsNamed) {
  const Report run = on("nccl", [](const Communicator& ranks) {
    const auto sum = [&](const at::Tensor& tensor) {
      Tensors tensors{tensor.detach().clone()};
      ranks.process_group()->allreduce(tensors)->wait();
    };
    const at::Tensor weight = one(ranks).requires_grad_();
    weight.register_hook(sum);
    if (ranks.rank() == 0) weight.sum().backward();
    sum(weight);
    if (ranks.rank() == 1) sum(weight);
  });
  EXPECT_THAT(run, HasFinding("passes_differ", HasSubstr("the backward pass of rank 0")));
}

INSTANTIATE_TEST_SUITE_P(Modes, Order, ::testing::Values(RunMode::kSim, RunMode::kProcess),
                         [](const auto& info) { return std::string(to_string(info.param)); });

}  // namespace
}  // namespace lockstep::test::order_rules
