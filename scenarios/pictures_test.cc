// The page, the trace and the test report.

#include "lockstep/scenarios/pictures.h"

#include <ranges>

#include <nlohmann/json.hpp>

#include "lockstep/testing/internal/support.h"

namespace lockstep::test {
namespace {

using nlohmann::json;

ScenarioResult recorded(const std::string& text) {
  return run_scenario(parse_scenario(text), {.timeline = true});
}

int count(const std::string& text, const std::string& part) {
  int found = 0;
  for (size_t at = text.find(part); at != std::string::npos; at = text.find(part, at + 1)) ++found;
  return found;
}

constexpr const char* kHang = R"(
cluster: {nodes: 16, gpus_per_node: 2}
trainer: {num_nodes: 16, strategy: ddp, max_steps: 4}
data: {train: {samples: 256}}
events: [{step: 2, ranks: [11], do: stall, duration: 1h}, {step: 1, ranks: [11], do: allocate, bytes: 2GiB}]
)";

TEST(Timeline, IsKeptOnlyWhenAskedForAndChangesNothing) {
  const ScenarioResult plain = run_scenario(parse_scenario(kHang));
  EXPECT_THAT(plain.report.attempts.at(0).timeline.lanes, IsEmpty());
  const ScenarioResult kept = recorded(kHang);
  EXPECT_THAT(kept.report.attempts.at(0).timeline.lanes, SizeIs(32));
  EXPECT_EQ(to_json({kept}), to_json({plain}));
}

TEST(Page, FoldsEqualRanksAndNodesAndMarksWhereTheyParted) {
  const std::string page = to_html({recorded(kHang)});
  EXPECT_EQ(count(page, R"(class="lane")"), 2);
  EXPECT_THAT(page,
              Says("</i>ranks 0-10, 12-31</th>", "</i>rank 11</th>", "the ranks parted in step 2",
                   "<b>stalled</b>", "node0 … node4 <small>5 nodes, ranks 0-9", "<div>node5</div>",
                   "GPU 1</small>rank 11", "<title>rank 11: 2.0 GiB"));
  EXPECT_THAT(page, Not(AnyOf(HasSubstr("<script"), HasSubstr("src="), HasSubstr("url("))));
}

TEST(Page, ShowsEachAttemptAndLeavesOutTheMiddleOfALongOne) {
  const std::string page = to_html({recorded(R"(
launcher: {restarts: 1}
trainer: {strategy: ddp_spawn, devices: 2, max_steps: 40}
events: [{step: 30, ranks: [1], do: signal, name: SIGUSR1}]
)")});
  EXPECT_THAT(
      page, Says("Attempt 1 of 2", "<mark>SIGUSR1</mark>", "<th>step 0</th>", "<th>step 39</th>"));
  EXPECT_THAT(page, Not(HasSubstr("<th>step 15</th>")));
}

TEST(Page, MarksNoPartingInAJobWhoseRanksAllFinish) {
  const std::string page = to_html({run_scenario(
      read_scenario("scenarios/library/silent/replicas_diverge.yaml"), {.timeline = true})});
  EXPECT_THAT(page, Says(">diverged</span>", R"(<th class="end">end</th>)"));
}

TEST(Trace, HasEachRanksCallsInRowsThatDoNotOverlap) {
  const json events = json::parse(to_trace({recorded(kHang)}))["traceEvents"];
  std::map<int, std::string> names;
  std::map<int, double> row_ends;
  std::map<std::string, std::vector<bool>> reductions;
  int64_t most_bytes = 0;
  for (const json& event : events) {
    if (event["name"] == "process_name") names[event["pid"]] = event["args"]["name"];
    if (event["ph"] == "C") most_bytes = std::max<int64_t>(most_bytes, event["args"]["bytes"]);
    if (event["ph"] != "X") continue;
    EXPECT_GT(event["ts"].get<double>(), row_ends[event["tid"]]);
    row_ends[event["tid"]] = event["ts"].get<double>() + event["dur"].get<double>();
    if (event["name"] == "all_reduce (gradients)") {
      reductions[names.at(event["pid"])].push_back(event["args"]["completed"]);
    }
  }
  EXPECT_THAT(reductions, SizeIs(32));
  EXPECT_THAT(reductions["rank 0 (node0, GPU 0)"], ElementsAre(true, true, false));
  EXPECT_THAT(reductions["rank 11 (node5, GPU 1)"], ElementsAre(true, true));
  EXPECT_NEAR(std::ranges::max(row_ends | std::views::values), 600e6, 1e6);  // NCCL's timeout.
  EXPECT_EQ(most_bytes >> 30, 2);
}

TEST(Junit, CountsAndExplainsFailures) {
  const std::string xml = to_junit({recorded("name: fine"), recorded(kHang)});
  EXPECT_THAT(xml, Says(R"(tests="2" failures="1")", R"(<testcase name="fine")",
                        R"(<failure type="deadlock")", "timed out"));
  EXPECT_EQ(count(xml, "<failure"), 1);
}

TEST(Pictures, KeepAUsersTextAsText) {
  const std::string text = "<u a=\"1\">&'\x01\xFF\uFFFF";
  ScenarioResult result{.name = text, .file = text, .unmet = {text}};
  result.report = run({.launcher = ManualLauncher{{{}}}, .timeline = true}, [&] {
    const Communicator ranks(current_host().init_process_group({}), at::kCPU);
    const ScopedLabel label(text, CallSite(text.c_str(), 1));
    ranks.process_group()->barrier()->wait();
    current_host().warn({text, text});
    throw std::runtime_error(text);
  });
  result.report.attempts.at(0).timeline.nodes.at(0).name = text;
  for (const std::string& markup :
       {to_html({result}), to_html({result, result}), to_junit({result})}) {
    EXPECT_THAT(markup, HasSubstr("&#60;u a=&#34;1&#34;&#62;&#38;&#39;\uFFFD\uFFFD\uFFFD"));
    EXPECT_EQ(count(markup, "<u "), 0);
    EXPECT_EQ(markup.find_first_of("\x01\xFF"), std::string::npos);
  }
  EXPECT_EQ(json::parse(to_trace({result}))["traceEvents"].back()["args"]["message"],
            "crashed: rank 0: <u a=\"1\">&'\x01\uFFFD\uFFFF");
}

}  // namespace
}  // namespace lockstep::test
