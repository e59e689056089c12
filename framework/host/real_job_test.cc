// Real programs on the real host, which starts and connects their ranks as it does a user's. Each
// test runs on the CPU with Gloo, and behind the gate on GPUs with NCCL.

#include <fcntl.h>
#include <unistd.h>

#include <regex>

#include <torch/csrc/jit/serialization/pickle.h>

#include "lockstep/framework/host/internal/child_process.h"
#include "lockstep/framework/host/internal/descriptor.h"
#include "lockstep/mocks/process/processes.h"
#include "lockstep/testing/internal/support.h"

namespace lockstep::test {
namespace {

using Dump = c10::impl::GenericDict;

class RealJob : public TestWithParam<std::string> {
 protected:
  void SetUp() override {
    if (on_gpus()) LOCKSTEP_SKIP_UNLESS({.min_gpus = 2, .backend = "nccl"});
  }

  static bool on_gpus() { return GetParam() == "gpu"; }
  static std::string backend() { return on_gpus() ? "nccl" : "gloo"; }

  /// What it printed, and then its status.
  std::string output_of(const std::vector<std::string>& arguments, Variables variables = {}) {
    variables.insert({{"HOME", home_.path()}, {"NCCL_SOCKET_IFNAME", "lo"}});
    if (!internal::shares_one_gpu(2)) variables["LOCKSTEP_SHARE_GPU"] = "0";
    if (!on_gpus()) variables["CUDA_VISIBLE_DEVICES"] = "";
    std::vector<std::string> command{"env"};
    for (const char* name : {"XDG_CACHE_HOME", "TORCH_FR_DUMP_TEMP_FILE", "TORCH_FR_BUFFER_SIZE"}) {
      if (!variables.contains(name)) command.insert(command.end(), {"-u", name});
    }
    command.insert(command.end(), arguments.begin(), arguments.end());
    const std::filesystem::path path = home_.path() / "output";
    const lockstep::internal::Descriptor file(
        ::open(path.c_str(), O_WRONLY | O_CREAT | O_TRUNC | O_APPEND | O_CLOEXEC, 0600));
    lockstep::internal::ChildProcess job(
        lockstep::internal::Command{std::move(command), std::move(variables)},
        {.ends_with_parent = true,
         .own_group = true,
         .descriptors = {{STDOUT_FILENO, file.get()}, {STDERR_FILENO, file.get()}}});
    const int status = job.wait().shell_status();
    return DiskFileSystem().read(path) + fmt::format("status {}", status);
  }
  std::string with(const char* mishap, const char* strategy = "ddp", Variables variables = {}) {
    return output_of({"framework/host/mishaps", mishap, strategy, GetParam()},
                     std::move(variables));
  }

  std::filesystem::path default_folder() const { return home_.path() / ".cache/torch"; }
  /// That of the backend which the job trains on.
  static Dump read_dump(const std::string& prefix, int rank) {
    const std::string bytes =
        DiskFileSystem().read(fmt::format("{}{}{}", prefix, on_gpus() ? "" : "gloo_", rank));
    return torch::jit::unpickle(bytes.data(), bytes.size()).toGenericDict();
  }

