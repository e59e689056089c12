#include "lockstep/scenarios/scenario.h"

#include <fstream>

#include <nlohmann/json.hpp>

#include "lockstep/scenarios/internal/units.h"
#include "lockstep/testing/internal/support.h"
#include "lockstep/testing/reference/reference.h"

namespace lockstep::test {
namespace {

using nlohmann::json;

ScenarioResult run_text(const std::string& text, const ScenarioOptions& options = {}) {
  return run_scenario(parse_scenario(text), options);
}

std::string report_of(const std::string& text, const ScenarioOptions& options = {}) {
  return to_json({run_text(text, options)}, /*with_weights=*/true);
}

void expect_refused(const std::string& text, const Matcher<const std::string&>& message) {
  EXPECT_THAT([&] { parse_scenario(text, "a.yaml"); }, ThrowsMessage<ScenarioError>(message))
      << text.substr(0, 200);
}

TEST(Library, EveryScenarioEndsAsItExpectsUnderSeveralSchedules) {
  const auto files = find_scenarios("scenarios/library");
  EXPECT_GE(files.size(), 30);
  for (const auto& file : files) {
    for (const uint64_t seed : {0, 1, 2}) {
      const ScenarioResult result = run_scenario(read_scenario(file), {.seed = seed});
      EXPECT_TRUE(result.passed()) << result;
    }
  }
}

TEST(Formats, AVersionOneScenarioStillRunsAndItsReportKeepsEveryField) {
  const ScenarioResult result = run_scenario(read_scenario("scenarios/samples/scenario-v1.yaml"));
  EXPECT_TRUE(result.passed()) << result;
  const json now = json::parse(to_json({result}, /*with_weights=*/true)).flatten();
  const json then = json::parse(std::ifstream("scenarios/samples/report-v1.json")).flatten();
  for (const auto& [field, value] : then.items()) {
    ASSERT_TRUE(now.contains(field)) << field;
    EXPECT_STREQ(now[field].type_name(), value.type_name()) << field;
  }
}

TEST(Report, IsTheSameForOneSeedAndHasAnotherScheduleForAnother) {
  const std::string text = R"(
    cluster: {nodes: 2, gpus_per_node: 2}
    trainer: {num_nodes: 2, strategy: ddp, max_steps: 3, checkpoint: {every_n_train_steps: 1}}
    model: {layers: [{linear: [4, 4]}, {dropout: 0.5}, {linear: [4, 2]}]}
    data: {shuffle: true})";
  const std::string first = report_of(text);
  for (int i = 1; i < 20; ++i) ASSERT_EQ(report_of(text), first);
  const json one = json::parse(first)[0];
  EXPECT_EQ(one["world_size"], 4);
  const json other = json::parse(report_of(text, {.seed = 1}))[0];
  EXPECT_NE(other["trace_digest"], one["trace_digest"]);
  EXPECT_EQ(other["weights"], one["weights"]);
  EXPECT_NE(json::parse(report_of(text + "\n    job_seed: 1"))[0]["weights"], one["weights"]);
}

TEST(Report, WritesNumbersThatAreNotFiniteAsText) {
  const ScenarioResult result =
      run_text("{events: [{do: nan_loss}], expect: {metrics: {train_loss: .nan}}}");
  EXPECT_TRUE(result.passed()) << result;
  EXPECT_EQ(json::parse(to_json({result}))[0]["metrics"]["train_loss"], "nan");
}

TEST(Expect, NamesEverythingThatDidNotHold) {
  EXPECT_THAT(run_text(R"(
      expect:
        outcome: deadlock
        world_size: 1
        metrics: {train_loss: 123, other: 1}
        ranks: {0: {physical_gpu: null, steps: 31}, 1: {}}
        message_contains: [normally, absent]
        findings: [idle_gpus])")
                  .unmet,
              UnorderedElementsAre(
                  Says("outcome", "completed", "deadlock"), Says("metrics.train_loss", "123"),
                  Says("metrics.other", "missing"), Says("ranks.0.steps is 32", "31"),
                  Says("no rank 1"), Says("absent"), Says("idle_gpus")));
  EXPECT_THAT(run_text("events: [{do: throw}]").unmet, ElementsAre(Says("crashed", "completed")));
}

TEST(Scenario, TrainsToPyTorchsWeights) {
  const json file = read_reference("training");
  for (const json& recorded : file["cases"]) {
    if (recorded["model"] != "mlp") continue;
    json optimizer = recorded["optimizer_args"];
    optimizer.update(
        {{"kind", recorded["optimizer"]}, {"zero_redundancy", recorded.contains("zero")}});
    json scenario{
        {"cluster", {{"gpus_per_node", recorded["world_size"]}}},
        {"trainer",
         {{"strategy", "ddp"},
          {"precision", 64},
          {"max_epochs", recorded["epochs"]},
          {"accumulate_grad_batches", recorded.value("accumulate", 1)},
          {"gradient_clip_val", recorded.value("clip_norm", 0.0)}}},
        {"model",
         {{"layers", json::parse(R"([{"linear": [8, 16]}, "tanh", {"linear": [16, 4]}])")},
          {"loss", recorded["loss_function"]},
          {"optimizer", optimizer},
          {"scheduler", recorded.value("step_lr", json())}}},
        {"data",
         {{"batch_size", recorded["batch_size"]},
          {"train",
           {{"inputs", file["data"]["x"]},
            {"targets", file["data"][recorded["loss_function"] == "mse" ? "y" : "label"]}}}}}};
    const std::map<std::string, std::string> names{{"0.weight", "fc1.weight"},
                                                   {"0.bias", "fc1.bias"},
                                                   {"2.weight", "fc2.weight"},
                                                   {"2.bias", "fc2.bias"}};
    for (const auto& [ours, theirs] : names)
      scenario["model"]["weights"][ours] = file["initial_weights"][theirs];
    const json weights = json::parse(report_of(scenario.dump()))[0]["weights"];
    for (const auto& [ours, theirs] : names) {
      EXPECT_THAT(weights[ours].get<std::vector<double>>(),
                  Pointwise(DoubleNear(1e-10),
                            recorded["final_weights"][theirs].get<std::vector<double>>()))
          << recorded["name"];
    }
  }
}

TEST(Scenario, ReachesTheTrainersOptions) {
  const auto steps = [](const std::string& text) {
    const ScenarioResult result = run_text(text);
    EXPECT_THAT(result.report, Completed());
    return result.report.rank(0).steps;
  };
  EXPECT_EQ(steps(""), 32);
  EXPECT_EQ(steps("trainer: {max_steps: 40}"), 40);
  EXPECT_EQ(steps("trainer: {limit_train_batches: 1.0}"), 32);
  EXPECT_EQ(steps("trainer: {limit_train_batches: 1}"), 1);
  EXPECT_EQ(steps("trainer: {limit_train_batches: 0.25, max_epochs: 2, precision: bf16-mixed}"),
            16);
  EXPECT_EQ(steps("trainer: {fast_dev_run: true, precision: 16-mixed}"), 1);
  EXPECT_EQ(steps("{trainer: {max_epochs: 9, early_stopping: {monitor: val_loss, patience: 2}},"
                  " model: {optimizer: {lr: 0}}, data: {val: {samples: 3}}}"),
            3 * 32);
  const auto weights = [](const std::string& optimization) {
    return weights_of(run_text("{trainer: {max_epochs: 2}, model: {scheduler: {kind: cosine, "
                               "t_max: 2}, optimization: " +
                               optimization + "}}")
                          .report);
  };
  EXPECT_TRUE(weights("manual").equal(weights("automatic")));
}

TEST(Scenario, ABadTrainerValueIsTheJobsOwnError) {
  for (const char* gpus :
       {"0.1", "-2", "false", "[]", "[-1]", "[null]", R"(["0"])", R"("")", "[1, 1]", "{}"}) {
    EXPECT_THAT(
        run_text(std::string("{cluster: {gpus_per_node: 16}, trainer: {gpus: ") + gpus + "}}")
            .report,
        EndedIn(Outcome::kMisconfigured, HasSubstr("gpus")))
        << gpus;
  }
  EXPECT_THAT(run_text("trainer: {max_steps: many}").report,
              EndedIn(Outcome::kMisconfigured, Says("max_steps", "many")));
  EXPECT_THAT(run_text("trainer: {strategy: {name: dpp}}").report,
              EndedIn(Outcome::kMisconfigured, Says("dpp", "ddp")));
  EXPECT_EQ(
      run_text(R"({cluster: {gpus_per_node: 4}, trainer: {gpus: "3"}})").report.rank(0).device,
      "cuda:3");
  EXPECT_EQ(run_text("{cluster: {gpus_per_node: 4}, trainer: {gpus: 3}}").report.world_size, 3);
}

TEST(Reader, TakesFilesAsPeopleSaveThem) {
  const std::string clean = report_of(
      "name: Größe\ncluster: {gpus_per_node: 2, gpu_memory: 1GiB}\ntrainer: {strategy: ddp, "
      "max_steps: 2}\n"
      "data: {shuffle: true, train: {samples: 9}, val: {samples: 9}}\n");
  for (const char* text :
       {"\xEF\xBB\xBF---\r\nname: Größe  # why\r\ncluster:\r\n  gpus_per_node: '2'\r\n  "
        "gpu_memory: 1 g\r\n"
        "launcher:\r\nevents:\r\ntrainer: {strategy: DDP, max_steps: \"2\"}\r\n"
        "data: {shuffle: Yes, train: &same {samples: 9}, val: {<<: *same}}\r\n---\r\n",
        R"({"name": "Gr\u00f6\u00dfe", "cluster": {"gpus_per_node": 2, "gpu_memory": 1073741824},)"
        "\n\t"
        R"("launcher": {"kind": "Local"}, "trainer": {"strategy": {"name": "ddp"}, "max_steps": 2},
               "data": {"shuffle": true, "train": {"samples": 9}, "val": {"samples": 9}}})"}) {
    EXPECT_EQ(report_of(text), clean);
  }
}

