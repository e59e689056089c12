// `lockstep simulate` on C++ programs that know nothing of it. python/tests has those in Python.

#include <fstream>

#include <gmock/gmock.h>
#include <nlohmann/json.hpp>

#include "lockstep/framework/host/internal/child_process.h"
#include "lockstep/testing/scratch_folder.h"

namespace lockstep::tools {
namespace {

namespace fs = std::filesystem;
using ::testing::HasSubstr;

/// Returns the report. The program works in a folder of its own.
nlohmann::json simulate(const std::vector<std::string>& options, const std::string& program,
                        const std::string& argument = "") {
  const test::ScratchFolder folder;
  std::vector<std::string> line{
      "env",      "-C",       folder.path(), fs::absolute("tools/lockstep"),
      "simulate", "--report", "report.json"};
  line.insert(line.end(), options.begin(), options.end());
  line.insert(line.end(), {"--", fs::absolute(program), argument});
  const int status = internal::ChildProcess(internal::Command{line}).wait().status;
  const nlohmann::json report =
      nlohmann::json::parse(std::ifstream(folder.path() / "report.json")).at(0);
  EXPECT_EQ(status, report["outcome"] == "completed" ? 0 : 1);
  return report;
}

TEST(Simulate, AProgramOnTheFrameworkTrainsOnVirtualGpusInProcessesOfItsOwn) {
  for (const std::string strategy : {"ddp", "ddp_spawn"}) {
    const nlohmann::json report = simulate({"--gpus", "2"}, "tools/framework_program", strategy);
    EXPECT_EQ(report["outcome"], "completed") << report["message"];
    EXPECT_EQ(report["backend"], "nccl");
    ASSERT_EQ(report["ranks"].size(), 2) << report["ranks"];
    EXPECT_EQ(report["ranks"][1]["gpus_touched"], std::vector{1});
    EXPECT_EQ(report["ranks"][1]["steps"], 3);
    EXPECT_EQ(report["ranks"][1]["weights_digest"], report["ranks"][0]["weights_digest"]);
  }
}

TEST(Simulate, ItsHangIsNamedWithItsLine) {
  const nlohmann::json report = simulate({"--gpus", "2"}, "tools/framework_program", "hang");
  EXPECT_EQ(report["outcome"], "deadlock");
  EXPECT_THAT(report["message"].get<std::string>(), HasSubstr("framework_program.cc:"));
}

TEST(Simulate, AProgramOnLibTorchAloneGetsGpusAndTheirLimits) {
  const nlohmann::json fits = simulate({"--gpus", "3"}, "tools/libtorch_program");
  EXPECT_EQ(fits["outcome"], "completed") << fits["message"];
  EXPECT_EQ(fits["ranks"][0]["gpus_touched"], std::vector{2});
  EXPECT_EQ(simulate({"--gpu-memory", "1KiB"}, "tools/libtorch_program")["outcome"],
            "out_of_memory");
}

}  // namespace
}  // namespace lockstep::tools
