#include <sys/prctl.h>
#include <sys/wait.h>

#include <csignal>
#include <random>

#include <gtest/gtest-spi.h>

#include "lockstep/testing/internal/support.h"

namespace lockstep::test {
namespace {

namespace fs = std::filesystem;
using c10::IValue;

IValue sum(const Communicator& ranks, const IValue& own) {
  ranks.all_reduce(own.toTensor());
  return own;
}

IValue process_id(const Communicator& /*ranks*/, const IValue& /*none*/) { return ::getpid(); }

TEST(Pool, MapsAFunctionOverRanksWithTheSameWorkers) {
  Pool pool({.world_size = 3});
  const PoolResult before = pool.map(process_id);
  const PoolResult result =
      pool.map(sum, {at::tensor({1, 2}), at::tensor({10, 20}), at::tensor({100, 200})});
  ASSERT_THAT(result, Completed());
  ASSERT_THAT(result.values, SizeIs(3));
  for (const IValue& value : result.values)
    EXPECT_TRUE(value.toTensor().equal(at::tensor({111, 222})));
  // Other runs go on beside a pool.
  EXPECT_THAT(run_ranks({}, [](const Communicator& ranks) { ranks.barrier(); }), Completed());
  EXPECT_EQ(pool.map(process_id).values, before.values);
  EXPECT_THAT([&] { pool.map(sum, {1}); }, Refuses("3 ranks", "1 arguments"));
}

TEST(Pool, NoStateLeaksIntoTheNextTask) {
  Pool pool({.backend = "nccl"});
  const auto look_and_spoil = [](const Communicator& ranks, const IValue& /*none*/) -> IValue {
    EXPECT_EQ(std::getenv("LEFT"), nullptr);
    EXPECT_EQ(at::ones({1}).scalar_type(), at::kFloat);
    EXPECT_EQ(at::ones({1}, at::kCUDA).device(), ranks.device());
    EXPECT_TRUE(at::GradMode::is_enabled());
    EXPECT_THAT(current_host().files().list("."), IsEmpty());
    const double drawn = (at::rand({1}) + at::rand({1}, ranks.device()).cpu()).item<double>();
    std::cout << "once";
    ranks.barrier();
    ::setenv("LEFT", "behind", 1);
    torch::set_default_dtype(caffe2::TypeMeta::Make<double>());
    at::GradMode::set_enabled(false);
    c10::impl::getDeviceGuardImpl(at::kCUDA)->setDevice(
        {at::kCUDA, ranks.rank() == 0 ? c10::DeviceIndex{1} : c10::DeviceIndex{0}});
    current_host().files().write("left", "behind");
    return drawn;
  };
  const PoolResult first = pool.map(look_and_spoil);
  const PoolResult second = pool.map(look_and_spoil);
  ASSERT_THAT(second, Completed());
  EXPECT_EQ(second.values, first.values);
  EXPECT_NE(second.values[0], second.values[1]);
  EXPECT_EQ(second.rank(1).output, "once");
  EXPECT_EQ(pool.starts(), 1);
}

TEST(Pool, AFailedAssertionFailsTheTestEvenIfTheWorkerThenDies) {
  Pool pool;
  EXPECT_NONFATAL_FAILURE(pool.run([](const Communicator& ranks) { EXPECT_EQ(ranks.rank(), 0); }),
                          "On rank 1");
  const auto fail_and_die = [](const Communicator& ranks) {
    EXPECT_EQ(ranks.rank(), 1);
    std::abort();
  };
  EXPECT_NONFATAL_FAILURE(pool.run(fail_and_die), "On rank 0");
}

TEST(Pool, TheWatchdogEndsAWorkerThatIsBlockedForReal) {
  Pool pool({.world_size = 1, .watchdog = 2s});
  EXPECT_THAT(pool.run([](const Communicator&) { ::pause(); }),
              EndedIn(Outcome::kCrashed, Says("watchdog")));
  EXPECT_THAT(pool.map(process_id), Completed());
}

struct Mishap {
  void (*body)(const Communicator&);
  Outcome outcome;
  const char* says;
};

const std::vector<Mishap> kMishaps = {
    {[](const Communicator& ranks) {
       if (ranks.rank() == 1) ::raise(SIGKILL);
     },
     Outcome::kCrashed, "rank 1: It was killed by SIGKILL"},
    {[](const Communicator& ranks) {
       if (ranks.rank() == 1) throw Error("Out of luck.");
     },
     Outcome::kCrashed, "rank 1: Out of luck"},
    {[](const Communicator& ranks) {
       if (ranks.rank() == 0) std::exit(0);
     },
     Outcome::kCrashed, "exited in the middle"},
    {[](const Communicator& ranks) {
       if (ranks.rank() == 0) ranks.barrier();
     },
     Outcome::kDeadlock, "rank 1  finished"},
    {[](const Communicator& ranks) {
       std::vector<at::Tensor> never_awaited{at::ones({1})};
       if (ranks.rank() == 0) ranks.process_group()->allreduce(never_awaited);
     },
     Outcome::kDeadlock, "all_reduce"},
    {[](const Communicator& ranks) { ranks.all_reduce(at::ones({1 + ranks.rank()})); },
     Outcome::kCollectiveMismatch, "shape"},
};

auto count_entries(const fs::path& folder) {
  return std::distance(fs::directory_iterator(folder), {});
}

TEST(Pool, AThousandTasksWithCrashesAndHangsLeaveNothingBehind) {
  ::prctl(PR_SET_CHILD_SUBREAPER, 1);  // An orphan would then show as a child of this process.
  const ScratchFolder temporary;
  const std::string usual = fs::temp_directory_path();
  ::setenv("TMPDIR", temporary.path().c_str(), 1);
  const auto descriptors = count_entries("/proc/self/fd");
  {
    Pool pool;
    std::mt19937_64 random(0);
    int mishaps = 0;
    for (int task = 0; task < 1000; ++task) {
      if (random() % 25 == 0) {
        const Mishap& mishap = kMishaps[mishaps++ % kMishaps.size()];
        ASSERT_THAT(pool.run(mishap.body), EndedIn(mishap.outcome, HasSubstr(mishap.says)));
        continue;
      }
      const PoolResult result = pool.map(sum, {at::tensor(task), at::tensor(1)});
      ASSERT_THAT(result, Completed());
      ASSERT_EQ(result.values[1].toTensor().item<int>(), task + 1);
    }
    EXPECT_GE(mishaps, 30);
    EXPECT_EQ(pool.starts(), mishaps + 1);
  }
  ::setenv("TMPDIR", usual.c_str(), 1);
  // A port is held by a descriptor, of this process or of a child.
  EXPECT_EQ(::waitpid(-1, nullptr, WNOHANG), -1);
  EXPECT_EQ(count_entries("/proc/self/fd"), descriptors);
  EXPECT_EQ(count_entries(temporary.path()), 0);
}

}  // namespace
}  // namespace lockstep::test