TEST(Reader, NamesFileLineAndCause) {
  expect_refused("name: a\ncluster: {nodes: 1\nseed: 2", Says("a.yaml:3", "broken YAML"));
  expect_refused("cluster:\n\tnodes: 1\n\tgpus_per_node: 2", Says("indented with a tab"));
  expect_refused("name:\u00A0a\nseed: 1", Says("no-break space"));
  expect_refused("name: a\rseed: 1\r", Says("carriage return"));
  expect_refused("```yaml\nseed: 1\n```", Says("a.yaml:1", "Markdown fence"));
  expect_refused("name: a\ncluster:\n  gpus_per_nod: 2",
                 Says("a.yaml:3", "gpus_per_nod", "\"gpus_per_node\""));
  expect_refused("trainer:\n  strategy: {nme: ddp}", Says("a.yaml:2", "nme", "\"name\""));
  expect_refused("seed: 1\nname: a\nseed: 2", Says("a.yaml:3", "duplicate", "line 1"));
  expect_refused("seed: 1\n---\nseed: 2", Says("a.yaml:3", "second YAML document"));
  expect_refused("version: 2\nfuture: 1", Says("a.yaml:1", "format version 2"));
  expect_refused("- a", Says("must be a map"));
  expect_refused("\ncluster: {gpu_memory: 80 gigs}", Says("a.yaml:2", "80 gigs", "80GiB"));
  expect_refused("cluster: {nodes: 0}", Says("nodes", "from 1"));
  expect_refused("cluster: {nodes: 'a[1-'}", Says("a.yaml:1", "a[1-"));
  expect_refused("cluster: {nodes: 3, gpus_per_node: [1, 2]}", Says("2 counts for 3 nodes"));
  expect_refused("launcher: {options: -N2}", Says("launcher.options", "slurm", "local"));
  expect_refused("launcher: {kind: slurm, script: none.sh}", Says("none.sh does not exist"));
  expect_refused("model:\n  layers:\n  - linear: [4, 5]\n  - linear: [6, 2]",
                 Says("a.yaml:4", "takes 6", "gives 5"));
  expect_refused("model: {weights: {0.bias: [1]}}", Says("0.bias has 1 values", "needs 2"));
  expect_refused("model: {metrics: [nope]}", Says("nope"));
  expect_refused("data: {train: {inputs: [[1]], targets: [[1, 2]]}}",
                 Says("inputs[0] has 1 values", "32"));
  expect_refused("events:\n- {do: kill}\n- {do: stall}", Says("a.yaml:3", "needs duration"));
  expect_refused("events: [{do: kill, shape: [1]}]", Says("shape", "all_reduce"));
  EXPECT_THAT([] { read_scenario("no/such.yaml"); },
              Refuses<ScenarioError>("no/such.yaml", "No such file"));
}

