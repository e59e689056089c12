// The real host, in real programs, with no harness between them and the machine.

#include <regex>
#include <sstream>

#include <gmock/gmock.h>

#include "lockstep/tools/local_launch.h"

namespace lockstep {
namespace {

using ::testing::AllOf;
using ::testing::ContainsRegex;
using ::testing::HasSubstr;
using ::testing::Not;

// It returns only when every process that the command has started is gone, since cat waits for
// them.
std::string output_of(const std::string& command) {
  std::ostringstream out;
  tools::launch_locally(
      {.processes = {{}}},
      {"sh", "-c", "unset OMP_NUM_THREADS; { " + command + "; echo status $?; } 2>&1 | cat"}, out);
  return out.str();
}

const std::string kMishaps = "framework/host/mishaps ";

TEST(RealHost, RanksDivideTheCoresUnlessTheyAreTold) {
  for (const char* strategy : {"ddp", "ddp_spawn"}) {
    const std::string output = output_of(kMishaps + "none " + strategy);
    std::smatch first;
    ASSERT_TRUE(std::regex_search(output, first, std::regex("began with (\\d+)"))) << output;
    const std::string share = " has " + std::to_string(std::max(std::stoi(first[1]) / 2, 1)) + " ";
    EXPECT_THAT(output,
                AllOf(HasSubstr("0" + share), HasSubstr("1" + share), HasSubstr("status 0")));
  }
  EXPECT_THAT(output_of("MKL_DYNAMIC=false OMP_NUM_THREADS=3 " + kMishaps + "none ddp"),
              AllOf(HasSubstr("0 has 3 "), HasSubstr("1 has 3 ")));
}

TEST(RealHost, WhenOneOfTwoProcessesDiesTheOtherEndsAndNamesIt) {
  EXPECT_THAT(output_of(kMishaps + "'kill 1' ddp"),
              AllOf(ContainsRegex("rank 1 .process [0-9]+. was killed by signal 9"),
                    HasSubstr("status 1")));
  EXPECT_THAT(output_of(kMishaps + "'kill 0' ddp"),
              ContainsRegex("local rank 0 .process [0-9]+. died; ending this rank"));
  EXPECT_THAT(output_of(kMishaps + "'kill 1' ddp_spawn"),
              AllOf(HasSubstr("Rank 1 failed: It was killed by signal 9"), HasSubstr("status 1")));
}

TEST(RealHost, AnExceptionIsPrintedWithItsRank) {
  EXPECT_THAT(output_of(kMishaps + "throw ddp"),
              AllOf(HasSubstr("rank 1 failed: Out of luck."), Not(HasSubstr("a collective"))));
}

TEST(RealHost, ARankThatOutlivesTheOthersIsNotWarnedOfATimeout) {
  EXPECT_THAT(output_of(kMishaps + "outlive ddp"),
              AllOf(HasSubstr("status 0"), Not(HasSubstr("a collective"))));
}

TEST(RealHost, ASecondSpawnedCallOnTwoNodesWaitsForTheFirstToGiveUpItsPort) {
  const std::string node = " " + kMishaps + "linger ddp_spawn 2>&1";
  EXPECT_THAT(output_of("NODE_RANK=0" + node + " | sed 's/^/0: /' & NODE_RANK=1" + node +
                        " | sed 's/^/1: /'; wait"),
              AllOf(HasSubstr("0: predicted 8"), HasSubstr("1: predicted 8")));
}

}  // namespace
}  // namespace lockstep
