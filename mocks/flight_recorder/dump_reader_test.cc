#include "lockstep/mocks/flight_recorder/internal/dump_reader.h"

#include <random>

#include <gmock/gmock.h>

#include "lockstep/framework/host/file_system.h"
#include "lockstep/mocks/flight_recorder/internal/authorship.h"
#include "lockstep/mocks/flight_recorder/internal/fake_job.h"
#include "lockstep/mocks/flight_recorder/internal/parse_json.h"

namespace lockstep::test::internal::recorder {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;
using namespace std::string_literals;

std::string recorded(const std::string& name) {
  return DiskFileSystem().read("mocks/flight_recorder/testdata/" + name);
}

std::string refusal(const std::string& bytes) {
  try {
    DumpReader().read(bytes);
  } catch (const BadData& error) {
    return error.what();
  }
  return "accepted";
}

TEST(DumpReader, ReadsWhatPyTorchRecordedInBothForms) {
  for (const auto& [file, line] :
       {std::pair{"missing_collective/trace_0", 48}, {"missing_collective_json/trace_0.json", 0}}) {
    const Dump dump = DumpReader().read(recorded(file));
    ASSERT_EQ(dump.tracks.size(), 1);
    EXPECT_EQ(dump.tracks[0].backend, "gloo");
    EXPECT_THAT(dump.rosters.at("")->ranks, ElementsAre(0, 1, 2, 3));
    EXPECT_EQ(dump.last_enqueued.at(0), 4);
    ASSERT_EQ(dump.tracks[0].collectives.size(), 4);
    const Entry& last = dump.tracks[0].collectives.back();
    EXPECT_EQ(last.sequence, 4);
    EXPECT_EQ(last.call->operation, Operation::kAllReduce);
    EXPECT_EQ(last.call->dtype, at::kFloat);
    EXPECT_THAT(last.call->shape, ElementsAre(1));
    EXPECT_EQ(last.call->timeout, std::chrono::seconds(3));
    EXPECT_EQ(last.call->line, line);
  }
}

TEST(DumpReader, EveryCutOfADumpIsTruncated) {
  for (const char* file : {"dead_rank/trace_0", "missing_collective_json/trace_2.json"}) {
    const std::string bytes = recorded(file);
    for (size_t size = 1; size < bytes.size(); ++size) {
      ASSERT_THAT(refusal(bytes.substr(0, size)),
                  HasSubstr(fmt::format("truncated, after {} byte", size)));
    }
  }
  EXPECT_EQ(refusal(""), "it is empty");
}

TEST(DumpReader, RefusesAPickleThatNamesAnObject) {
  // Python's pickles of len("a"), in protocols 2 and 4.
  for (const std::string& bytes : {"\x80\x02"
                                   "c__builtin__\nlen\nX\x01\0\0\0a\x85R."s,
                                   "\x80\x04\x8c\x08"
                                   "builtins\x8c\x03len\x93\x8c\x01"
                                   "a\x85R."s}) {
    EXPECT_THAT(refusal(bytes), HasSubstr("more than plain data"));
  }
}

TEST(DumpReader, RefusesForeignFiles) {
  for (const std::string& bytes : {"step 1, loss 0.3\n"s, "PK\x03\x04"s, R"({"loss": 1})"s,
                                   pickled({{"version", "1"}, {"weights", {1, 2}}})}) {
    EXPECT_THAT(refusal(bytes), HasSubstr("not a Flight Recorder dump"));
  }
  EXPECT_THAT(refusal(pickled({1, 2})), HasSubstr("where a Flight Recorder dump has a dictionary"));
  EXPECT_THAT(refusal(R"({"version": "2.10", "entries": [{}]})"),
              HasSubstr("lacks profiling_name"));
  EXPECT_THAT(refusal(R"({"version": "2.10", "pg_config": {"0": {"ranks": "[0, 9999999]"}}})"),
              HasSubstr("below 1048576"));
  EXPECT_THAT(refusal(recorded("healthy/trace_0") + recorded("healthy/trace_1")),
              HasSubstr("goes on after its pickle ends"));
}

TEST(DumpReader, RefusesAShapeThatNoTensorHas) {
  auto dump = nlohmann::json::parse(recorded("missing_collective_json/trace_0.json"));
  for (const char* sizes : {"[[null]]", "[[4000000000000, 4000000000000]]"}) {
    dump["entries"][0]["input_sizes"] = nlohmann::json::parse(sizes);
    EXPECT_THAT(refusal(dump.dump()), HasSubstr("a shape that no tensor has"));
  }
}

TEST(DumpReader, ReadsWhatPythonSavesAgain) {
  // pickle.dumps({"version": "2.10", "pg_config": {"0": {"ranks": "[0, 1]"}}}, protocol=4)
  const std::string bytes =
      "\x80\x04\x95=\0\0\0\0\0\0\0}\x94(\x8c\x07version\x94\x8c\x04"
      "2.10\x94\x8c\tpg_config\x94}\x94"
      "\x8c\x01"
      "0\x94}\x94\x8c\x05ranks\x94\x8c\x06[0, 1]\x94ssu."s;
  EXPECT_THAT(DumpReader().read(bytes).rosters.at("0")->ranks, ElementsAre(0, 1));
}

TEST(DumpReader, ReadsJsonThatAnEditorHasSaved) {
  const auto json = nlohmann::json::parse(recorded("missing_collective_json/trace_0.json"));
  EXPECT_EQ(
      DumpReader().read("\xef\xbb\xbf\r\n" + json.dump(2) + "\r\n").tracks.at(0).collectives.size(),
      4);
}

TEST(DumpReader, RefusesAPickleThatMultipliesItself) {
  // One dictionary of 10,000 keys, named 10,000 times.
  const auto text = [](const std::string& word) {
    return "\x8c"s + static_cast<char>(word.size()) + word;
  };
  std::string entry = "}q\x01(" + text("profiling_name") + text("nccl:barrier") +
                      text("collective_seq_id") + "K\x01" + text("process_group") + text("0") +
                      text("") + "\x86" + std::string(20'000, 'N') + "u";
  for (int i = 0; i < 10'000; ++i) entry += "h\x01";
  EXPECT_THAT(refusal("\x80\x04}(" + text("version") + text("2.10") + text("entries") + "](" +
                      entry + "eu."),
              HasSubstr("repeats its values"));
}

TEST(DumpReader, DamageAnywhereIsRefusedOrExplained) {
  std::mt19937 random(17);
  FakeJob job(2);
  job.add_group("1", {0, 1});
  job.repeat(2);
  job.call({0}, {.name = "send 0->1", .group = "1", .state = "scheduled"});
  job.call({0}, {.name = "coalesced", .group = "1", .inputs = {}, .continues_batch = true});
  job.call(job.all, {.name = "all_to_all", .state = "scheduled"});
  int refused = 0;
  int explained = 0;
  const Dump intact = job.dump_of(1);
  for (const std::string& original : {pickled(job.json_of(0)), job.json_of(0).dump()}) {
    for (int trial = 0; trial < 3000; ++trial) {
      std::string bytes = original;
      bytes[random() % bytes.size()] =
          trial % 2 == 0 ? static_cast<char>(random()) : bytes[random() % bytes.size()];
      try {
        Dump damaged = DumpReader().read(bytes);
        damaged.written = intact.written;
        explain(std::vector{damaged, intact}, /*with_timeline=*/true);
        ++explained;
      } catch (const Error&) {
        ++refused;
      }
    }
  }
  EXPECT_GT(refused, 500);
  EXPECT_GT(explained, 500);
}

TEST(Authorship, OnlyTheUsersOwnFilesAreTheUsers) {
  using enum Author;
  for (const auto& [file, author] : std::vector<std::pair<std::string, Author>>{
           {"/home/ada/train.py", kUser},
           {"/home/ada/torch/train.py", kUser},
           {"src/train.cc", kUser},
           {"/env/lib/python3.12/site-packages/lightning/fabric/fabric.py", kPackage},
           {"/usr/lib/python3/dist-packages/accelerate/state.py", kPackage},
           {"/env/lib/python3.12/site-packages/torch/functional.py", kPlatform},
           {"/src/pytorch/torch/distributed/distributed_c10d.py", kPlatform},
           {"/usr/lib/python3.12/contextlib.py", kPlatform},
           {"<frozen runpy>", kPlatform},
           {"??", kPlatform},
           {"/usr/local/src/Python-3.12/Objects/call.c", kPlatform},
           {"/usr/include/c++/13/bits/invoke.h", kPlatform},
           {"/opt/lockstep/framework/trainer/trainer.cc", kPlatform}}) {
    EXPECT_EQ(author_of(file), author) << file;
  }
}

TEST(DumpReader, TheSiteIsTheInnermostFrameOfTheUserOrElseOfAPackage) {
  const auto line_of = [](const std::vector<std::string>& files) {
    FakeJob job(1);
    job.repeat(1);
    nlohmann::json dump = job.json_of(0);
    auto& frames = dump["entries"][0]["frames"] = nlohmann::json::array();
    for (const std::string& file : files)
      frames.push_back({{"filename", file}, {"line", frames.size() + 1}});
    return DumpReader().read(pickled(dump)).tracks.at(0).collectives.at(0).call->line;
  };
  const std::string torch = "/lib/python3.12/site-packages/torch/distributed/c10d.py";
  const std::string package = "/lib/python3.12/site-packages/mine/loop.py";
  EXPECT_EQ(line_of({torch, package, "model.py", "train.py"}), 3);
  EXPECT_EQ(line_of({torch, package, package, "<frozen runpy>"}), 2);
  EXPECT_EQ(line_of({torch}), 0);
}

}  // namespace
}  // namespace lockstep::test::internal::recorder
