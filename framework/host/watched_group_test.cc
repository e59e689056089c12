// What the real host does around NCCL, with a backend that runs ahead of its work as NCCL does.

#include "lockstep/framework/host/internal/watched_group.h"

#include <unistd.h>

#include <random>

#include <torch/csrc/distributed/c10d/HashStore.hpp>

#include "lockstep/testing/internal/support.h"

namespace lockstep::test {
namespace {

using lockstep::internal::BackendCloser;
using lockstep::internal::CallLog;
using lockstep::internal::TimeoutReporter;
using Result = c10::intrusive_ptr<c10::ivalue::Future>;

struct FakeGpu {
  void end(size_t call, c10d::WorkResult result = c10d::WorkResult::SUCCESS) {
    results.at(call)->markCompleted(static_cast<int64_t>(result));
  }

  bool connects = true;
  std::vector<Result> results;
  std::vector<std::string> endings;
};

class FakeNccl final : public c10d::Backend {
 public:
  explicit FakeNccl(FakeGpu& gpu) : c10d::Backend(0, 2), gpu_(gpu) {}

  const std::string getBackendName() const override { return "nccl"; }
  c10::intrusive_ptr<c10d::Work> allreduce(std::vector<at::Tensor>& /*tensors*/,
                                           const c10d::AllreduceOptions& /*options*/) override {
    while (!gpu_.connects) ::pause();
    const auto work = c10::make_intrusive<Queued>();
    gpu_.results.push_back(work->getFutureResult());
    return work;
  }
  void startCoalescing() override {}
  c10::intrusive_ptr<c10d::Work> endCoalescing() override {
    std::vector<at::Tensor> none;
    return allreduce(none, {});
  }
  void shutdown() override { gpu_.endings.emplace_back("shutdown"); }
  void abort() override { gpu_.endings.emplace_back("abort"); }

 private:
  struct Queued : c10d::Work {
    Result getFutureResult() override { return outcome; }
    Result outcome = c10::make_intrusive<c10::ivalue::Future>(c10::AnyEnumType::get());
  };

  FakeGpu& gpu_;
};

struct FakeRank {
  explicit FakeRank(std::chrono::milliseconds timeout = 1h)
      : reporter(std::make_shared<TimeoutReporter>(*store, 0, 2, timeout)),
        group(make_watched_group(
            std::make_shared<BackendCloser>(c10::make_intrusive<FakeNccl>(gpu), reporter), store,
            /*is_subgroup=*/false)) {}

  void all_reduce(std::string_view purpose = {}) const {
    const ScopedLabel label(purpose, CallSite("src/train.cc", 41));
    std::vector<at::Tensor> tensors{at::ones({1})};
    group->allreduce(tensors);
  }

  FakeGpu gpu;
  c10::intrusive_ptr<c10d::Store> store = c10::make_intrusive<c10d::HashStore>();
  std::shared_ptr<TimeoutReporter> reporter;
  ProcessGroupPtr group;
};

TEST(WatchedGroup, ARankThatHasRunAheadIsShownInItsOldestUnfinishedCall) {
  FakeRank rank(2s);
  rank.all_reduce("first");
  rank.gpu.end(0);
  rank.all_reduce("stuck");
  rank.all_reduce("behind it");
  EXPECT_EQ(rank.store->get_to_str("positions"),
            "0 reached all_reduce #2 (stuck) at train.cc:41\n");
}

TEST(WatchedGroup, OfABatchOnlyTheClosingCallMustEnd) {
  FakeRank rank;
  rank.group->startCoalescing(at::kCPU);
  rank.all_reduce();
  rank.group->endCoalescing(at::kCPU);
  EXPECT_TRUE(rank.reporter->calls().standing().unfinished);
  rank.gpu.end(1);
  EXPECT_FALSE(rank.reporter->calls().standing().unfinished);
}

TEST(WatchedGroup, ACommunicatorThatIsNeverMadeEndsTheRankWithTheCause) {
  const auto connect = [] {
    FakeRank rank(200ms);
    rank.gpu.connects = false;
    rank.all_reduce("gradients");
  };
  EXPECT_EXIT(connect(), ExitedWithCode(1),
              "gives up in all_reduce #1 .gradients. at train.cc:41.*0.2 s.*NCCL_SOCKET_IFNAME");
}

TEST(WatchedGroup, ShutsDownAfterSuccessAndAbortsAfterAFailure) {
  const auto ending = [](const std::function<void(FakeRank&)>& end) {
    FakeRank rank(100ms);
    end(rank);
    rank.group.reset();
    return rank.gpu.endings;
  };
  EXPECT_THAT(ending([](FakeRank& rank) { rank.all_reduce(); }), ElementsAre("shutdown"));
  EXPECT_THAT(ending([](FakeRank& rank) { rank.reporter->note_failure(); }), ElementsAre("abort"));
  EXPECT_THAT(ending([](FakeRank& rank) {
                const auto fail = [&] {
                  const ProcessGroupPtr local = std::move(rank.group);
                  throw Error("No.");
                };
                EXPECT_THROW(fail(), Error);
              }),
              ElementsAre("abort"));
  // The program has handled its failure, and gone on.
  EXPECT_THAT(ending([](FakeRank& rank) {
                rank.reporter->note_failure();
                rank.all_reduce();
              }),
              ElementsAre("shutdown"));
}

TEST(WatchedGroup, LeavesABackendAloneThatTheProgramStillHolds) {
  FakeRank rank;
  const auto kept = rank.group->getDefaultBackend();
  rank.group.reset();
  EXPECT_THAT(rank.gpu.endings, IsEmpty());
}

TEST(WatchedGroup, AGpuIsStuckUntilItsCallsHaveSucceeded) {
  FakeRank rank(50ms);
  rank.all_reduce();
  EXPECT_FALSE(rank.reporter->await_nccl());
  rank.gpu.end(0);
  EXPECT_TRUE(rank.reporter->await_nccl());
  rank.all_reduce();
  rank.gpu.end(1, c10d::WorkResult::TIMEOUT);
  EXPECT_FALSE(rank.reporter->await_nccl());
}

TEST(CallLog, StandsAtTheOldestCallThatNeitherItNorALaterOneOfItsQueueHasEnded) {
  const std::array<int, 2> queues{};
  for (unsigned seed = 0; seed < 50; ++seed) {
    std::mt19937 random(seed);
    std::vector<const void*> queue_of;
    std::vector<bool> ended;
    CallLog log;
    for (int turn = 0; turn < 30; ++turn) {
      if (ended.empty() || random() % 3 == 0) {
        const size_t choice = random() % 3;
        queue_of.push_back(choice < 2 ? &queues.at(choice) : nullptr);
        ended.push_back(false);
        log.queued(log.start({.queue = queue_of.back()}),
                   [&ended, i = ended.size() - 1]() -> bool { return ended[i]; });
      } else {
        ended[random() % ended.size()] = true;
      }
      const auto is_over = [&](size_t call) {
        bool over = ended[call];
        for (size_t later = call; later < ended.size() && queue_of[call] != nullptr; ++later)
          over |= ended[later] && queue_of[later] == queue_of[call];
        return over;
      };
      size_t oldest = 0;
      while (oldest < ended.size() && is_over(oldest)) ++oldest;
      const CallLog::Standing standing = log.standing();
      ASSERT_EQ(standing.unfinished, oldest < ended.size()) << "seed " << seed;
      ASSERT_EQ(standing.call.id, std::min(oldest + 1, ended.size())) << "seed " << seed;
    }
  }
}

}  // namespace
}  // namespace lockstep::test
