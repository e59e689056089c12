// The judge alone, on records that no thread or process stands behind.

#include "lockstep/mocks/internal/judge/judge.h"

#include <gmock/gmock.h>

namespace lockstep::test::internal {
namespace {

TEST(Judge, ReachesAVerdictFromEventsAlone) {
  const Cluster cluster{.nodes = {{"node0", 0}}};
  Judge judge(cluster, {});
  ProcessRecord zero{.index = 0};
  ProcessRecord one{.index = 1};
  const auto meeting = judge.rendezvous.join({&zero, {.rank = 0, .world_size = 2}});
  EXPECT_THAT(judge.verdict({&zero, &one}, false).message, ::testing::HasSubstr("missing  rank 1"));
  judge.rendezvous.join({&one, {.rank = 1, .world_size = 2}});
  const auto post = [&](int rank, int64_t length) {
    const CallSummary call{
        .operation = Operation::kAllReduce, .dtype = at::kFloat, .shape = {length}};
    return meeting->group->post(std::make_shared<Request>(Request{call, rank})).has_value();
  };
  EXPECT_THAT((std::array{post(0, 2), post(0, 2), post(1, 2), post(1, 3)}),
              ::testing::ElementsAre(false, false, true, false));
  judge.blame(one);  // Too late to be the cause.
  EXPECT_THAT(judge.verdict({&zero, &one}, false).message,
              ::testing::HasSubstr("disagree on the shape of all_reduce #2"));
}

}  // namespace
}  // namespace lockstep::test::internal
