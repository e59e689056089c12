#include "circle.h"
#include "lockstep/testing/testing.h"

namespace test = lockstep::test;

TEST(Circle, LearnsOnFourGpus) {
  const test::Report report = test::run({.gpus_per_node = 4}, fit_and_test<Circle>);
  ASSERT_THAT(report, test::Completed());
  EXPECT_THAT(report, test::HasEqualReplicas());
  EXPECT_GT(report.metrics.at("accuracy"), 0.9);
}
