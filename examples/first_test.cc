#include "lockstep/testing/testing.h"

namespace test = lockstep::test;

TEST(Training, UsesOnlyTheGpusThatItWasGiven) {
  const auto run = test::run({.gpus_per_node = 4}, [] {  // What main() would do.
    test::ToyModel model;
    lockstep::Trainer trainer({.devices = {1, 3}, .strategy = "ddp", .max_epochs = 1});
    trainer.fit(model);
  });
  EXPECT_THAT(run, test::Completed());
  EXPECT_THAT(run, test::HasEqualReplicas());
  EXPECT_THAT(run.rank(1), test::UsedOnlyGpu(3));
}