TEST(Reader, TakesJsonAsPythonAndEditorsWriteIt) {
  EXPECT_EQ(parse_scenario(R"({"$schema": "a.json", "name": "\ud83d\ude80 \\ud83d\u00e9"})").name,
            "\xF0\x9F\x9A\x80 \\ud83d\xC3\xA9");
}

TEST(Reader, NamesWhatWouldOtherwiseBeMisread) {
  expect_refused("cluster:\n  env:\n    CUDA_VISIBLE_DEVICES:\n", Says("a.yaml:3", "no value"));
  expect_refused("expect:\n  message_contains: #11\n", Says("a.yaml:2", "no value"));
  expect_refused("cluster: {nodes: 2 nodes}", Says("a host list or a count"));
  expect_refused("#!/bin/bash\n#SBATCH -N 2\nsrun ./train\n", Says("lockstep check"));
  expect_refused("apiVersion: v1\nkind: PyTorchJob\n", Says("lockstep check"));
}

TEST(Scenario, AnEventThatNeverFiresIsAFinding) {
  const auto findings = [](const std::string& event) {
    return run_text("{trainer: {devices: 2, max_steps: 2}, events: [" + event + "]}").report;
  };
  const auto unfired = HasFinding("event_never_fired");
  EXPECT_THAT(findings("{step: 1, ranks: [2], do: stall, duration: 1s}"), unfired);
  EXPECT_THAT(findings("{step: 2, ranks: [1], do: stall, duration: 1s}"), unfired);
  EXPECT_THAT(findings("{step: 1, ranks: [1], do: stall, duration: 1s}"), ::testing::Not(unfired));
}

