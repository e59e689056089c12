#include "lockstep/scenarios/estimate.h"

#include <fmt/format.h>
#include <gmock/gmock.h>
#include <nlohmann/json.hpp>

#include "lockstep/scenarios/internal/units.h"
#include "lockstep/scenarios/registry.h"
#include "lockstep/testing/internal/support.h"

namespace lockstep::test {
namespace {

using nlohmann::json;
using ::testing::AllOf;
using ::testing::DoubleNear;
using ::testing::HasSubstr;
using ::testing::Not;
using ::testing::ThrowsMessage;

constexpr double kGiB = 1 << 30;
/// Of Llama 3 8B, as its model card gives them.
constexpr double kParameters = 8.03e9;

Scenario job(json base, const std::string& changes, Use use = Use::kEstimate) {
  base.merge_patch(json::parse(changes));
  return parse_scenario(base.dump(), "job.json", use);
}

Scenario llama(const std::string& changes = "{}") {
  return job(json::parse(R"({
    "cluster": {"nodes": 2, "gpus_per_node": 8, "gpu": "h100-sxm-80gb"},
    "trainer": {"strategy": {"name": "mesh"}, "precision": "bf16-mixed"},
    "model": {"transformer": {"layers": 32, "width": 4096, "heads": 32, "kv_heads": 8,
                              "ffn_width": 14336, "vocabulary": 128256},
              "optimizer": {"kind": "adamw"}},
    "data": {"batch_size": 1, "sequence": 4096}})"),
             changes);
}

template <typename Amount>
double share(const std::vector<Share<Amount>>& shares, const std::string& prefix) {
  double sum = 0;
  for (const auto& [name, amount] : shares) sum += name.starts_with(prefix) ? amount : 0;
  return sum;
}

auto Within(double share, double expected) { return DoubleNear(expected, share * expected); }

TEST(Estimate, AllocatesToTheByteWhatARunWithValuesDoes) {
  const json small = json::parse(R"({
    "cluster": {"gpus_per_node": 4, "gpu": "a100-sxm-40gb", "allocator": "caching"},
    "trainer": {"max_steps": 2, "gradient_clip_val": 1},
    "model": {"optimizer": {"kind": "adamw"}},
    "data": {"batch_size": 8, "train": {"samples": 256}}})");
  const std::string layers = R"("model": {"layers": [{"linear": [300, 500]}, {"batch_norm": 500},
      "relu", {"dropout": 0.1}, {"linear": [500, 700]}, "tanh", {"linear": [700, 9]}])";
  const std::string transformer = R"("data": {"sequence": 16},
      "model": {"transformer": {"width": 64, "vocabulary": 301, "tied_embeddings": true})";
  for (const auto& [trainer, model] : std::vector<std::pair<std::string, std::string>>{
           {R"("strategy": "single", "precision": 64)", layers},
           {R"("strategy": "dp")", layers},
           {R"("strategy": "ddp2")", layers},
           {R"("strategy": "ddp", "accumulate_grad_batches": 4, "sync_batchnorm": true)", layers},
           {R"("strategy": "ddp_spawn")", layers + R"(, "optimizer": {"zero_redundancy": true})"},
           {R"("strategy": {"name": "zero", "stage": 1})", layers},
           {R"("strategy": {"name": "zero", "stage": 2})", layers},
           {R"("strategy": {"name": "zero", "stage": 3})", layers},
           {R"("strategy": {"name": "pipeline", "balance": [4, 3], "microbatches": 2})", layers},
           {R"("strategy": "ddp", "precision": "bf16-mixed")", transformer},
           {R"("strategy": "mesh", "precision": "bf16-mixed")",
            transformer + R"(, "recompute": "full")"},
           {R"("strategy": {"name": "mesh", "replicate": 2, "tensor": 2})",
            transformer + R"(, "recompute": "selective")"},
           {R"("strategy": {"name": "mesh", "pipeline": 2, "microbatches": 4, "stage": 1})",
            transformer}}) {
    const Scenario scenario =
        job(small, fmt::format(R"({{"trainer": {{{}}}, {}}}}})", trainer, model), Use::kRun);
    const ScenarioResult run = run_scenario(scenario, {.mode = RunMode::kSim});
    ASSERT_TRUE(run.passed()) << run;
    const auto peak = &RankReport::peak_gpu_bytes;
    EXPECT_EQ(estimate(scenario).peak_allocated_bytes,
              std::ranges::max(run.report.ranks, {}, peak).*peak)
        << trainer;
  }
}