  ScratchFolder home_;
};

/// The members of the group of each entry, with the entry's operation.
std::vector<std::string> calls_in(const Dump& dump) {
  const Dump groups = dump.at("pg_config").toGenericDict();
  std::vector<std::string> calls;
  for (const c10::IValue& each : dump.at("entries").toListRef()) {
    const Dump entry = each.toGenericDict();
    const c10::IValue name = entry.at("process_group").toTupleRef().elements()[0];
    calls.push_back(groups.at(name).toGenericDict().at("ranks").toStringRef() + " " +
                    entry.at("profiling_name").toStringRef());
  }
  return calls;
}

TEST_P(RealJob, TheExampleLearnsOnTwoProcesses) {
  EXPECT_THAT(output_of({"examples/classifier", "2"}),
              Says("Test accuracy on 2 ranks", "status 0"));
}

TEST_P(RealJob, EachWayOfLaunchingTrainsAsArithmeticSays) {
  // Four steps of SGD on (weight * x + bias)^2, each on two of x = 0/8 to 7/8.
  double weight = 0.5;
  double bias = 0.5;
  for (int step = 0; step < 4; ++step) {
    const double x = step / 4.0;
    const double one = weight * x + bias;
    const double other = weight * (x + 0.125) + bias;
    weight -= 0.1 * (one * x + other * (x + 0.125));
    bias -= 0.1 * (one + other);
  }
  for (const char* strategy : {"ddp", "ddp_spawn", "ddp_sharded"}) {
    const std::string output = with("none", strategy);
    EXPECT_THAT(output, AllOf(Says("1 trains with " + backend(), "status 0"),
                              Not(HasSubstr("destroy_process_group"))));
    std::smatch found;
    ASSERT_TRUE(std::regex_search(output, found, std::regex("weight (\\S+) bias (\\S+)")))
        << output;
    EXPECT_NEAR(std::stod(found[1]), weight, 1e-6) << strategy;
    EXPECT_NEAR(std::stod(found[2]), bias, 1e-6) << strategy;
  }
  EXPECT_FALSE(std::filesystem::exists(default_folder()));
}

TEST_P(RealJob, ATimeoutSaysWhereEachRankIsAndLeavesEachOnesDump) {
  const std::string prefix = default_folder() / "comm_lib_trace_rank_";
  ASSERT_THAT(
      with("stall"),
      AllOf(Says("a collective is about to time out", prefix + "*", "lockstep explain", "status 1"),
            ContainsRegex(
                "rank 0 reached all_reduce #[0-9]+ .gradients, step 2. at [a-z_]+.cc:[0-9]+"),
            ContainsRegex("rank 1 reached [a-z_]+ #[0-9]+ .*step [12]")));
  const std::vector<std::string> waiting = calls_in(read_dump(prefix, 0));
  const std::vector<std::string> stalled = calls_in(read_dump(prefix, 1));
  ASSERT_GT(waiting.size(), stalled.size());
  ASSERT_THAT(stalled, Not(IsEmpty()));
  EXPECT_TRUE(std::equal(stalled.begin(), stalled.end(), waiting.begin()));
  EXPECT_EQ(waiting.back(), "[0, 1] " + backend() + ":all_reduce");
  EXPECT_TRUE(std::filesystem::exists(prefix + "gloo_1"));
}

TEST_P(RealJob, ARankThatFailsBehindAnUnmatchedCollectiveSaysWhyAndEndsTheJob) {
  EXPECT_THAT(with("strand"), AllOf(Says("rank 1 failed: Out of luck.", "status 1"),
                                    Not(HasSubstr("about to time out"))));
}

INSTANTIATE_TEST_SUITE_P(Cpu, RealJob, Values("cpu"));
INSTANTIATE_TEST_SUITE_P(Gpu, RealJob,
                         ValuesIn(is_standalone() ? std::vector<std::string>{"gpu"}
                                                  : std::vector<std::string>()));

// NCCL tells no program of a peer's end, and Gloo's sockets are the same on any device.
class RealJobOnGloo : public RealJob {};

TEST_P(RealJobOnGloo, AFailedCollectiveOutsideTheTrainerLeavesTheLast2000WithTheirMembers) {
  const std::string prefix = home_.path() / "a new folder/rank";
  ASSERT_THAT(with("leave", "ddp", {{"TORCH_FR_DUMP_TEMP_FILE", prefix}}),
              Says(prefix + "*", "status 1"));
  EXPECT_THAT(calls_in(read_dump(prefix, 0)), AllOf(SizeIs(2000), Each("[1, 0] gloo:all_reduce")));
  EXPECT_THAT(DiskFileSystem().list(home_.path() / "a new folder"), ElementsAre("rankgloo_0"));
  EXPECT_FALSE(std::filesystem::exists(default_folder()));
}

TEST_P(RealJobOnGloo, PyTorchsVariablesSizeTheRingOrSwitchDumpsOff) {
  for (const char* name : {"TORCH_FR_BUFFER_SIZE", "TORCH_NCCL_DUMP_ON_TIMEOUT"}) {
    EXPECT_THAT(with("throw", "ddp", {{name, "0"}}),
                AllOf(HasSubstr("Out of luck."), Not(HasSubstr("explain"))));
    EXPECT_FALSE(std::filesystem::exists(default_folder()));
  }
  with("throw", "ddp", {{"TORCH_NCCL_TRACE_BUFFER_SIZE", "3"}});
  EXPECT_THAT(calls_in(read_dump(default_folder() / "comm_lib_trace_rank_", 1)), SizeIs(3));
}

TEST_P(RealJobOnGloo, ADumpThatCannotBeWrittenHidesNothing) {
  EXPECT_THAT(with("throw", "ddp", {{"TORCH_FR_DUMP_TEMP_FILE", home_.path() / "output/rank"}}),
              Says("rank 1 failed: Out of luck.", "rank 1 leaves no dump", "status 1"));
}

TEST_P(RealJobOnGloo, AnInterfaceThatDoesNotExistIsNamedWithItsVariable) {
  EXPECT_THAT(with("none", "ddp", {{"GLOO_SOCKET_IFNAME", "nothing0"}}),
              Says("GLOO_SOCKET_IFNAME is \"nothing0\"", "status 1"));
}

INSTANTIATE_TEST_SUITE_P(Cpu, RealJobOnGloo, Values("cpu"));

}  // namespace
}  // namespace lockstep::test
