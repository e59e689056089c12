#include "lockstep/mocks/internal/dry/ledger.h"

#include <numeric>

namespace lockstep::test::internal {

MemoryLedger::Line MemoryLedger::open(const gpu_internal::Context& gpu, int64_t bytes,
                                      Holding holding) {
  lines_.push_back({.bytes = bytes, .gpu = gpu.device().index(), .holding = holding});
  return lines_.size() - 1;
}

void MemoryLedger::reclassify_since(Line first, Holding holding) {
  for (Line line = first; line < lines_.size(); ++line) {
    if (lines_[line].closed_before == SIZE_MAX) lines_[line].holding = holding;
  }
}

void MemoryLedger::note_peak(const gpu_internal::Context& gpu, StepPhase phase,
                             std::string_view operator_name) {
  Peak& peak = peaks_[gpu.device().index()];
  if (peak.gpu != nullptr && gpu.allocated_bytes() <= peak.facts.allocated_bytes) return;
  peak.facts = {
      .allocated_bytes = gpu.allocated_bytes(), .phase = phase, .operator_name = operator_name};
  peak.gpu = &gpu;
  // A line of its own parts what was freed before the peak from what was freed after it.
  peak.lines = open(gpu, 0, Holding::kBuffers);
}

std::vector<MemoryPeak> MemoryLedger::peaks() const {
  std::vector<MemoryPeak> all;
  for (const auto& [index, peak] : peaks_) {
    MemoryPeak& facts = all.emplace_back(peak.facts);
    facts.reserved_bytes = peak.gpu->peak_reserved_bytes();
    facts.needed_bytes = peak.gpu->peak_taken_bytes();
    auto& parts = facts.bytes_by_holding;
    for (Line line = 0; line < peak.lines; ++line) {
      const Entry& entry = lines_[line];
      if (entry.gpu == index && entry.closed_before > peak.lines)
        parts[static_cast<size_t>(entry.holding)] += entry.bytes;
    }
    // cuBLAS's workspaces have no line.
    parts[static_cast<size_t>(Holding::kBuffers)] +=
        facts.allocated_bytes - std::reduce(parts.begin(), parts.end());
  }
  return all;
}

}  // namespace lockstep::test::internal
