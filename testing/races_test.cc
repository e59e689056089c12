// Mistakes of overlap that pass by luck on a real GPU, each beside the program that is right.

#include <fmt/format.h>
#include <torch/torch.h>

#include "lockstep/testing/internal/streams.h"
#include "lockstep/testing/ranks.h"

namespace lockstep::test::races {
namespace {

using ::testing::AllOf;
using ::testing::ContainsRegex;
using ::testing::HasSubstr;

Report on_gpus(const std::function<void(const Communicator&)>& body, uint64_t seed = 0) {
  return run_ranks({.mode = RunMode::kSim, .backend = "nccl", .seed = seed}, body);
}

std::string place(int line) { return fmt::format("races_test.cc:{}", line); }

TEST(Races, ATensorChangedBeforeWaitIsNamedWithBothPlacesUnderEverySeed) {
  constexpr int kFirstLine = __LINE__ + 3;
  const auto halves_too_early = [](const Communicator& ranks) {
    std::vector tensors{torch::full({1}, 2.0 + 4 * ranks.rank(), ranks.device())};
    const auto pending = ranks.process_group()->allreduce(tensors);
    tensors[0] /= 2;
    ranks.barrier();
  };
  for (uint64_t seed = 0; seed < 8; ++seed) {
    const Report run = on_gpus(halves_too_early, seed);
    EXPECT_THAT(run, HasFinding("unordered_access",
                                AllOf(HasSubstr("all_reduce at " + place(kFirstLine)),
                                      HasSubstr("aten::div_ at " + place(kFirstLine + 1)))));
    ASSERT_EQ(run.findings.size(), 1);
    EXPECT_EQ(run.findings[0].ranks, (std::vector{0, 1}));
  }
}

TEST(Races, OtherPartsOfABufferAreFreeWhileOneIsReduced) {
  const auto fill = [](int64_t start) {
    return on_gpus([&](const Communicator& ranks) {
      const at::Tensor bucket = torch::ones({8}, ranks.device());
      PendingCollective sum = ranks.start_all_reduce(bucket.narrow(0, 0, 4));
      bucket.narrow(0, start, 4).fill_(5);
      sum.wait();
    });
  };
  EXPECT_THAT(fill(4), CompletedWithoutFindings());
  EXPECT_THAT(fill(3), HasFinding("unordered_access"));
}

TEST(Races, WaitOrdersOnlyTheStreamThatIsCurrent) {
  const Report run = on_gpus([](const Communicator& ranks) {
    const at::Tensor tensor = torch::ones({1}, ranks.device());
    PendingCollective sum = ranks.start_all_reduce(tensor);
    {
      const c10::StreamGuard side(side_stream(ranks.device()));
      sum.wait();
    }
    tensor.div_(2);
  });
  EXPECT_THAT(run, HasFinding("unordered_access", HasSubstr("on the stream that uses the tensor")));
}

TEST(Races, ACopyToTheHostThatIsReadAtOnceIsNamed) {
  const auto download = [](bool synchronizes) {
    return on_gpus([&](const Communicator& ranks) {
      const at::Tensor arriving =
          torch::full({1}, 7.0, ranks.device()).to(at::kCPU, at::kFloat, /*non_blocking=*/true);
      if (synchronizes) event_on(current_stream(ranks.device())).synchronize();
      EXPECT_EQ(arriving.item<float>(), 7);
    });
  };
  EXPECT_THAT(download(false),
              HasFinding("unordered_access", HasSubstr("Synchronize with the copy")));
  EXPECT_THAT(download(true), CompletedWithoutFindings());
}

struct Prefetch {
  bool waits = true;
  bool records = true;
};

Report prefetch(Prefetch how) {
  return on_gpus([&](const Communicator& ranks) {
    const c10::Stream main = current_stream(ranks.device());
    const c10::Stream side = side_stream(ranks.device());
    const auto upload = [&](int value) {
      const c10::StreamGuard guard(side);
      return torch::full({4}, value).pin_memory().to(ranks.device(), /*non_blocking=*/true);
    };
    const at::Tensor total = torch::zeros({4}, ranks.device());
    at::Tensor next = upload(1);
    for (int step = 1; step <= 4; ++step) {
      if (how.waits) event_on(side).block(main);
      const at::Tensor batch = next;
      if (how.records) batch.record_stream(main);
      next = upload(step + 1);
      total.add_(batch);
    }
    EXPECT_EQ(total[0].item<int>(), 10);
  });
}

TEST(Races, PrefetchingOnASideStreamIsNoRace) {
  EXPECT_THAT(prefetch({}), CompletedWithoutFindings());
}

TEST(Races, TwoStreamsWithNoEventAreNamedWithBothPlaces) {
  EXPECT_THAT(
      prefetch({.waits = false}),
      HasFinding("unordered_access",
                 ContainsRegex("aten::add_ at races_test.cc:[0-9]+ reads memory that "
                               "aten::copy_ at races_test.cc:[0-9]+ may still be writing")));
}

TEST(Races, MemoryThatIsReusedWhileAnotherStreamNeedsItIsNamed) {
  EXPECT_THAT(prefetch({.records = false}),
              HasFinding("unordered_access", HasSubstr("Call record_stream")));
}

TEST(Races, ACollectiveKeepsItsTensorsFromTheAllocator) {
  const Report run = on_gpus([](const Communicator& ranks) {
    PendingCollective sum = ranks.start_all_reduce(torch::ones({4}, ranks.device()));
    torch::zeros({4}, ranks.device());
    sum.wait();
  });
  EXPECT_THAT(run, CompletedWithoutFindings());
}

TEST(Races, PollingUntilACallIsCompleteOrdersIt) {
  for (const std::string backend : {"gloo", "nccl"}) {
    const Report run = run_ranks({.backend = backend}, [](const Communicator& ranks) {
      std::vector tensors{torch::ones({1}, ranks.device())};
      const auto work = ranks.process_group()->allreduce(tensors);
      while (!work->isCompleted()) {
      }
      EXPECT_EQ(tensors[0].item<int>(), 2);
    });
    EXPECT_THAT(run, CompletedWithoutFindings());
  }
}

TEST(Races, ACallbackOfAFutureComesAfterTheCollective) {
  for (const std::string backend : {"gloo", "nccl"}) {
    const Report run = run_ranks({.backend = backend}, [](const Communicator& ranks) {
      std::vector tensors{torch::full({1}, 2.0 + 4 * ranks.rank(), ranks.device())};
      const auto mean = ranks.process_group()->allreduce(tensors)->getFuture()->then(
          [](c10::ivalue::Future& sum) { return sum.value().toTensorVector()[0].div_(2); },
          c10::TensorType::get());
      mean->wait();
      EXPECT_EQ(tensors[0].item<int>(), 4);
    });
    EXPECT_THAT(run, CompletedWithoutFindings());
  }
}

TEST(Races, BackwardFollowsTheStreamsOfTheForwardPass) {
  const Report run = on_gpus([](const Communicator& ranks) {
    const at::Tensor weight = torch::ones({4}, ranks.device()).requires_grad_();
    const c10::Stream main = current_stream(ranks.device());
    const c10::Stream side = side_stream(ranks.device());
    at::Tensor branch;
    {
      const c10::StreamGuard guard(side);
      branch = weight * 3;
    }
    event_on(side).block(main);
    branch.record_stream(main);
    (branch * 2).sum().backward();
    EXPECT_EQ(weight.grad()[0].item<int>(), 6);
  });
  EXPECT_THAT(run, CompletedWithoutFindings());
}

}  // namespace
}  // namespace lockstep::test::races
