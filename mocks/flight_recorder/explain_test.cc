// Verdicts on dumps that are built to the layout, since it takes GPUs to record NCCL's.

#include "lockstep/mocks/flight_recorder/internal/explain.h"

#include <random>
#include <set>

#include <gmock/gmock.h>

#include "lockstep/framework/errors.h"
#include "lockstep/mocks/flight_recorder/internal/fake_job.h"

namespace lockstep::test::internal::recorder {
namespace {

using ::testing::AllOf;
using ::testing::ContainsRegex;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::IsEmpty;
using ::testing::StartsWith;
using namespace std::chrono_literals;

const std::string kOpen = "scheduled";

std::vector<std::string> codes(const Report& report) {
  std::vector<std::string> codes;
  codes.reserve(report.findings.size());
  for (const Finding& finding : report.findings) codes.push_back(finding.code);
  return codes;
}

void expect_healthy(const Report& report) {
  EXPECT_EQ(report.outcome, Outcome::kCompleted) << report.message;
  EXPECT_THAT(report.findings, IsEmpty());
}

std::vector<Dump> joined(std::vector<Dump> dumps, const std::vector<Dump>& more) {
  dumps.insert(dumps.end(), more.begin(), more.end());
  return dumps;
}

/// Its members stay scheduled, and only the entry that closes it has the state.
void batch(FakeJob& job, int rank, std::vector<FakeCall> members, const std::string& state,
           const std::string& closing = "coalesced") {
  for (FakeCall& member : members) {
    member.state = kOpen;
    member.continues_batch = &member != &members.front();
    job.call({rank}, member);
  }
  job.call({rank}, {.name = closing, .inputs = {}, .state = state, .continues_batch = true});
}

void exchange_in_a_ring(FakeJob& job, int rank, const std::string& state) {
  const int size = static_cast<int>(job.all.size());
  batch(job, rank,
        {{.name = fmt::format("send {}->{}", rank, (rank + 1) % size)},
         {.name = fmt::format("recv {}<-{}", rank, (rank + size - 1) % size)}},
        state);
}

void gather_unevenly(FakeJob& job, int rank, const std::vector<int64_t>& sizes) {
  std::vector<FakeCall> members;
  members.reserve(sizes.size());
  for (const int64_t size : sizes)
    members.push_back({.name = "_broadcast_oop", .inputs = {{size}}});
  batch(job, rank, members, "completed", "ALLGATHER_coalesced");
}

TEST(Explain, NamesTheRankThatNeverJoined) {
  FakeJob job(4);
  job.repeat(6);
  job.call({0, 1, 3}, {.inputs = {{2, 3}}, .state = kOpen, .line = 41});
  job.call({0, 1, 3}, {.name = "broadcast", .state = kOpen});
  EXPECT_EQ(job.explain().message,
            "deadlock: all_reduce #7 waits for ranks that will never join\n"
            "  ranks 0-1, 3  waiting  float32[2,3] on cuda                     train.py:41\n"
            "  rank 2        absent   after all_reduce #6: float32[8] on cuda  train.py:10\n"
            "Every rank of a group must make the same collectives in the same order.");
}

TEST(Explain, NamesTheFirstCallsThatDisagree) {
  for (const auto& [odd, difference] :
       {std::pair<FakeCall, std::string>{{.inputs = {{9}}}, "shape of all_reduce #3"},
        {{.dtype = "BFloat16"}, "dtype of all_reduce #3"},
        {{.name = "all_reduce_barrier", .inputs = {{1}}}, "operation of their next collective"}}) {
    FakeJob job(3);
    job.repeat(2);
    job.call({0}, odd);
    job.call({1, 2});
    job.call({0, 1}, {.name = "broadcast", .state = kOpen});
    job.call({2}, {.state = kOpen});
    EXPECT_THAT(job.explain().message,
                AllOf(StartsWith("collective_mismatch: the ranks disagree on the " + difference),
                      ContainsRegex(R"(ranks 1-2 +all_reduce #3 +float32\[8\])")));
  }
}

TEST(Explain, ShapesThatRightlyDifferRaiseNoAlarm) {
  FakeJob job(3);
  for (const int rank : job.all) {
    const Shapes list = rank == 1 ? Shapes{{4}, {4}, {4}} : Shapes{{0}};
    job.call({rank}, {.name = "gather", .inputs = {{4}}, .outputs = list});
    job.call({rank}, {.name = "scatter", .inputs = {{4}}, .outputs = list});
    job.call({rank}, {.name = "all_to_all", .inputs = {{3 * rank}}, .outputs = Shapes{{3}}});
    job.call({rank},
             {.name = "all_gather", .inputs = {{rank + 1}}, .outputs = Shapes{{1}, {2}, {3}}});
    job.call({rank}, {.inputs = {rank == 0 ? std::vector<int64_t>{} : std::vector<int64_t>{1}}});
    gather_unevenly(job, rank, {1, 2, 3});
    job.call({rank}, {.name = "allreduce_coalesced", .inputs = {{2}, {5}}});
  }
  expect_healthy(job.explain());
}

TEST(Explain, ARingThatBeginsInsideABatchRaisesNoAlarm) {
  FakeJob job(2);
  job.add_group("1", {0});
  for (const int rank : job.all) gather_unevenly(job, rank, {1, 2});
  job.call({0}, {.group = "1"});
  job.repeat(1);
  for (job.ring_size = 1; job.ring_size < 6; ++job.ring_size) expect_healthy(job.explain());
}

TEST(Explain, UnevenPartsMustBeListedAlike) {
  FakeJob job(2);
  gather_unevenly(job, 0, {1, 2});
  gather_unevenly(job, 1, {2, 1});
  EXPECT_THAT(job.explain().message, HasSubstr("list of sizes of all_gather #1"));
}

TEST(Explain, AnAllToAllMustReceiveWhatItSends) {
  FakeJob job(2);
  job.call({0}, {.name = "all_to_all", .inputs = {{5}}, .outputs = Shapes{{4}}, .state = kOpen});
  job.call({1}, {.name = "all_to_all", .inputs = {{4}}, .state = kOpen});
  EXPECT_THAT(job.explain().message, HasSubstr("they send 9 elements and expect 8"));
}

TEST(Explain, BlamesTheGroupInWhichTheHangBegan) {
  FakeJob job(128);
  for (int first = 0; first < 128; first += 2) {
    job.add_group("1", {first, first + 1}, "tensor");  // The parts of a split share their name.
    job.add_group(std::to_string(100 + first), {first, (first + 3) % 128});
  }
  job.repeat(2, {.group = "1"});
  for (int rank = 0; rank < 126; ++rank) {
    job.call({rank}, {.group = "1"});
    job.call({rank}, {.inputs = {{4}}, .state = kOpen, .line = 100 + rank / 2});
  }
  job.call({126}, {.group = "1", .state = kOpen});
  EXPECT_THAT(job.explain().message,
              AllOf(ContainsRegex("^deadlock: all_reduce #3 of group [0-9]+ waits"),
                    ContainsRegex("rank 127 +absent"), ContainsRegex("rank 126 +waiting"),
                    HasSubstr("(tensor) has ranks 126-127, over nccl.")));
}

TEST(Explain, AMismatchInOneGroupIsBlamedForTheWaitInAnother) {
  FakeJob job(3);
  job.add_group("1", {1, 2});
  job.call({0}, {.state = kOpen});
  job.call({1}, {.group = "1", .state = kOpen});
  job.call({2}, {.group = "1", .dtype = "Half", .state = kOpen});
  EXPECT_THAT(job.explain().message, HasSubstr("dtype of all_reduce #1 of group 1"));
}

TEST(Explain, WhatARankCallsAfterATimeoutIsNotTheCause) {
  FakeJob job(3, "gloo");
  job.add_group("1", {1, 2});
  job.repeat(1);
  job.call({1}, {.group = "1"});
  job.call({0});
  job.call({1}, {.name = "barrier", .inputs = {}});
  EXPECT_THAT(job.explain().message,
              AllOf(StartsWith("deadlock"), ContainsRegex("rank 2 +absent")));
}

TEST(Explain, RanksThatWaitInDifferentGroupsAreShownSo) {
  FakeJob job(2);
  job.add_group("1", job.all);
  job.call({0}, {.state = kOpen});
  job.call({1}, {.group = "1", .state = kOpen});
  EXPECT_THAT(job.explain().message,
              AllOf(StartsWith("deadlock: all_reduce #1 waits"),
                    ContainsRegex("rank 1 +waiting +in all_reduce #1 of group 1")));
  job.call({0}, {.group = "1", .state = kOpen});
  job.call({1}, {.state = kOpen});
  EXPECT_THAT(job.explain().message, HasSubstr("start NCCL calls in orders that cross"));
}

TEST(Explain, AGroupThatHasDroppedOutOfARingIsJudgedByItsStatus) {
  for (const char* backend : {"nccl", "gloo"}) {
    FakeJob job(2, backend);
    job.ring_size = 4;
    job.add_group("1", {1});
    job.repeat(2);
    for (int i = 0; i < 9; ++i) job.call({1}, {.group = "1"});
    expect_healthy(job.explain());
    job.call({0}, {.state = kOpen});
    EXPECT_THAT(job.explain().message, ContainsRegex("all_reduce #3 waits.*rank 1 +absent"));
  }
}

TEST(Explain, NamesTheRankThatLeftNoDump) {
  FakeJob job(4);
  job.repeat(3);
  const Report before = explain(job.dumps_of({0, 1, 2}));
  EXPECT_EQ(before.outcome, Outcome::kCompleted);
  EXPECT_THAT(codes(before), ElementsAre("no_dump"));
  job.call({0, 1, 2}, {.state = kOpen});
  EXPECT_THAT(explain(job.dumps_of({0, 1, 2})).message,
              StartsWith("crashed: all_reduce #4 waits for rank 3, which left no dump"));
}

TEST(Explain, AStaleDumpCountsAsNone) {
  for (const char* backend : {"nccl", "gloo"}) {
    // The earlier run got further or less far, with other calls, and perhaps on more ranks.
    for (const auto& [calls, size] : {std::pair{2, 3}, {50, 3}, {5, 8}}) {
      FakeJob earlier(size, backend);
      earlier.now -= 1min;
      earlier.repeat(calls, {.inputs = {{5}}});
      FakeJob job(3, backend);
      job.repeat(9);
      job.call({0, 2}, {.state = kOpen});
      const Report report = explain(joined(job.dumps_of({0, 2}), earlier.dumps_of({1})));
      EXPECT_THAT(report.message, ContainsRegex("^crashed: all_reduce #10.*rank 1 +stale dump"));
      EXPECT_THAT(codes(report), ElementsAre("stale_dump"));
    }
  }
}

TEST(Explain, ADumpWhoseGroupsHaveOtherNamesIsOfAnotherRun) {
  FakeJob earlier(2, "gloo", "lockstep/0/29500/0");
  earlier.repeat(2, {.group = "lockstep/0/29500/0"});
  FakeJob job(2, "gloo", "lockstep/0/29501/0");
  job.repeat(3, {.group = "lockstep/0/29501/0"});
  expect_healthy(job.explain());
  EXPECT_THAT(explain(joined(job.dumps_of({0}), earlier.dumps_of({1}))).message,
              ContainsRegex("^crashed: all_reduce #3 waits.*rank 1 +stale dump"));
}

TEST(Explain, ADumpFromAnEarlierMomentIsNoHang) {
  FakeJob job(2);
  job.repeat(3);
  const std::vector<Dump> early = job.dumps_of({1});
  job.repeat(3);
  for (const std::vector<int>& ranks : {std::vector{0}, {0, 1}}) {
    const Report report = explain(joined(early, job.dumps_of(ranks)));
    EXPECT_EQ(report.outcome, Outcome::kCompleted);
    EXPECT_THAT(codes(report), ElementsAre("stale_dump"));
  }
}

TEST(Explain, ClocksThatDifferRaiseNoAlarm) {
  for (const char* backend : {"nccl", "gloo"}) {
    for (const auto offset : {-3600s, 3600s}) {
      FakeJob job(4, backend);
      job.clocks[1] = offset;
      job.repeat(5);
      EXPECT_EQ(job.explain().outcome, Outcome::kCompleted) << job.explain().message;
    }
  }
}

TEST(Explain, ACallThatAllJoinedIsAHangOnlyPastItsTimeout) {
  FakeJob job(3);
  job.repeat(2);
  job.repeat(2, {.state = "started"});
  EXPECT_THAT(job.explain().message,
              AllOf(StartsWith("deadlock: all_reduce #3 timed out"), HasSubstr("the network")));
  job.written_after = 1s;
  EXPECT_EQ(job.explain().outcome, Outcome::kCompleted);
  EXPECT_THAT(codes(job.explain()), ElementsAre("calls_under_way"));
}

TEST(Explain, ACallThatSomeHaveCompletedIsNoHang) {
  FakeJob job(3);
  job.call({0, 1});
  job.call({2}, {.state = kOpen});
  EXPECT_EQ(job.explain().outcome, Outcome::kCompleted);
}

TEST(Explain, ARankThatDumpedAsItFailedIsAbsentFromTheNextCall) {
  FakeJob job(3);
  job.repeat(2);
  job.call({0, 2});
  job.call({1}, {.state = kOpen});
  job.call({0, 2}, {.state = kOpen});
  EXPECT_THAT(job.explain().message,
              ContainsRegex("all_reduce #4 waits.*rank 1 +absent +after all_reduce #3"));
}

TEST(Explain, NamesARankThatCameAfterTheTimeout) {
  FakeJob job(3);
  job.repeat(2);
  job.call({0, 2}, {.state = kOpen});
  job.now += 700s;
  job.call({1}, {.state = kOpen});
  EXPECT_THAT(job.explain().message,
              ContainsRegex("all_reduce #3 timed out.*rank 1 +stalled +for 700 s"));
}

TEST(Explain, FollowsSendsToTheRankThatNeverReceives) {
  for (const int ring_size : {2000, 3}) {
    FakeJob job(4);
    job.ring_size = ring_size;
    job.add_group("1", {1, 2, 3});
    for (int i = 0; i < 4; ++i) {
      job.call({1}, {.name = "send 0->1", .group = "1"});
      job.call({2}, {.name = "recv 1<-0", .group = "1"});
      job.call({2}, {.name = "send 1->2", .group = "1"});
      job.call({3}, {.name = "recv 2<-1", .group = "1"});
    }
    expect_healthy(job.explain());
    job.call({1}, {.name = "send 0->1", .group = "1", .state = kOpen});
    job.call({2}, {.name = "send 1->2", .group = "1", .state = kOpen});
    EXPECT_THAT(job.explain().message,
                ContainsRegex("^deadlock: send to rank 3 of group 1 waits.*rank 3 +absent"));
  }
}

TEST(Explain, ASendAndItsRecvMustAgree) {
  for (const int ring_size : {2000, 1}) {
    FakeJob job(2);
    job.ring_size = ring_size;
    job.repeat(2);
    job.call({0}, {.name = "send 0->1", .state = kOpen});
    job.call({1}, {.name = "recv 1<-0", .inputs = {{16}}, .state = kOpen});
    EXPECT_THAT(job.explain().message, HasSubstr("shape of send to rank 1"));
  }
}

TEST(Explain, RanksThatBothSendFirstCross) {
  FakeJob job(2);
  for (const char* name : {"send 0->1", "recv 0<-1"}) job.call({0}, {.name = name, .state = kOpen});
  for (const char* name : {"send 1->0", "recv 1<-0"}) job.call({1}, {.name = name, .state = kOpen});
  EXPECT_THAT(job.explain().message, HasSubstr("let one rank receive first"));
}

TEST(Explain, ABatchOfTransfersHasTheStateOfItsClosingEntry) {
  FakeJob job(4);
  for (int i = 0; i < 3; ++i) {
    for (const int rank : job.all) exchange_in_a_ring(job, rank, "completed");
  }
  for (job.ring_size = 1; job.ring_size < 11; ++job.ring_size) expect_healthy(job.explain());
  for (const int rank : {0, 1, 2}) exchange_in_a_ring(job, rank, kOpen);
  for (const int size : {4, 2000}) {
    job.ring_size = size;
    EXPECT_THAT(job.explain().message,
                ContainsRegex("^deadlock: recv from rank 3.*rank 3 +absent"));
  }
}

TEST(Explain, ReadsARanksGlooAndNcclDumpsTogether) {
  FakeJob nccl(3);
  FakeJob gloo(3, "gloo");
  nccl.repeat(4);
  gloo.repeat(2, {.dtype = "Long"});
  expect_healthy(explain(joined(nccl.dumps_of(nccl.all), gloo.dumps_of({0, 1}))));
  // Rank 1 is missed over NCCL because it waits over Gloo, for rank 2.
  nccl.add_group("1", {0, 1});
  gloo.add_group("2", {1, 2});
  nccl.call({0}, {.group = "1", .state = kOpen});
  gloo.now = nccl.now;
  gloo.call({1}, {.name = "broadcast", .group = "2"});
  EXPECT_THAT(explain(joined(nccl.dumps_of(nccl.all), gloo.dumps_of(gloo.all))).message,
              ContainsRegex("^deadlock: broadcast #1 of group 2 waits.*rank 2 +absent"));
}

TEST(Explain, GlooDumpsOfLastWeekAreLeftOut) {
  FakeJob gloo(2, "gloo");
  gloo.now -= 7 * 24h;
  gloo.call({0});
  FakeJob nccl(2);
  nccl.repeat(2);
  const Report report = explain(joined(nccl.dumps_of(nccl.all), gloo.dumps_of(gloo.all)));
  EXPECT_EQ(report.outcome, Outcome::kCompleted);
  EXPECT_THAT(codes(report), ElementsAre("stale_dump"));
}

TEST(Explain, GlooGroupsOfACppProgramHaveNoNames) {
  FakeJob job(3, "gloo");
  job.repeat(2);
  job.call({0, 1});
  std::vector<Dump> dumps;
  for (const int rank : job.all) {
    nlohmann::json json = job.json_of(rank);
    json["pg_config"] = {{"", json["pg_config"]["0"]}};
    for (auto& entry : json["entries"]) entry["process_group"] = nlohmann::json::array({"", ""});
    dumps.push_back(DumpReader().read(pickled(json)));
    dumps.back().rank = rank;
  }
  EXPECT_THAT(explain(dumps).message, ContainsRegex("all_reduce #3 waits.*rank 2 +absent"));
}

TEST(Explain, SaysWhereASkippedCallWentUnnoticed) {
  FakeJob job(2);
  job.call({0}, {.state = "completed", .line = 20});
  job.call({1}, {.line = 30});
  job.call({0}, {.state = kOpen, .line = 30});
  const Report report = job.explain();
  ASSERT_THAT(codes(report), ElementsAre("call_sites_differ"));
  EXPECT_THAT(report.findings[0].message,
              StartsWith("all_reduce #1 paired rank 0 at train.py:20 with rank 1 at train.py:30"));
}

TEST(Explain, SaysWhichCallsItDoesNotKnow) {
  FakeJob job(2);
  job.repeat(1, {.name = "shuffle"});
  job.repeat(1);
  EXPECT_THAT(job.explain().findings.at(0).message, HasSubstr("nccl:shuffle"));
}

TEST(Explain, ADtypeOfALaterReleaseIsShownAsUnknown) {
  FakeJob job(2);
  job.call({0}, {.dtype = "Float3_e1m1", .state = kOpen});
  EXPECT_THAT(job.explain().message, HasSubstr("unknown[8]"));
}

TEST(Explain, DumpsWithNoCallsAreRefused) {
  EXPECT_THAT([] { FakeJob(2).explain(); },
              ::testing::ThrowsMessage<Error>(HasSubstr("TORCH_FR_BUFFER_SIZE")));
}

enum class Fault { kNone, kStops, kDies, kOtherShape, kOtherDtype };

/// A random program on random groups, in which one rank goes wrong at one call. A call completes if
/// all its members make it alike; otherwise those that make it go no further.
struct RandomJob {
  RandomJob(uint32_t seed, Fault fault)
      : random(seed), job(pick(3, 7), seed % 2 == 0 ? "nccl" : "gloo") {
    job.ring_size = pick(0, 1) == 0 ? 2000 : pick(3, 12);
    job.as_json = pick(0, 1) == 0;
    std::vector<std::vector<int>> groups = {job.all};
    for (int i = pick(0, 3); i > 0; --i) {
      std::vector<int> ranks;
      std::ranges::sample(job.all, std::back_inserter(ranks), pick(2, 4), random);
      job.add_group(std::to_string(groups.size()), ranks);
      groups.push_back(ranks);
    }
    const int steps = pick(1, 25);
    const int faulty_step = fault == Fault::kNone ? -1 : pick(0, steps - 1);
    std::vector<int> made(groups.size());
    std::set<int> stopped;
    for (int step = 0; step < steps; ++step) {
      const int group = pick(0, static_cast<int>(groups.size()) - 1);
      const std::vector<int>& members = groups[group];
      FakeCall call{.name = pick(0, 1) == 0 ? "all_reduce" : "broadcast",
                    .group = std::to_string(group),
                    .inputs = {{pick(1, 3)}}};
      ++made[group];
      if (step == faulty_step) {
        culprit = members[pick(0, static_cast<int>(members.size()) - 1)];
        first_wrong = fmt::format("{} #{}{}", call.name, made[group],
                                  group == 0 ? "" : " of group " + call.group);
        stopped.insert(culprit);
        FakeCall odd = call;
        odd.state = kOpen;
        if (fault == Fault::kOtherShape) odd.inputs = {{4}};
        if (fault == Fault::kOtherDtype) odd.dtype = "Double";
        if (fault == Fault::kOtherShape || fault == Fault::kOtherDtype) job.call({culprit}, odd);
      }
      std::vector<int> callers = members;
      std::erase_if(callers, [&](int rank) { return stopped.contains(rank); });
      if (callers != members) {
        call.state = kOpen;
        stopped.insert(callers.begin(), callers.end());
      }
      job.call(callers, call);
    }
    if (fault == Fault::kDies) std::erase(job.all, culprit);
  }

  int pick(int least, int most) { return least + static_cast<int>(random() % (most - least + 1)); }

  std::mt19937 random;
  FakeJob job;
  int culprit = -1;
  std::string first_wrong;
};

TEST(Explain, FindsTheFaultThatWasPutIntoARandomJob) {
  for (uint32_t seed = 0; seed < 300; ++seed) {
    const auto fault = static_cast<Fault>(seed % 5);
    const RandomJob random(seed, fault);
    const std::string& call = random.first_wrong;
    const std::string expected =
        fault == Fault::kNone ? "^completed"
        : fault == Fault::kStops
            ? fmt::format("^deadlock: {} waits.*rank {} +absent", call, random.culprit)
        : fault == Fault::kDies
            ? fmt::format("^crashed: {} waits for rank {},", call, random.culprit)
            : fmt::format("^collective_mismatch: .* {} of {}\n.*rank {} ",
                          fault == Fault::kOtherShape ? "shape" : "dtype", call, random.culprit);
    EXPECT_THAT(random.job.explain().message, ContainsRegex(expected)) << "seed " << seed;
  }
}

}  // namespace
}  // namespace lockstep::test::internal::recorder