TEST(Estimate, OneRankOfEachStageAndAFewMicrobatchesStandForAll) {
  for (const char* strategy : {R"({"tensor": 2, "pipeline": 3, "microbatches": 8, "stage": 1})",
                               R"({"replicate": 3, "microbatches": 4})"}) {
    const Scenario scenario = llama(fmt::format(
        R"({{"cluster": {{"nodes": 3, "gpus_per_node": 4}}, "data": {{"batch_size": 8}},
            "trainer": {{"strategy": {}, "accumulate_grad_batches": 4}},
            "model": {{"transformer": {{"layers": 3, "vocabulary": 8000}}}}}})",
        strategy));
    const Estimate whole = estimate(scenario, {.in_full = true});
    const Estimate shortened = estimate(scenario);
    EXPECT_THAT(shortened.step_seconds, Within(0.005, whole.step_seconds)) << strategy;
    EXPECT_THAT(shortened.mfu, Within(0.005, whole.mfu));
    EXPECT_THAT(static_cast<double>(shortened.peak_allocated_bytes),
                Within(0.005, static_cast<double>(whole.peak_allocated_bytes)));
  }
}

TEST(Estimate, CountsTokensAndArithmeticAsPalmsFormulaDoesWithOrWithoutRecomputation) {
  const double per_token = 6 * (kParameters - 128256 * 4096.0) + 12.0 * 32 * 4096 * 4096;
  const Estimate plain = estimate(llama());
  const Estimate recomputed = estimate(llama(R"({"model": {"recompute": "full"}})"));
  for (const Estimate& each : {plain, recomputed}) {
    EXPECT_THAT(each.tokens_per_second * each.step_seconds, Within(1e-9, 16 * 4096));
    EXPECT_THAT(each.mfu, Within(0.001, per_token * each.tokens_per_second / (16 * 989e12)));
    EXPECT_THAT(share(each.seconds, ""), Within(1e-9, each.step_seconds));
    EXPECT_EQ(share(each.bytes, ""), each.peak_allocated_bytes);
  }
  EXPECT_GT(recomputed.step_seconds, 1.1 * plain.step_seconds);
  EXPECT_LT(share(recomputed.bytes, "activations"), share(plain.bytes, "activations") / 4);
}

TEST(Estimate, SaysWhatAJobThatDoesNotFitWouldNeed) {
  const Estimate replicated = estimate(llama(
      R"({"trainer": {"strategy": {"name": "ddp"}, "precision": 32}, "data": {"sequence": 8}})"));
  EXPECT_FALSE(replicated.fits);
  EXPECT_THAT(share(replicated.bytes, "optimizer state"), Within(0.001, 8 * kParameters));
  EXPECT_THAT(share(replicated.bytes, "weights"), Within(0.001, 4 * kParameters));
  // The parameters' own, and their copies in the buckets.
  EXPECT_THAT(share(replicated.bytes, "gradients"), Within(0.001, 8 * kParameters));
  EXPECT_GT(replicated.needed_bytes, replicated.peak_reserved_bytes);
  EXPECT_GT(replicated.step_seconds, 0);

  const Estimate sharded = estimate(llama());
  EXPECT_TRUE(sharded.fits);
  EXPECT_THAT(share(sharded.bytes, "weights"), Within(0.01, 4 * kParameters / 16));
  EXPECT_FALSE(estimate(llama(R"({"cluster": {"gpu_memory": "20GiB"}})")).fits);
}

TEST(Estimate, APipelinesBubbleComesOutAsItsFormulaSays) {
  for (const int microbatches : {4, 32}) {
    const Estimate piped = estimate(llama(fmt::format(
        R"({{"cluster": {{"nodes": 1, "gpus_per_node": 4}}, "data": {{"batch_size": {0}}},
            "trainer": {{"strategy": {{"pipeline": 4, "microbatches": {0}}}}},
            "model": {{"transformer": {{"layers": 16, "vocabulary": 64}}}}}})",
        microbatches)));
    const double passes = piped.step_seconds - share(piped.seconds, "optimizer");
    EXPECT_THAT(share(piped.seconds, "waiting") / passes,
                DoubleNear(3.0 / (microbatches + 3), 0.03));
  }
}

TEST(Estimate, GathersHideBehindKernelsUntilTheNetworkIsTooSlow) {
  const Estimate fast = estimate(llama(R"({"cluster": {"network": "3200Gb/s"}})"));
  EXPECT_LT(share(fast.seconds, "communication"), 0.15 * fast.step_seconds);
  // Two gathers of 2 bytes and a scatter of 4, for each parameter.
  const double on_the_wire = 8 * kParameters * 15 / 16 / 12.5e9;
  const Estimate slow = estimate(llama(R"({"cluster": {"network": "100Gb/s"}})"));
  EXPECT_THAT(slow.step_seconds,
              AllOf(::testing::Gt(on_the_wire), ::testing::Lt(2.5 * on_the_wire)));
}

