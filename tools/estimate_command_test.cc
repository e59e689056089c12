#include "lockstep/tools/estimate_command.h"

#include <fstream>

#include <gmock/gmock.h>

#include "lockstep/scenarios/estimate.h"
#include "lockstep/testing/scratch_folder.h"
#include "lockstep/tools/calibration/published.h"

namespace lockstep::tools {
namespace {

using calibration::Json;
using ::testing::HasSubstr;
using ::testing::ThrowsMessage;

class EstimateCommand : public ::testing::Test {
 protected:
  std::string write(const std::string& name, const std::string& text) const {
    std::ofstream(folder.path() / name) << text;
    return folder.path() / name;
  }
  static Json report(EstimateArguments arguments, int status) {
    std::ostringstream out;
    arguments.json = true;
    EXPECT_EQ(estimate_command(arguments, out), status);
    return Json::parse(out.str()).at(0);
  }

  test::ScratchFolder folder;
  std::string config = write("config.json",
                             "\xEF\xBB\xBF"
                             R"({"hidden_size": 4096, "vocab_size": 32000,
      "intermediate_size": 11008, "num_attention_heads": 32, "num_hidden_layers": 16})");
};

TEST_F(EstimateCommand, NeedsOnlyAConfigAndExitsWithWhetherItFits) {
  const Json many = report({.file = folder.path(), .gpus = 64, .gpu = "A100-SXM-40GB"}, 0);
  EXPECT_EQ(many["strategy"]["shard"], 64);
  EXPECT_EQ(many["gpu_memory_bytes"], int64_t{40} << 30);
  const Json one = report({.file = config, .gpus = 1, .gpu = "a100-sxm-40gb"}, 1);
  for (const char* key : {"step_seconds", "tokens_per_second", "mfu", "peak_allocated_bytes",
                          "peak_reserved_bytes"}) {
    EXPECT_GT(one.at(key), 0) << key;
  }
  EXPECT_EQ(one["fits"], false);
}

TEST_F(EstimateCommand, OptionsTakeThePlaceOfAScenariosKeys) {
  const std::string file = write("job.yaml", R"(
      cluster: {gpus_per_node: 4, network: 400Gb/s}
      launcher: {kind: torchrun, options: --nproc-per-node 4}
      trainer: {strategy: {name: mesh, tensor: 2}}
      model: {transformer: config.json, weights: absent.safetensors}
      data: {sequence: 64})");
  const std::string page = folder.path() / "new" / "step.html";
  const Json changed = report({.file = file, .gpus = 16, .batch_size = 3, .html = page}, 0);
  EXPECT_EQ(changed["strategy"]["shard"], 8);
  EXPECT_EQ(changed["batch_size"], 3);
  EXPECT_TRUE(std::filesystem::exists(page));
}

TEST_F(EstimateCommand, NamesWhatIsWrongAndOverwritesNoInput) {
  const auto refused = [](const char* cause) { return ThrowsMessage<Error>(HasSubstr(cause)); };
  EXPECT_THAT([&] { report({.file = config, .gpus = 12}, 2); }, refused("--gpus-per-node"));
  EXPECT_THAT([&] { report({.file = config, .recompute = "some"}, 2); }, refused("selective"));
  EXPECT_THAT([&] { report({.file = config, .trace = config}, 2); },
              refused("a file of their own"));
  write("config.json", R"({"hidden_size": 4096,)");
  EXPECT_THAT([&] { report({.file = config}, 2); }, refused("is not JSON"));
}

// tools/calibration measures all, and holds them out. This keeps the quick ones from drifting.
TEST(PublishedRuns, AreNearTheirEstimates) {
  const Json published = Json::parse(std::ifstream(calibration::kPublishedFile));
  std::vector<double> errors;
  for (const Json& run : published["runs"]) {
    if (run["mesh"]["pipeline"] > 2 || run["model"]["layers"] > 32 || !run["fits"]) continue;
    const double seconds = test::estimate(calibration::scenario_of(run)).step_seconds;
    errors.push_back(std::abs(seconds / run["step_seconds"].get<double>() - 1));
  }
  EXPECT_GT(errors.size(), 15);
  EXPECT_LT(calibration::percentile(errors, 0.5), 0.125);
}

}  // namespace
}  // namespace lockstep::tools