TEST(Reader, RefusesWhatIsPastItsLimits) {
  expect_refused(std::string(5 << 20, ' '), Says("4 MiB"));
  expect_refused("events: [" + std::string(1'000'001, ',') + "]", Says("1000000 lines, commas"));
  expect_refused("name: " + std::string(100000, '['), Says("nest"));
  expect_refused("cluster: &a {<<: *a}", Says("merges nest"));
  expect_refused("cluster: {nodes: 'n[1-99999999]'}", Says("a.yaml:1"));
  expect_refused("model: {layers: [{linear: [100000, 100000]}]}", Says("parameters"));
  expect_refused("data: {train: {samples: 99999999}}", Says("values"));
  std::string row;
  std::string rows;
  for (int i = 0; i < 2000; ++i) {
    row += "1,";
    rows += "*r,";
  }
  expect_refused("data: {train: {inputs: [&r [" + row + "], " + rows + "]}}",
                 Says("aliases expanded"));
}

TEST(Scenario, MoreRanksThanAnyMachineHoldsAreRefusedWithTheLimit) {
  EXPECT_THAT(run_text("{cluster: {nodes: 2}, trainer: {devices: 65536, num_nodes: 65}}").report,
              EndedIn(Outcome::kMisconfigured, Says("4259840 processes", "can simulate")));
}

