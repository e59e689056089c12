// Compares the fake launchers with what the real Slurm, torchrun and mpirun handed out.

#include <set>
#include <sstream>

#include <fmt/format.h>
#include <gmock/gmock.h>

#include "lockstep/framework/errors.h"
#include "lockstep/job_files/internal/replaced.h"
#include "lockstep/mocks/launchers/job_file.h"
#include "lockstep/mocks/launchers/launcher.h"
#include "lockstep/testing/reference/reference.h"

namespace lockstep::test {
namespace {

using nlohmann::json;
using ::testing::HasSubstr;
using ::testing::ThrowsMessage;

Cluster recorded_cluster() {
  Cluster cluster;
  for (int i = 1; i <= 4; ++i) cluster.nodes.push_back({fmt::format("gpu-0{}", i), 4, 16});
  return cluster;
}

/// The recordings leave these out.
bool is_address(const std::string& name) {
  return name == "SLURM_LAUNCH_NODE_IPADDR" || name == "SLURM_SRUN_COMM_HOST";
}

/// Every variable that differs, but for those that `ignored` accepts.
template <typename Ignored>
void expect_same(const std::vector<ProcessSpec>& fake, const std::vector<json>& real,
                 const Cluster& cluster, Ignored ignored) {
  ASSERT_EQ(fake.size(), real.size());
  for (size_t i = 0; i < fake.size(); ++i) {
    EXPECT_EQ(cluster.nodes[fake[i].node].name, real[i]["node"].get<std::string>());
    const auto recorded = real[i]["env"].get<Variables>();
    Variables all = recorded;
    all.insert(fake[i].env.begin(), fake[i].env.end());
    for (const auto& entry : all) {
      const std::string& name = entry.first;
      if (ignored(name)) continue;
      const auto value = [&](const Variables& env) {
        return env.contains(name) ? env.at(name) : "(unset)";
      };
      EXPECT_EQ(value(fake[i].env), value(recorded)) << name << " of process " << i;
    }
  }
}

/// The processes of each run of ./train, in the script's order, for the first attempt and array
/// task.
std::vector<std::vector<json>> runs_of(const json& processes) {
  std::vector<std::vector<json>> runs;
  std::string last_step;
  for (const json& process : processes) {
    const json& env = process["env"];
    if (env["SLURM_JOB_ID"] != processes[0]["env"]["SLURM_JOB_ID"] ||
        env.contains("SLURM_RESTART_COUNT"))
      break;
    const std::string step = env.value("SLURM_STEP_ID", "batch");
    if (std::exchange(last_step, step) != step) runs.emplace_back();
    runs.back().push_back(process);
  }
  return runs;
}

/// The script up to its run number `kept` of ./train, with another program in the earlier ones.
std::string up_to_run(const std::string& script, size_t kept) {
  std::string result;
  std::istringstream lines(script);
  size_t run = 0;
  for (std::string line; run <= kept && std::getline(lines, line);) {
    const bool earlier = line.find("./train") != std::string::npos && run++ < kept;
    result += (earlier ? replaced(line, "./train", "hostname") : line) + "\n";
  }
  return result;
}

TEST(RecordedSlurm, EveryProcessHasTheRecordedNodeAndVariables) {
  const json cases = read_reference("slurm")["cases"];
  int compared = 0;
  for (const json& recorded : cases) {
    if (recorded.value("processes", json::array()).empty()) continue;
    SCOPED_TRACE(recorded["name"].get<std::string>());
    const auto runs = runs_of(recorded["processes"]);
    const json& env = runs[0][0]["env"];
    const std::string id = env.value("SLURM_ARRAY_JOB_ID", env["SLURM_JOB_ID"]);
    JobFileOptions options{.cluster = recorded_cluster(), .job_id = std::stoi(id)};
    std::istringstream submit(recorded.value("submit", ""));
    for (std::string word; submit >> word;) {
      const size_t equals = word.find('=');
      if (word.starts_with("--")) options.sbatch_options += " " + word;
      if (word.starts_with("SBATCH_"))
        options.cluster->env[word.substr(0, equals)] = word.substr(equals + 1);
    }
    for (size_t run = 0; run < runs.size(); ++run) {
      const JobFile job = parse_job_file(up_to_run(recorded["script"], run), "job.sh", options);
      expect_same(job.launch.processes, runs[run], job.cluster, [](const std::string& name) {
        return name.starts_with("SBATCH_") || is_address(name);
      });
    }
    ++compared;
  }
  EXPECT_EQ(compared, 48);
}

TEST(RecordedSlurm, WhatSlurmRefusedOrNeverStartedIsRefusedForThatCause) {
  const std::map<std::string, std::string> causes = {
      {"ntasks_5_above_nodes_times_ntasks_per_node", "2 nodes can hold only 4 tasks"},
      {"gpus_per_task_alone", "job.sh:2: sbatch refuses --gpus-per-task without a task count"},
      {"srun_asks_too_much", "job.sh:6: srun asks for 4 tasks"},
      {"abbreviation_ambiguous", "--nodefile, --nodelist, --nodes"},
      {"crlf", "job.sh:1: sbatch refuses DOS line breaks"},
      {"no_shebang", "does not start with #!"},
      {"stray_word", "job.sh:2: sbatch refuses the word \"extra\""},
      {"spaces_around_equals", "Remove the blanks around the '='"},
      {"unclosed_quote", "job.sh:2: sbatch refuses a ' that is never closed"},
      {"colon_word", "starts with ':'"},
      {"variable_in_directive", "Variables are not expanded here"},
      {"too_many_gpus", "the largest has 4 GPUs"},
      {"too_many_nodes", "only 4 nodes"},
      {"fewer_gpus_than_nodes", "job.sh:3: sbatch refuses --gpus=1 on 2 nodes"},
      {"gres_with_gpus_per_node", "srun asks for 3 GPUs on a node where the job has 2"},
      {"ntasks_per_gpu_with_gpus_per_task", "--ntasks-per-gpu beside --gpus-per-task"},
  };
  const json cases = read_reference("slurm")["cases"];
  size_t refused = 0;
  for (const json& recorded : cases) {
    const bool step_refused =
        recorded.value("messages", json()).dump().find("Unable to create step") !=
        std::string::npos;
    if (!recorded.contains("refused") && !recorded.contains("pending") && !step_refused) continue;
    EXPECT_THAT(
        [&] { parse_job_file(recorded["script"], "job.sh", {.cluster = recorded_cluster()}); },
        ThrowsMessage<MisconfigurationError>(HasSubstr(causes.at(recorded["name"]))));
    ++refused;
  }
  EXPECT_EQ(refused, causes.size());
}

TEST(RecordedTorchrun, EveryWorkerHasTheRecordedVariables) {
  const json cases = read_reference("torchrun")["cases"];
  ASSERT_EQ(cases.size(), 14);
  for (const json& original : cases) {
    SCOPED_TRACE(original["name"].get<std::string>());
    // The recorded nodes were all one host, named head. Here they are apart, so loopback won't do.
    const bool in_slurm = original.contains("script");
    const json recorded =
        json::parse(in_slurm ? replaced(replaced(original.dump(), "127.0.0.1", "gpu-01"),
                                        "\"head\"", "\"gpu-01\"")
                             : original.dump());
    std::vector<json> workers;
    for (const json& worker : recorded["processes"]) {
      if (worker["env"]["TORCHELASTIC_RESTART_COUNT"] == "0") workers.push_back(worker);
    }
    const JobFile job =
        parse_job_file(in_slurm ? recorded["script"].get<std::string>()
                                : "#!/bin/bash\n" + recorded["command"].get<std::string>(),
                       "job.sh",
                       {.cluster = in_slurm ? recorded_cluster() : Cluster{.nodes = {{"head"}}},
                        .job_id = std::stoi(workers[0]["env"].value("SLURM_JOB_ID", "1"))});
    const json& first = original["processes"][0]["env"];
    const bool free_port = first["MASTER_ADDR"] == "head";
    const bool uuid = first["TORCHELASTIC_RUN_ID"].get<std::string>().size() == 36;
    expect_same(job.launch.processes, workers, job.cluster, [&](const std::string& name) {
      return is_address(name) || (!in_slurm && name.starts_with("SLURM")) ||
             (free_port && name == "MASTER_PORT") || (uuid && name == "TORCHELASTIC_RUN_ID");
    });
  }
}

TEST(RecordedMpirun, EveryRankHasTheRecordedVariables) {
  const json cases = read_reference("mpirun")["cases"];
  ASSERT_EQ(cases.size(), 3);
  const Cluster cluster{.nodes = {{.name = "head", .cpus = 2}}};
  for (const json& recorded : cases) {
    const std::string options =
        replaced(replaced(recorded["command"], "mpirun", ""), "./train", "");
    SCOPED_TRACE(options);
    expect_same(launch(MpiLauncher{options}, cluster).processes, recorded["processes"], cluster,
                [](const std::string& name) { return name.starts_with("OMPI_MCA_"); });
  }
}

}  // namespace
}  // namespace lockstep::test
