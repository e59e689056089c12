// On dumps that PyTorch recorded. The lines are those of mocks/flight_recorder/testdata/jobs.py.

#include "lockstep/tools/explain_command.h"

#include <sstream>

#include <gmock/gmock.h>
#include <nlohmann/json.hpp>

#include "lockstep/framework/errors.h"
#include "lockstep/framework/host/file_system.h"
#include "lockstep/testing/scratch_folder.h"

namespace lockstep::tools {
namespace {

using nlohmann::json;
using ::testing::AllOf;
using ::testing::ContainsRegex;
using ::testing::HasSubstr;
using ::testing::Not;
using ::testing::StartsWith;
using ::testing::ThrowsMessage;

std::string recorded(const std::string& name) { return "mocks/flight_recorder/testdata/" + name; }

json explain(const std::vector<std::string>& paths, const std::string& html = {}) {
  std::ostringstream out;
  const int status = explain_command({.paths = paths, .json = true, .html = html}, out);
  json report = json::parse(out.str()).at(0);
  EXPECT_EQ(status, report["outcome"] == "completed" ? 0 : 1);
  EXPECT_EQ(report["passed"], status == 0);
  return report;
}

std::string verdict_on(const std::string& job) { return explain({recorded(job)})["message"]; }

/// A folder to put dumps and other files in.
class ExplainFolder : public ::testing::Test {
 protected:
  void put(const std::filesystem::path& name, const std::string& bytes) {
    disk_.create_directories(name.parent_path() / ".");
    disk_.write(name, bytes);
  }
  void copy(const std::string& job, const std::string& prefix,
            const std::vector<int>& ranks = {0, 1, 2, 3}) {
    for (const int rank : ranks) {
      const std::string number = std::to_string(rank);
      put(prefix + number, DiskFileSystem().read(recorded(job + "/trace_" + number)));
    }
  }
  std::string path(const std::string& name = {}) const { return folder_.path() / name; }
  std::string read(const std::string& name) { return disk_.read(name); }

