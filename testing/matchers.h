// GoogleMock matchers for a Report and its ranks. A failure prints the table of ranks, the seed and
// the diagnosis.
//
//   EXPECT_THAT(run, Completed());
//   EXPECT_THAT(run, EndedIn(Outcome::kDeadlock, HasSubstr("ran out after 3 batches")));
//   EXPECT_THAT(run.rank(1), UsedOnlyGpu(3));
#pragma once

#include <string>

#include <gmock/gmock.h>

#include "lockstep/mocks/report/report.h"

namespace lockstep::test {

::testing::Matcher<const Report&> Completed();

/// The outcome is this one, and the diagnosis matches `message`.
::testing::Matcher<const Report&> EndedIn(
    Outcome outcome, const ::testing::Matcher<const std::string&>& message = ::testing::_);

::testing::Matcher<const Report&> HasFinding(
    const std::string& code, const ::testing::Matcher<const std::string&>& message = ::testing::_);

/// Every rank finished `fit` with the same parameters, bit for bit.
::testing::Matcher<const Report&> HasEqualReplicas();

/// The rank touched this physical GPU of its node, and no other.
::testing::Matcher<const RankReport&> UsedOnlyGpu(int physical_gpu);

}  // namespace lockstep::test
