#include "lockstep/tools/local_launch.h"

#include <sstream>

#include <gmock/gmock.h>

#include "lockstep/framework/errors.h"
#include "lockstep/scenarios/scenario.h"

namespace lockstep::tools {
namespace {

using namespace ::testing;

const std::string kTwoSlurmNodes =
    "cluster: {nodes: 'gpu-[01-02]'}\nlauncher: {kind: slurm, options: -N2 --ntasks-per-node=1}";

std::pair<bool, std::string> launch(const std::string& scenario,
                                    const std::vector<std::string>& program) {
  std::ostringstream out;
  const bool succeeded =
      launch_locally(test::launch_of(test::parse_scenario(scenario)), program, out);
  return {succeeded, out.str()};
}

TEST(Launch, GivesEachProcessItsVariablesAndPrefixesItsLines) {
  ::setenv("LOCAL_RANK", "of a real launcher", 1);
  const auto result = launch(
      kTwoSlurmNodes,
      {"sh", "-c", R"(echo "$SLURMD_NODENAME $MASTER_ADDR <$LOCAL_RANK>"; printf %s "$0" >&2)",
       "$(a; b) 'c'"});
  ::unsetenv("LOCAL_RANK");
  EXPECT_THAT(result, Pair(true, AllOf(HasSubstr("[rank 0] gpu-01 127.0.0.1 <>\n"),
                                       HasSubstr("[rank 1] gpu-02 127.0.0.1 <>\n"),
                                       HasSubstr("[rank 1] $(a; b) 'c'\n"),
                                       HasSubstr("rank 1  exited with status 0\n"))));
}

TEST(Launch, EndsTheOthersAfterAFailureAndSaysHowEachEnded) {
  EXPECT_THAT(
      launch("launcher: {kind: torchrun, options: --nproc-per-node=3}",
             {"sh", "-c", "case $RANK in 0) sleep 600;; 1) exit 3;; 2) kill -TERM $$;; esac"}),
      Pair(false,
           AllOf(HasSubstr("rank 0  was still running"), HasSubstr("rank 1  exited with status 3"),
                 HasSubstr("rank 2  was killed by SIGTERM"))));
}

TEST(Launch, LosesNoLineOfMuchOutput) {
  const std::string output = launch("{}", {"seq", "100000"}).second;
  EXPECT_EQ(std::ranges::count(output, '['), 100000);
  EXPECT_THAT(output, HasSubstr("[process 0] 100000\n"));
}

TEST(Launch, RanksOnMadeUpNodesMeetOnLoopback) {
  for (const std::string& scenario :
       {kTwoSlurmNodes,
        std::string(
            "cluster: {nodes: 2}\nlauncher: {kind: torchrun, options: --nproc-per-node=1}")}) {
    EXPECT_THAT(launch(scenario, {"examples/classifier", "1"}),
                Pair(true, HasSubstr("[rank 0] Test accuracy on 2 ranks")));
  }
}

TEST(Launch, AnLsfRankFileNamesOnlyThisMachine) {
  const auto result =
      launch("cluster: {nodes: 2}\nlauncher: {kind: lsf}",
             {"sh", "-c", R"sh(sed "s/^$(uname -n)$/own/" "$LSB_DJOB_RANKFILE" | xargs)sh"});
  EXPECT_THAT(result.second, AllOf(HasSubstr("[rank 0] localhost own 127.0.1.1\n"),
                                   HasSubstr("[rank 1] localhost 127.0.0.1 own\n")));
}

TEST(Launch, RefusesAMissingProgramAndTooManyProcesses) {
  EXPECT_THAT([] { launch("{}", {"./absent"}); },
              ThrowsMessage<IoError>(HasSubstr("Cannot start ./absent: No such file")));
  EXPECT_THAT([] { launch("cluster: {nodes: 300}", {"true"}); },
              ThrowsMessage<MisconfigurationError>(HasSubstr("300 processes")));
}

}  // namespace
}  // namespace lockstep::tools