 private:
  test::ScratchFolder folder_;
  DiskFileSystem disk_{folder_.path()};
};

TEST(ExplainCommand, AHealthyJobRaisesNoAlarm) {
  const json report = explain({recorded("healthy")});
  EXPECT_EQ(report["outcome"], "completed");
  EXPECT_EQ(report["findings"], json::array());
  EXPECT_EQ(report["world_size"], 4);
  EXPECT_EQ(report["backend"], "gloo");
  EXPECT_EQ(report["ranks"].size(), 4);
}

TEST(ExplainCommand, NamesAMissingCollective) {
  std::ostringstream out;
  EXPECT_EQ(explain_command({.paths = {recorded("missing_collective")}}, out), 1);
  EXPECT_EQ(out.str(),
            "deadlock: all_reduce #4 waits for ranks that will never join\n"
            "  ranks 0-1, 3  waiting  float32[1] on cpu                       jobs.py:48\n"
            "  rank 2        absent   after all_reduce #3: float32[8] on cpu  jobs.py:15\n"
            "Every rank of a group must make the same collectives in the same order.\n");
  EXPECT_THAT(verdict_on("missing_collective_json"),
              ContainsRegex("all_reduce #4 waits.*rank 2 +absent"));
}

TEST(ExplainCommand, NamesAShapeMismatch) {
  EXPECT_THAT(
      verdict_on("shape_mismatch"),
      AllOf(StartsWith("collective_mismatch: the ranks disagree on the shape of broadcast #3"),
            ContainsRegex(
                R"(ranks 0-2 .*float32\[4,5\].*rank 3 .*float32\[6,5\] on cpu +jobs.py:54)")));
}

TEST(ExplainCommand, NamesADtypeMismatchThatGlooLetPass) {
  EXPECT_THAT(verdict_on("dtype_mismatch"),
              ContainsRegex(R"(dtype of all_reduce #3.*rank 1 .*int32\[8\] on cpu +jobs.py:59)"));
}

TEST(ExplainCommand, NamesADeadRank) {
  EXPECT_THAT(verdict_on("dead_rank"), StartsWith("crashed: all_reduce #4 waits for rank 3,"));
}

TEST(ExplainCommand, BlamesTheSubgroupAndNotTheBarrierBehindIt) {
  EXPECT_THAT(verdict_on("subgroups"), AllOf(StartsWith("deadlock: all_reduce #3 of group 2 waits"),
                                             ContainsRegex("ranks 0-1 +waiting +in barrier #2"),
                                             ContainsRegex("rank 3 +absent")));
}

TEST(ExplainCommand, LinesUpRingsThatHaveWrapped) {
  EXPECT_THAT(verdict_on("wrapped_ring"),
              ContainsRegex("^deadlock: barrier #21 waits.*jobs.py:86.*rank 1 +absent"));
}

TEST(ExplainCommand, NamesARankThatCameLate) {
  EXPECT_THAT(verdict_on("late_rank"),
              ContainsRegex("all_reduce #4 timed out.*rank 1 +stalled +for 6 s"));
}

TEST(ExplainCommand, AnAllGatherShowsTheRankThatNoRosterLists) {
  const json report = explain(
      {recorded("healthy/trace_0"), recorded("healthy/trace_1"), recorded("healthy/trace_2")});
  EXPECT_EQ(report["world_size"], 4);
}

TEST_F(ExplainFolder, ADumpOfAnEarlierRunDoesNotHideADeadRank) {
  copy("dead_rank", "trace_", {0, 1, 2});
  copy("shape_mismatch", "trace_", {3});  // Recorded before.
  EXPECT_THAT(explain({path()})["message"].get<std::string>(),
              ContainsRegex("^crashed.*rank 3 +stale dump"));
}

TEST_F(ExplainFolder, FindsDumpsBelowItAmongOtherFiles) {
  copy("missing_collective", "node7/job12_trace_rank_", {0, 1});
  copy("missing_collective", "node8/job12_trace_rank_", {2, 3});
  put("slurm-12.out", "Watchdog caught collective operation timeout. pg_config");
  put("metrics_0.json", R"({"loss": 1})");
  put("node7/model_100.pkl", "\x80\x02}.");
  put("core.4711", "");
  copy("dtype_mismatch", ".old/job12_trace_rank_");
  const json report = explain({path()});
  EXPECT_EQ(report["message"], verdict_on("missing_collective"));
  EXPECT_EQ(report["findings"], json::array());
}

TEST_F(ExplainFolder, TheRankMayStandAnywhereInAName) {
  for (const char* rank : {"0", "1", "2", "3"}) {
    put(std::string("rank") + rank + "_try2.pkl",
        DiskFileSystem().read(recorded("wrapped_ring/trace_") + rank));
  }
  EXPECT_EQ(explain({path()})["message"], verdict_on("wrapped_ring"));
}

TEST(ExplainCommand, BothFormsOfOneDumpCountOnce) {
  const json report =
      explain({recorded("missing_collective_json"), recorded("missing_collective")});
  EXPECT_EQ(report["message"], verdict_on("missing_collective"));
  EXPECT_EQ(report["findings"], json::array());
}

TEST_F(ExplainFolder, RefusesEachBadDumpByName) {
  copy("healthy", "trace_");
  put("trace_1", read("trace_1").substr(0, 900));
  put("trace_2", "");
  put("trace_3", "<html>");
  EXPECT_THAT(
      [&] { explain({path()}); },
      ThrowsMessage<IoError>(AllOf(
          HasSubstr("trace_1: it is truncated, after 900 bytes"), HasSubstr("trace_2: it is empty"),
          HasSubstr("trace_3: it is not a Flight Recorder dump"), Not(HasSubstr("trace_0")))));
}

TEST_F(ExplainFolder, RefusesWhatItCannotUse) {
  put("notes.txt", "hung again");
  EXPECT_THAT([&] { explain({path()}); }, ThrowsMessage<IoError>(HasSubstr("holds no Flight")));
  put("dump", DiskFileSystem().read(recorded("healthy/trace_0")));
  put("huge_0", "");
  std::filesystem::resize_file(path("huge_0"), size_t{1} << 30);
  for (const auto& [name, cause] : {std::pair{"notes.txt", "notes.txt: it is not a Flight"},
                                    {"dump", "dump: only its name can tell its rank"},
                                    {"huge_0", "huge_0: it is larger than 256 MiB"},
                                    {"gone", "gone: No such file"}}) {
    EXPECT_THAT([&] { explain({path(name)}); }, ThrowsMessage<IoError>(HasSubstr(cause)));
  }
}

TEST_F(ExplainFolder, ThePageShowsEachRanksLastCallsAsText) {
  copy("missing_collective", "trace_");
  std::string bytes = read("trace_0");
  put("trace_0", bytes.replace(bytes.find("jobs.py"), 7, "<b>x.py"));
  explain({path()}, path("pages/hang.html"));
  EXPECT_THAT(read("pages/hang.html"),
              AllOf(HasSubstr("last calls"), HasSubstr("<b>absent</b>"),
                    HasSubstr("all_reduce #4 float32[1] jobs.py:48"),
                    HasSubstr("&#60;b&#62;x.py:48"), Not(HasSubstr("<b>x.py"))));
}

TEST_F(ExplainFolder, NeverWritesThePageOverADump) {
  copy("healthy", "trace_");
  const std::string before = read("trace_0");
  EXPECT_THAT([&] { explain({path("trace_1")}, path("trace_0")); },
              ThrowsMessage<Error>(HasSubstr("is a dump")));
  EXPECT_EQ(read("trace_0"), before);
}

}  // namespace
}  // namespace lockstep::tools
