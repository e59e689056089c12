#include "lockstep/mocks/report/report.h"

#include <algorithm>
#include <array>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "lockstep/framework/errors.h"
#include "lockstep/mocks/report/internal/text.h"

namespace lockstep::test {
namespace {

std::vector<std::string> row(const RankReport& rank) {
  const auto or_dash = [](const std::string& text) { return text.empty() ? "-" : text; };
  return {std::to_string(rank.rank),
          rank.host,
          rank.device,
          rank.physical_gpu ? std::to_string(*rank.physical_gpu) : "-",
          or_dash(fmt::format("{}", fmt::join(rank.gpus_touched, ","))),
          std::to_string(rank.steps),
          rank.peak_gpu_bytes > 0 ? internal::format_bytes(rank.peak_gpu_bytes) : "-",
          or_dash(rank.weights_digest.substr(0, 8))};
}

std::string rank_table(const std::vector<RankReport>& ranks) {
  constexpr size_t kShownAtEachEnd = 8;
  std::vector<std::vector<std::string>> rows = {
      {"rank", "host", "device", "GPU", "touched", "steps", "peak", "weights"}};
  for (size_t i = 0; i < ranks.size(); ++i) {
    if (i < kShownAtEachEnd || i + kShownAtEachEnd >= ranks.size()) {
      rows.push_back(row(ranks[i]));
    } else if (i == kShownAtEachEnd) {
      rows.push_back({"..."});
    }
  }
  return internal::format_table(rows);
}

}  // namespace

std::string_view to_string(Outcome outcome) {
  constexpr std::array<std::string_view, 8> kNames = {
      "completed",     "misconfigured", "deadlock",  "collective_mismatch",
      "out_of_memory", "diverged",      "preempted", "crashed"};
  return kNames.at(static_cast<size_t>(outcome));
}

std::ostream& operator<<(std::ostream& out, Outcome outcome) { return out << to_string(outcome); }

const RankReport& Report::rank(int rank) const {
  const auto found = std::ranges::lower_bound(ranks, rank, {}, &RankReport::rank);
  if (found == ranks.end() || found->rank != rank) {
    throw Error(fmt::format("The run has no rank {}. It ended with {}", rank, message));
  }
  return *found;
}

std::ostream& operator<<(std::ostream& out, const Report& report) {
  if (!report.strategy.empty()) {
    out << fmt::format("  {} on {}{}, {} environment, seed {}\n", report.strategy,
                       report.accelerator, report.backend.empty() ? "" : " over " + report.backend,
                       report.environment, report.seed);
  }
  if (!report.ranks.empty()) out << rank_table(report.ranks);
  for (const auto& [name, value] : report.metrics)
    out << fmt::format("  {} = {:.6g}\n", name, value);
  for (const Finding& finding : report.findings) out << finding << '\n';
  return out << report.message << '\n';
}

std::ostream& operator<<(std::ostream& out, const RankReport& rank) {
  return out << '\n' << rank_table({rank});
}

std::ostream& operator<<(std::ostream& out, const Finding& finding) {
  return out << fmt::format("warning ({}): {}", finding.code, finding.message);
}

}  // namespace lockstep::test
