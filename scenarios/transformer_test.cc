// A scenario's transformer, against what Hugging Face's own Llama has recorded.

#include <fstream>

#include "lockstep/scenarios/internal/transformer_shape.h"
#include "lockstep/scenarios/scenario.h"
#include "lockstep/scenarios/scenario_error.h"
#include "lockstep/testing/internal/support.h"
#include "lockstep/testing/reference/reference.h"

namespace lockstep::test {
namespace {

using nlohmann::json;

const std::string kFolder = "testing/reference/llama/";

json reference_job(int replicate, int shard, int tensor, int pipeline) {
  const json recorded = read_reference("llama/training");
  return {{"cluster", {{"gpus_per_node", replicate * shard * tensor * pipeline}}},
          {"trainer",
           {{"strategy",
             {{"name", "mesh"},
              {"replicate", replicate},
              {"shard", shard},
              {"tensor", tensor},
              {"pipeline", pipeline},
              {"microbatches", 2}}},
            {"precision", 64},
            {"gradient_clip_val", recorded["gradient_clip_val"]}}},
          {"model",
           {{"transformer", "config.json"},
            {"weights", "model.safetensors"},
            {"optimizer", recorded["optimizer"]}}},
          {"data",
           {{"batch_size", recorded["global_batch"].get<int>() / replicate / shard},
            {"train", {{"inputs", recorded["inputs"]}, {"targets", recorded["targets"]}}}}}};
}

Report run_job(const json& job, RunMode mode = RunMode::kSim) {
  return run_scenario(parse_scenario(job.dump(), kFolder + "job.json"), {.mode = mode}).report;
}

void expect_the_recorded_weights(const json& job, RunMode mode = RunMode::kSim) {
  SCOPED_TRACE(job["trainer"].dump());
  const Report report = run_job(job, mode);
  ASSERT_THAT(report, AllOf(Completed(), HasEqualReplicas()));
  EXPECT_THAT(report.findings, IsEmpty());
  // The file is read by hand here, so that no reader of Lockstep's stands on both sides.
  std::string bytes = DiskFileSystem().read(kFolder + "final.safetensors");
  uint64_t length = 0;
  std::memcpy(&length, bytes.data(), sizeof length);
  const json header = json::parse(bytes.substr(8, length));
  ASSERT_EQ(report.weights.size(), header.size());
  for (const auto& [name, tensor] : report.weights) {
    char* start = &bytes[8 + length + header.at(name)["data_offsets"][0].get<size_t>()];
    EXPECT_LT(distance(tensor, at::from_blob(start, tensor.sizes())), 1e-5) << name;
  }
}

TEST(Transformer, MatchesHuggingFaceOnEveryMeshOfEightGpus) {
  int count = 0;
  for (const int tensor : {1, 2, 4}) {
    for (const int pipeline : {1, 2, 4}) {
      for (int shard = 1; shard * tensor * pipeline <= 8; shard *= 2, ++count) {
        json job = reference_job(8 / shard / tensor / pipeline, shard, tensor, pipeline);
        job["model"]["recompute"] = std::array{"none", "selective", "full"}[count % 3];
        if (count % 2 == 0) job["trainer"]["precision"] = 32;
        expect_the_recorded_weights(job);
      }
    }
  }
  EXPECT_EQ(count, 18);
}

TEST(Transformer, MatchesHuggingFaceOnRealProcessesAndWithSizesGivenAsKeys) {
  json job = reference_job(1, 2, 2, 2);
  expect_the_recorded_weights(job, RunMode::kProcess);
  job = reference_job(2, 2, 1, 1);
  job["cluster"].clear();
  job["trainer"]["devices"] = 4;
  job["model"]["transformer"] = {{"layers", 4},         {"width", 32},     {"heads", 8},
                                 {"kv_heads", 4},       {"ffn_width", 24}, {"vocabulary", 50},
                                 {"attention", "plain"}};
  expect_the_recorded_weights(job, RunMode::kProcess);
}

TEST(Transformer, MatchesHuggingFaceWithReplicasInOneProcess) {
  json job = reference_job(1, 1, 1, 1);
  job["cluster"]["gpus_per_node"] = 3;
  job["trainer"]["strategy"] = "dp";
  expect_the_recorded_weights(job);
}

TEST(Transformer, MatchesHuggingFaceWhenKilledAndRestartedOnAnotherMesh) {
  for (const char* format : {"sharded", "single"}) {
    for (const json& later : {reference_job(2, 1, 4, 1), reference_job(1, 2, 1, 3)}) {
      json job = reference_job(1, 2, 2, 2);
      job["trainer"]["checkpoint"] = {
          {"every_n_train_steps", 1}, {"format", format}, {"background", true}};
      // The second save has waited for the first.
      job["events"] = {{{"step", 2}, {"ranks", {5}}, {"do", "kill"}}};
      job["launcher"] = {{"restarts", 1},
                         {"after_restart",
                          {{"cluster", later["cluster"]},
                           {"trainer", {{"strategy", later["trainer"]["strategy"]}}}}}};
      expect_the_recorded_weights(job);
      EXPECT_THAT(run_job(job).rank(0).output, HasSubstr("Resuming from"));
    }
  }
}

TEST(Transformer, LogsTheRecordedLossOfTheWholeStep) {
  json job = reference_job(1, 2, 2, 2);
  job["trainer"]["max_steps"] = 1;
  job["trainer"]["accumulate_grad_batches"] = 2;
  job["data"]["batch_size"] = 4;
  EXPECT_NEAR(run_job(job).metrics.at("train_loss"),
              read_reference("llama/training")["losses"][0].get<double>(), 1e-5);
}

TEST(Transformer, StartsFromTheSameWeightsOnAnyMeshAndHasAsManyAsItSays) {
  json job = json::parse(R"({"trainer": {"max_steps": 1}, "model": {"optimizer": {"lr": 0},
      "transformer": {"gated": false, "tied_embeddings": true, "vocabulary": 33}}})");
  const at::Tensor alone = weights_of(run_job(job));
  EXPECT_EQ(alone.numel(), 33 * 32 + 2 * (4 * 32 * 32 + 2 * 32 * 128 + 2 * 32) + 32);
  job["cluster"]["gpus_per_node"] = 12;
  job["trainer"]["strategy"] = {{"name", "mesh"}, {"tensor", 2}, {"pipeline", 2}};
  EXPECT_TRUE(weights_of(run_job(job)).equal(alone));
}