TEST(Units, AreDecimalOrBinaryAsWritten) {
  EXPECT_EQ(internal::parse_bytes("80GB"), 80'000'000'000);
  EXPECT_EQ(internal::parse_bytes("80G"), int64_t{80} << 30);
  EXPECT_EQ(internal::parse_bytes("1.5 mib"), 3 << 19);
  EXPECT_EQ(internal::parse_seconds("1h 30m"), 5400);
  EXPECT_EQ(internal::parse_seconds("250ms"), 0.25);
  EXPECT_EQ(internal::parse_seconds("45"), 45);
  for (const char* text : {"", "G", "-1", "1,5G", "1G2", "1e99", "nan"})
    EXPECT_FALSE(internal::parse_bytes(text)) << text;
  for (const char* text : {"", "1h30", "1:30", "-5s", "1.2.3", "1e30s"})
    EXPECT_FALSE(internal::parse_seconds(text)) << text;
}

TEST(Scenario, AnEventThatNeverHappensFailsItByName) {
  const std::string saves = "checkpoint: {every_n_train_steps: 3}";
  const std::string sharded = "strategy: {name: zero, stage: 3}";
  for (const auto& [trainer, event, cause] : std::vector<std::array<std::string, 3>>{
           {saves, "step: 1, ranks: [1], do: kill_during_checkpoint", "rank 1: no checkpoint"},
           {saves, "step: 3, ranks: [0], do: kill_during_checkpoint", "rank 0: no checkpoint"},
           {"", "do: kill_during_checkpoint", "any rank: no checkpoint"},
           {"", "step: 4, do: kill", "any rank: no batch began"},
           {"", "ranks: [2], do: throw", "rank 2: the job has 2 ranks"},
           {"", "ranks: [1, 2], do: stall, duration: 1s", "rank 2: the job has 2 ranks"},
           {"", "ranks: [0, 1], do: partition", "no rank on the other side"},
           {sharded, "ranks: [0], do: perturb_weights", "rank 0: no whole parameter"}}) {
    const std::string text = fmt::format(
        "model: {{layers: [{{linear: [4, 4]}}, {{linear: [4, 2]}}]}}\n"
        "trainer: {{devices: 2, max_steps: 4, {}}}\nevents: [{{{}}}]\n",
        trainer, event);
    const std::string name = event.substr(event.find("do: ") + 4, 4);
    for (const RunMode mode : {RunMode::kSim, RunMode::kProcess}) {
      EXPECT_THAT(run_text(text, {.mode = mode}).unmet,
                  ElementsAre(Says("The event " + name, "scenario.yaml:3", cause)))
          << text;
    }
    EXPECT_TRUE(run_text(text + "expect: {findings: [event_never_fired]}").passed()) << text;
  }
}

TEST(Scenario, FailingForAnotherReasonIsNoExcuseForAnEvent) {
  EXPECT_THAT(
      run_text("{events: [{do: throw}, {step: 1, do: kill}], expect: {outcome: crashed}}").unmet,
      ElementsAre(Says("The event kill", "step 1")));
}

TEST(Scenario, AnEventThatStopsTheJobNeedNotReachAllItsRanks) {
  for (const char* action : {"kill", "throw", "kill_during_checkpoint"}) {
    for (const RunMode mode : {RunMode::kSim, RunMode::kProcess}) {
      const ScenarioResult result = run_text(
          fmt::format("{{launcher: {{restarts: 1}}, trainer: {{devices: 3, max_steps: 3, "
                      "checkpoint: {{}}}},"
                      " events: [{{step: 1, ranks: [0, 2], do: {}}}], expect: {{restarts: 1}}}}",
                      action),
          {.mode = mode});
      EXPECT_TRUE(result.passed()) << result;
    }
  }
}

TEST(Scenario, ADiagnosisPointsIntoItsFileOrNowhere) {
  int pointers = 0;
  for (const auto& file : find_scenarios("scenarios/library")) {
    const Report report = run_scenario(read_scenario(file), {.timeline = true}).report;
    std::ostringstream text;
    text << report;
    for (const Lane& lane : report.attempts.front().timeline.lanes) {
      for (const Span& span : lane.spans) text << span.site << '\n';
    }
    EXPECT_THAT(text.str(), ::testing::Not(AnyOf(Says(".cc:"), Says(".h:"), Says("compile with"))))
        << file;
    pointers += report.message.find(file.filename().string() + ":") != std::string::npos ? 1 : 0;
  }
  EXPECT_GT(pointers, 5);
  EXPECT_THAT(run_text("data: {train: {batches_per_rank: [5, 3]}}\ntrainer: {devices: 2}").report,
              EndedIn(Outcome::kDeadlock, Says("float32[66] on cpu  scenario.yaml:2")));
}

TEST(Scenario, TakesTheOptionsForOutput) {
  EXPECT_THAT(run_text("trainer: {enable_model_summary: true}").report.rank(0).output, Says("66"));
  EXPECT_THAT(run_text("trainer: {enable_progress_bar: true}").report.rank(0).output,
              Says("32/32"));
  EXPECT_THAT(run_text("trainer: {logger: true, log_every_n_steps: 2}").report, Completed());
  EXPECT_THAT(run_text("trainer: {log_every_n_steps: 0}").report,
              EndedIn(Outcome::kMisconfigured, Says("log_every_n_steps", "at least 1")));
  const auto resumed = [](const std::string& options) {
    return run_text(
               "{launcher: {restarts: 1}, events: [{step: 40, do: kill}], trainer: {max_epochs: "
               "2, " +
               options + "}}")
        .report.rank(0)
        .output;
  };
  EXPECT_THAT(resumed("enable_checkpointing: true, default_root_dir: runs/a"),
              Says("runs/a/", "step 32"));
  EXPECT_THAT(resumed("enable_checkpointing: true, logger: true"), Says("version_0"));
  EXPECT_THAT(resumed("checkpoint: {every_n_epochs: 2}"), IsEmpty());
  const ScratchFolder outside;
  EXPECT_THAT(resumed("checkpoint: {dirpath: '" + outside.path().string() + "'}"), Says("step 32"));
  EXPECT_TRUE(std::filesystem::is_empty(outside.path()));
}

TEST(Scenario, NullUnsetsAnOption) {
  // An epoch has 32 batches, so an interval of 40 can only be counted across epochs.
  const std::string text =
      "{data: {val: {samples: 2}}, trainer: {max_steps: 40, val_check_interval: 40";
  EXPECT_THAT(run_text(text + "}}").report, EndedIn(Outcome::kMisconfigured));
  EXPECT_THAT(run_text(text + ", check_val_every_n_epoch: null}}").report.metrics,
              Contains(Key("val_loss")));
  EXPECT_EQ(run_text("{trainer: {max_steps: 3}, events: [{step: 1, do: kill}],"
                     " launcher: {restarts: 1, after_restart: {trainer: {max_steps: null}}}}")
                .report.rank(0)
                .steps,
            32);
}

TEST(Expect, ResumesExactlyComparesWithARunWithoutTheFaults) {
  const auto unmet = [](const std::string& events) {
    return run_text("{launcher: {restarts: 1}, expect: {resumes_exactly: true}, events: [" +
                    events + "], trainer: {max_steps: 6, checkpoint: {every_n_train_steps: 2}}}")
        .unmet;
  };
  EXPECT_THAT(unmet("{step: 3, do: kill}"), IsEmpty());
  // Going back to step 2 undoes what the first event did.
  EXPECT_THAT(unmet("{step: 2, do: perturb_weights}, {step: 3, do: kill}"),
              ElementsAre(Says("resumes_exactly", "0.weight differs")));
  EXPECT_THAT(unmet(""), ElementsAre(Says("never restarted")));
}

}  // namespace
}  // namespace lockstep::test
