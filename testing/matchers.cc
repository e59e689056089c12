#include "lockstep/testing/matchers.h"

#include <algorithm>

namespace lockstep::test {
namespace {

using ::testing::AllOf;
using ::testing::Field;
using ::testing::Matcher;

MATCHER(ReplicasAreEqual, negation ? "has replicas that differ" : "has equal replicas") {
  for (const RankReport& rank : arg.ranks) {
    if (rank.weights_digest.empty() || rank.weights_digest != arg.ranks.front().weights_digest) {
      *result_listener << "where rank " << rank.rank
                       << (rank.weights_digest.empty() ? " did not finish fit" : " differs");
      return false;
    }
  }
  return !arg.ranks.empty();
}

}  // namespace

Matcher<const Report&> Completed() {
  return Field("outcome", &Report::outcome, Outcome::kCompleted);
}

Matcher<const Report&> EndedIn(Outcome outcome, const Matcher<const std::string&>& message) {
  return AllOf(Field("outcome", &Report::outcome, outcome),
               Field("message", &Report::message, message));
}

Matcher<const Report&> HasFinding(const std::string& code,
                                  const Matcher<const std::string&>& message) {
  return Field("findings", &Report::findings,
               ::testing::Contains(AllOf(Field("code", &Finding::code, code),
                                         Field("message", &Finding::message, message))));
}

Matcher<const Report&> HasEqualReplicas() { return ReplicasAreEqual(); }

Matcher<const RankReport&> UsedOnlyGpu(int physical_gpu) {
  return Field("gpus_touched", &RankReport::gpus_touched, ::testing::ElementsAre(physical_gpu));
}

}  // namespace lockstep::test
