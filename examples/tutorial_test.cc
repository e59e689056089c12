// The steps of docs/tutorial.md that its own files, in tutorial/, do not test.

#include <filesystem>
#include <fstream>
#include <regex>

#include "lockstep/testing/testing.h"
#include "tutorial/circle.h"

namespace {

namespace fs = std::filesystem;
namespace test = lockstep::test;

struct CircleWithBug : Circle {
  void on_train_epoch_end() override {
    if (job().is_global_zero()) job().save_checkpoint("epoch.ckpt");
  }
};

struct MendedCircle : Circle {
  void on_train_epoch_end() override { job().save_checkpoint("epoch.ckpt"); }
};

TEST(Tutorial, TheProgramTrainsAndLeavesItsCheckpoint) {
  const test::ScratchFolder folder;
  const std::string program = fs::absolute("examples/tutorial/train");
  EXPECT_EQ(lockstep::current_host().run_command({"env", "-C", folder.path(), program}), 0);
  // 5 epochs of 2048 / 32 steps.
  EXPECT_TRUE(
      fs::exists(folder.path() / "lockstep_logs/version_0/checkpoints/epoch=4-step=320.ckpt"));
}

TEST(Tutorial, TheBugShowsOnlyOnSeveralRanks) {
  EXPECT_THAT(test::run({}, fit_and_test<CircleWithBug>), test::Completed());

  const test::Report report = test::run({.gpus_per_node = 4}, fit_and_test<CircleWithBug>);
  ASSERT_THAT(report, test::EndedIn(test::Outcome::kCollectiveMismatch));
  // The reader plants it in circle.h itself.
  const std::regex place(R"(tutorial_test\.cc:\d+)");
  EXPECT_THAT(lockstep::current_host().read_file("docs/tutorial.md"),
              testing::HasSubstr(std::regex_replace(report.message, place, "circle.h:22")));

  EXPECT_THAT(test::run({.gpus_per_node = 4}, fit_and_test<MendedCircle>), test::Completed());
}

TEST(Tutorial, TheJobScriptWorksOnlyWithItsSrun) {
  const auto check = [](const fs::path& script) {
    return lockstep::current_host().run_command(
        {"tools/lockstep", "check", script, "--devices", "4"});
  };
  EXPECT_EQ(check("examples/tutorial/job.sh"), 0);

  const test::ScratchFolder folder;
  const std::string script = lockstep::current_host().read_file("examples/tutorial/job.sh");
  std::ofstream(folder.path() / "job.sh") << std::regex_replace(script, std::regex("srun "), "");
  EXPECT_EQ(check(folder.path() / "job.sh"), 1);
}

}  // namespace