TEST(Estimate, TakesAGpuOfTheUsersOwnAndFusedKernels) {
  const Estimate usual = estimate(llama());
  const Estimate own = estimate(llama(
      R"({"cluster": {"gpu": {"like": "h100-sxm-80gb", "name": "next", "tflops": 1978, "memory": "180GiB"}}})"));
  EXPECT_EQ(own.gpu, "next");
  EXPECT_EQ(own.gpu_memory_bytes, 180 * kGiB);
  EXPECT_THAT(share(own.seconds, "matrix") / share(usual.seconds, "matrix"),
              DoubleNear(0.55, 0.05));
  const Estimate fused = estimate(llama(R"({"model": {"fused": true}})"));
  EXPECT_LT(fused.step_seconds, usual.step_seconds);
  EXPECT_LT(fused.peak_allocated_bytes, usual.peak_allocated_bytes);
}

TEST(Estimate, SearchKeepsTheGlobalBatchAndEachLayoutIsWhatItSays) {
  const std::string smaller = R"("cluster": {"nodes": 1, "gpus_per_node": 4, "gpu_memory": "14GiB"},
      "model": {"transformer": {"layers": 8, "vocabulary": 8000})";
  const Estimate given =
      estimate(llama("{" + smaller + R"(}, "data": {"batch_size": 4}})"), {.search = true});
  EXPECT_FALSE(given.fits);
  ASSERT_GE(given.layouts->size(), 3);
  EXPECT_TRUE(std::ranges::is_sorted(*given.layouts, {}, &Estimate::step_seconds));
  const json report = json::parse(to_json(given));
  for (const json& layout : report[0]["layouts"]) {
    const Estimate again = estimate(llama(fmt::format(
        R"({{{}, "recompute": {}}}, "trainer": {{"strategy": {}}}, "data": {{"batch_size": {}}}}})",
        smaller, layout["recompute"].dump(), layout["strategy"].dump(),
        layout["batch_size"].dump())));
    EXPECT_TRUE(again.fits);
    EXPECT_EQ(again.step_seconds, layout["step_seconds"]);
    EXPECT_THAT(again.tokens_per_second * again.step_seconds, Within(1e-9, 16 * 4096));
  }
  EXPECT_THAT(::testing::PrintToString(given),
              HasSubstr("StrategyOptions{.name = \"mesh\", .stage"));
}

TEST(Estimate, SearchGoesOnPastMicrobatchesThatCannotRun) {
  const json small = json::parse(R"({"cluster": {"gpus_per_node": 2},
                                     "trainer": {"strategy": "ddp"}, "data": {"batch_size": 4}})");
  const auto name = [](const Estimate& each) { return each.strategy.name; };
  for (const char* changes : {R"({"model": {"layers": [{"linear": [8, 8]}, {"batch_norm": 8}]}})",
                              R"({"model": {"optimization": "manual"}})"}) {
    const Estimate given = estimate(job(small, changes), {.search = true});
    EXPECT_GT(std::ranges::count(*given.layouts, "mesh", name), 0) << given;
    EXPECT_EQ(std::ranges::count(*given.layouts, "ddp", name), 1) << given;
    EXPECT_THAT(given.warnings, ::testing::IsEmpty());
  }
  const Estimate alone = estimate(
      job(small, R"({"model": {"optimizer": {"zero_redundancy": true}}})"), {.search = true});
  EXPECT_THAT(::testing::PrintToString(alone),
              AllOf(HasSubstr("can run none of its meshes"), HasSubstr("{.name = \"ddp\"}")));
}

TEST(Estimate, DrawsAStepAndKeepsTheUsersTextText) {
  const Estimate drawn =
      estimate(llama(R"({"name": "<script>", "model": {"transformer": {"layers": 2}}})"),
               {.timeline = true});
  EXPECT_THAT(to_html(drawn), AllOf(HasSubstr("&#60;script&#62;"), Not(HasSubstr("<script>")),
                                    HasSubstr("all_gather (sharded parameters)")));
  const json trace = json::parse(to_trace(drawn));
  std::map<int, double> ends;
  for (const json& event : trace["traceEvents"]) {
    if (event["ph"] != "X") continue;
    EXPECT_GE(event["ts"], ends[event["tid"]]);
    ends[event["tid"]] = event["ts"].get<double>() + event["dur"].get<double>();
  }
  EXPECT_EQ(ends.size(), 2);
  EXPECT_THAT(ends.begin()->second, Within(0.001, drawn.step_seconds * 1e6));
}

