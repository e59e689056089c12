#include "lockstep/mocks/report/internal/summary.h"

#include <algorithm>

#include <fmt/format.h>

#include "lockstep/framework/internal/digest.h"
#include "lockstep/mocks/report/internal/gpu_findings.h"

namespace lockstep::test::internal {
namespace {

RankReport rank_report(const ProcessRecord& process) {
  const JobFacts& job = *process.job;
  RankReport rank{
      .rank = job.rank,
      .local_rank = job.local_rank,
      .node_rank = job.node_rank,
      .host = process.host,
      .barrier_devices = {process.barrier_devices.begin(), process.barrier_devices.end()},
      .steps = std::max<int64_t>(process.step, 0),
      .peak_gpu_bytes = process.peak_gpu_bytes,
      .gpu_bytes_at_exit = process.gpu_bytes_at_exit.value_or(0),
      .weights_digest = process.weights_digest,
      .output = process.output};
  if (!job.gpus.empty()) rank.device = fmt::format("cuda:{}", job.gpus.front());
  if (!process.own_gpus.empty()) rank.physical_gpu = process.own_gpus.front();
  // A program without the Trainer names no device, but its collectives show one.
  if (job.strategy.empty() && job.gpus.empty() && process.last_collective_gpu) {
    rank.device = fmt::format("cuda:{}", process.last_collective_device);
    rank.physical_gpu = process.last_collective_gpu;
  }
  for (const auto& [gpu, cause] : process.gpus_touched) rank.gpus_touched.push_back(gpu);
  return rank;
}

void add_warnings(const Records& records, std::vector<Finding>& findings) {
  std::map<std::pair<std::string, std::string>, size_t> positions;
  for (const ProcessRecord* process : records) {
    for (const auto& [code, message] : process->warnings) {
      const auto [position, added] = positions.try_emplace({code, message}, findings.size());
      if (added) findings.push_back({.code = code, .message = message});
      std::vector<int>& ranks = findings[position->second].ranks;
      if (ranks.empty() || ranks.back() != process->rank()) ranks.push_back(process->rank());
    }
  }
}

// The Trainer warns of what each node sees, and knows its launcher's fix. One finding has it all.
void add_idle_gpus(const Records& records, const Cluster& cluster, const Launch& launch,
                   std::vector<Finding>& findings) {
  Finding whole{.code = "idle_gpus"};
  std::erase_if(findings, [&](const Finding& each) {
    if (each.code != whole.code) return false;
    whole.ranks.insert(whole.ranks.end(), each.ranks.begin(), each.ranks.end());
    whole.message += (whole.message.empty() ? "" : " ") + each.message;
    return true;
  });
  std::ranges::sort(whole.ranks);
  if (const auto all = find_idle_gpus(records, cluster, launch, whole.message)) {
    whole.message = all->message;
  }
  if (!whole.message.empty()) findings.push_back(std::move(whole));
}

}  // namespace

void summarize(Records records, const Cluster& cluster, const Launch& launch, Report& report) {
  std::ranges::stable_sort(records, {}, &ProcessRecord::rank);
  for (const auto& [code, message] : launch.warnings) {
    report.findings.push_back({.code = code, .message = message});
  }
  add_warnings(records, report.findings);

  std::erase_if(records, [](const ProcessRecord* process) { return !process->job; });
  if (records.empty()) return;
  for (const ProcessRecord* process : records) report.ranks.push_back(rank_report(*process));

  const ProcessRecord& first = *records.front();
  report.world_size = first.job->world_size;
  report.accelerator = first.job->accelerator;
  report.strategy = first.job->strategy;
  report.backend = first.job->backend;
  report.environment = first.job->environment;
  report.main_address = first.job->main_address;
  report.main_port = first.job->main_port;
  report.metrics = first.metrics;
  report.weights = first.weights;

  if (auto finding = find_foreign_gpus(records)) report.findings.push_back(*finding);
  // After a failure, GPUs are idle for that reason.
  if (report.outcome != Outcome::kCompleted) return;
  add_idle_gpus(records, cluster, launch, report.findings);
}

void continue_from(Report earlier, Report& report) {
  report.restarts = earlier.restarts + 1;
  std::ranges::move(report.attempts, std::back_inserter(earlier.attempts));
  report.attempts = std::move(earlier.attempts);
  report.virtual_seconds += earlier.virtual_seconds;
  report.trace_digest = fmt::format(
      "{:016x}",
      lockstep::internal::Digest().add(earlier.trace_digest).add(report.trace_digest).value());
  report.commands.insert(report.commands.begin(), earlier.commands.begin(), earlier.commands.end());
  for (const Finding& finding : earlier.findings) {
    if (std::ranges::find(report.findings, finding.code, &Finding::code) == report.findings.end()) {
      report.findings.push_back(finding);
    }
  }
}

}  // namespace lockstep::test::internal
