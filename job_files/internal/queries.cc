#include "lockstep/job_files/internal/queries.h"

#include <algorithm>

#include <fmt/ranges.h>

#include "lockstep/framework/cluster/host_list.h"
#include "lockstep/job_files/internal/process.h"
#include "lockstep/job_files/internal/programs.h"
#include "lockstep/job_files/internal/shell/files.h"

namespace lockstep::test::launchers {
namespace {

bool has_word(std::span<const Word> words, std::string_view part) {
  return std::ranges::any_of(
      words, [&](const Word& word) { return word.text.find(part) != std::string::npos; });
}

/// nvidia-smi passes over CUDA_VISIBLE_DEVICES. It is taken to see the job's GPUs, as under
/// cgroups.
std::string list_gpus(std::span<const Word> words, const ProcessSpec& process,
                      const Allocation& allocation) {
  const bool lists = has_word(words, "-L") || has_word(words, "--list-gpus");
  const bool selects = std::ranges::any_of(
      words, [](const Word& word) { return word.text == "-i" || word.text.starts_with("--id"); });
  if (!lists && !has_word(words, "--query-gpu")) return unknown("nvidia-smi");
  if (!allocation.has_gpus()) return unknown_gpus();
  const size_t gpus = allocation.launch.allocated_gpus[process.node].size();
  const auto field = find_argument(words, {"query_gpu"});
  std::string list = lists || has_word(words, "noheader") ? "" : "header\n";
  for (size_t i = 0; i < (selects ? 1 : gpus); ++i) {
    if (lists) {
      list += fmt::format("GPU {}: NVIDIA (UUID: {})\n", i, gpu_uuid(static_cast<int>(i)));
    } else if (field && is_among(field->text, "index count")) {
      list += fmt::format("{}\n", field->text == "index" ? i : gpus);
    } else {
      list += field && field->text.ends_with("uuid") ? gpu_uuid(static_cast<int>(i)) + "\n"
                                                     : "NVIDIA\n";
    }
  }
  return list;
}

std::string list_hosts(std::span<const Word> words, const SlurmJob& job, Budget& budget) {
  std::string list = with_unset_as_empty(words.back().text);
  if (has_unknown(list)) return list;
  if (list.empty() || list.starts_with("hostname")) list = job.batch.env.at("SLURM_JOB_NODELIST");
  try {
    budget.spend(int64_t{20} * count_hosts(list), words.front().line);
    return fmt::format("{}\n", fmt::join(expand_host_list(list), "\n"));
  } catch (const Refusal&) {
    throw;
  } catch (const MisconfigurationError&) {
    return unknown("scontrol");
  }
}

}  // namespace

std::optional<std::string> query(std::span<const Word> words, const ProcessSpec& process,
                                 const Allocation& allocation, Budget& budget) {
  const std::string_view name = base_name(words.front().text);
  const std::string& last = words.back().text;
  if (name == "hostname" || (name == "uname" && last == "-n"))
    return allocation.cluster.nodes[process.node].name + "\n";
  if (name == "which") return last + "\n";
  if (name == "getent") return fmt::format("{0} {0}\n", last);
  if (name == "nvidia-smi") return list_gpus(words, process, allocation);
  if (name == "scontrol") {
    return has_word(words, "hostname") && allocation.slurm
               ? list_hosts(words, *allocation.slurm, budget)
               : unknown(name);
  }
  if (is_python(name) && has_word(words, "-c") && last.starts_with("import torch") &&
      last.ends_with("print(torch.cuda.device_count())")) {
    return allocation.has_gpus()
               ? fmt::format("{}\n", visible_gpu_count(process, allocation.cluster))
               : unknown_gpus();
  }
  return std::nullopt;
}

}  // namespace lockstep::test::launchers