TEST(Transformer, ABadConfigurationOrDataIsRefusedByName) {
  const auto refusal = [](const std::string& config, const std::string& more = "") {
    const ScratchFolder folder;
    std::ofstream(folder.path() / "config.json") << config;
    try {
      parse_scenario("model: {transformer: config.json" + more + "}", folder.path() / "job.yaml");
    } catch (const ScenarioError& error) {
      return std::string(error.what());
    }
    return std::string("accepted");
  };
  const json good = json::parse(std::ifstream(kFolder + "config.json"));
  const auto with = [&](const char* key, const json& value) {
    json changed = good;
    changed[key] = value;
    return changed.dump();
  };
  EXPECT_EQ(refusal("\xEF\xBB\xBF" + good.dump(2) + "\r\n"), "accepted");
  EXPECT_THAT(refusal("{"), Says("config.json", "not JSON"));
  EXPECT_THAT(refusal(with("hidden_size", nullptr)), Says("hidden_size is missing"));
  EXPECT_THAT(refusal(with("num_hidden_layers", 1e30)), Says("num_hidden_layers", "4096"));
  EXPECT_THAT(refusal(with("model_type", "mixtral")), Says("mixtral"));
  EXPECT_THAT(refusal(with("num_key_value_heads", 3)), Says("8", "3 kv_heads"));
  EXPECT_THAT(refusal(with("rope_scaling", {{"rope_type", "yarn"}})), Says("yarn"));
  EXPECT_THAT(refusal(good.dump(), ", weights: none.safetensors"), Says("none.safetensors"));
  EXPECT_THAT(
      refusal(with("vocab_size", 51), ", weights: " + std::filesystem::absolute(kFolder).string()),
      Says("[50, 32]", "[51, 32]"));
  EXPECT_THAT(refusal(good.dump(), "}\ndata: {train: {inputs: [[1, 50]], targets: [[1, -100]]}"),
              Says("inputs[0] has 50", "0 to 49"));
}

// The values are those of Transformers' ROPE_INIT_FUNCTIONS["llama3"].
TEST(Transformer, ScalesRotaryFrequenciesAsLlama3Does) {
  const internal::TransformerShape shape{
      .head_width = 8,
      .rope_theta = 500000,
      .rope_scaling = {{"rope_type", "llama3"},
                       {"factor", 8},
                       {"low_freq_factor", 1},
                       {"high_freq_factor", 4},
                       {"original_max_position_embeddings", 8192}}};
  EXPECT_THAT(
      internal::rotary_frequencies(shape),
      Pointwise(DoubleNear(1e-8), std::array{1.000000000, 0.037606031, 0.000524846, 0.000006648}));
}

}  // namespace
}  // namespace lockstep::test