TEST(Estimate, RefusesWhatCannotRun) {
  for (
      const auto& [changes, cause] : std::vector<std::pair<std::string, std::string>>{
          {R"({"trainer": {"strategy": {"tensor": 3}}})", "does not divide the job's 16"},
          {R"({"trainer": {"strategy": {"tensor": 16}}})", "8 heads"},
          {R"({"cluster": {"gpus_per_node": 0}})", "gpus_per_node above 0"},
          {R"({"cluster": {"gpus_per_node": [8, 4]}})", "one has 8 GPUs and another 4"},
          {R"({"launcher": {"kind": "mpi", "options": "-np 12"}})", "8 processes on one and 4"},
          {R"({"model": {"transformer": {"attention": "plain"}}, "data": {"sequence": 8388608}})",
           "over 64 PiB"},
          {R"({"trainer": {"num_nodes": 5}})", "num_nodes is 5, but the cluster has 2"},
          {R"({"trainer": {"strategy": {"microbatches": 3000}}, "data": {"batch_size": 3001}})",
           "this estimate needs 3000"},
          {R"({"trainer": {"accelerator": "cpu"}})", "uses GPUs"},
          {R"({"cluster": {"gpu": "h100"}})", "h100-sxm-80gb"},
          {R"({"cluster": {"network": 400}})", "400Gb/s"},
          {R"({"trainer": {"accumulate_grad_batches": 1000000000}, "model": {"transformer": {"layers": 1}}})",
           "too long"},
          {R"({"data": {"batch_size": 100000000}})", "a batch would hold"}}) {
    EXPECT_THAT([&] { estimate(llama(changes)); }, ThrowsMessage<Error>(HasSubstr(cause)));
  }
}

TEST(Estimate, HasTheRanksThatARunHas) {
  const json small = json::parse(R"({"cluster": {"nodes": 2, "gpus_per_node": 3},
                                     "trainer": {"strategy": "ddp", "max_steps": 1}})");
  for (
      const char* changes :
      {R"({"launcher": {"kind": "torchrun", "options": "--nnodes 2 --nproc-per-node 2"}})",
       R"({"launcher": {"kind": "slurm"}, "trainer": {"strategy": "auto"}})",
       R"({"launcher": {"kind": "slurm", "options": "-N 2 --ntasks-per-node 1"}})",
       R"({"launcher": {"kind": "slurm", "options": "-N 2 --ntasks-per-node 2 --gpus-per-task 1"}})",
       R"({"launcher": {"kind": "slurm", "options": "-N 2", "torchrun": "--nproc-per-node 1"}})",
       R"({"launcher": {"kind": "slurm", "options": "--gpus-per-node 2", "srun": false}})",
       R"({"launcher": {"kind": "mpi", "options": "-np 2 --map-by node"}})",
       R"({"launcher": {"kind": "lsf", "tasks_per_node": 1}})",
       R"({"launcher": {"kind": "kubeflow", "workers": 1}})",
       R"({"launcher": {"kind": "manual", "processes": [{"node": 1}]}})",
       R"({"cluster": {"env": {"CUDA_VISIBLE_DEVICES": "0,2"}}, "trainer": {"num_nodes": 2}})"}) {
    const Scenario scenario = job(small, changes, Use::kRun);
    const ScenarioResult run = run_scenario(scenario, {.mode = RunMode::kSim});
    EXPECT_TRUE(run.passed()) << run;
    EXPECT_EQ(estimate(scenario).gpus, std::ssize(run.report.ranks)) << changes;
  }
}

TEST(Estimate, NeitherReplicasNorFloat64GiveWeightsValues) {
  // No host could hold these 2^40 parameters, or the transformer's embedding of as many.
  const std::string layers = R"({"transformer": null, "layers": [{"linear": [1048576, 1048576]}]})";
  const std::string transformer = R"({"transformer": {"layers": 1, "width": 1048576, "heads": 1024,
      "kv_heads": 1, "ffn_width": 1, "vocabulary": 1048576}})";
  for (const char* trainer : {R"({"strategy": "dp"})", R"({"strategy": "ddp2", "precision": 64})",
                              R"({"strategy": "mesh", "precision": 64})"}) {
    for (const std::string& model : {layers, transformer}) {
      const Estimate huge = estimate(llama(fmt::format(
          R"({{"cluster": {{"nodes": 1, "gpus_per_node": 2}}, "trainer": {}, "model": {},
              "data": {{"batch_size": 2, "sequence": {}}}}})",
          trainer, model, model == layers ? "null" : "2")));
      EXPECT_GE(share(huge.bytes, "weights"), 4 * 1024 * kGiB) << trainer << model;
    }
  }
}

TEST(Rates, AreBitsOrBytesByTheirLetter) {
  for (const char* text :
       {"400Gb/s", "400 Gbps", "0.4Tbit/s", "400gb/s", "50GB/s", " 50000 MBps", "5e10"})
    EXPECT_EQ(internal::parse_rate(text), 50e9) << text;
  for (const char* text : {"400", "400G", "400Gb", "400G/s", "fast", "-1Gb/s", ""})
    EXPECT_EQ(internal::parse_rate(text), std::nullopt) << text;
}

}  // namespace
}  // namespace lockstep::test
