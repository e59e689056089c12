#include "lockstep/scenarios/internal/estimate/playback.h"

#include <algorithm>
#include <bit>
#include <deque>

#include <fmt/format.h>

#include "lockstep/framework/errors.h"
#include "lockstep/scenarios/internal/estimate/durations.h"

namespace lockstep::test::internal {
namespace {

using Entry = Tape::Entry;

constexpr double kMostEntries = 2e9;
constexpr int64_t kMostBatches = 100'000;

enum Cause { kProducts, kAttention, kElements, kRecomputing, kOptimizing, kWaiting, kFixedCauses };
constexpr std::array<const char*, kFixedCauses> kCauseNames{
    "matrix products", "attention", "other kernels",
    "recomputation",   "optimizer", "waiting for other GPUs"};

Cause cause_of(const TapedKernel& kernel) {
  if (kernel.phase == StepPhase::kRecompute) return kRecomputing;
  if (kernel.phase == StepPhase::kOptimizer) return kOptimizing;
  return kernel.work.kind == KernelWork::Kind::kProduct     ? kProducts
         : kernel.work.kind == KernelWork::Kind::kAttention ? kAttention
                                                            : kElements;
}

/// A part of a tape that is played several times in a row.
struct Passage {
  size_t begin;
  size_t end;
  int64_t times;
};

std::vector<Passage> passages_of(const Tape& tape, const TapedStep& step) {
  if (step.more_batches > kMostBatches)
    throw Error(fmt::format("A step of over {} batches is too long to estimate.", kMostBatches));
  std::vector<Passage> passages;
  double entries = 0;
  const auto add = [&](size_t begin, size_t end, int64_t times) {
    if (begin < end) passages.push_back({begin, end, times});
    entries += static_cast<double>((end - begin) * step.tapes.size()) * static_cast<double>(times);
  };
  for (size_t batch = 0; batch < tape.batches.size(); ++batch) {
    const std::vector<size_t>& starts = tape.batches[batch];
    const size_t end =
        batch + 1 < tape.batches.size() ? tape.batches[batch + 1][0] : tape.entries.size();
    const size_t steady = starts.size() < 2 ? starts[0] : starts[starts.size() - 2];
    const int64_t times = 1 + (batch + 2 == tape.batches.size() ? step.more_batches : 0);
    for (int64_t i = 0; i < times; ++i) {
      add(starts[0], steady, 1);
      add(steady, starts.back(), 1 + step.more_microbatches);
      add(starts.back(), end, 1);
    }
  }
  if (entries <= kMostEntries) return passages;
  throw Error(fmt::format("A step of {:.2g} kernels and waits is too long to estimate.", entries));
}

/// One rank's place on its tape, and its streams' clocks.
class Player {
 public:
  Player(const Tape& tape, const TapedStep& step, const GpuModel& gpu)
      : tape_(tape), passages_(passages_of(tape, step)), streams_(tape.streams.size()) {
    for (const TapedKernel& each : tape.kernels)
      kernels_.push_back({seconds_of(each.work, gpu), cause_of(each)});
    for (const TapedCollective& each : tape.collectives) {
      const std::string cause = each.purpose.empty() ? std::string(each.name) : each.purpose;
      const auto number = causes_.try_emplace(cause, kFixedCauses + causes_.size()).first->second;
      collectives_.push_back({seconds_of(each, gpu), number});
    }
    spent_.resize(kFixedCauses + causes_.size());
    for (const Entry& entry : tape.entries) {
      if (entry.type != Entry::Type::kWait && entry.type != Entry::Type::kHostWait) continue;
      std::vector<Done>& latest = streams_[entry.other].latest;
      latest.resize(std::max(latest.size(), std::bit_ceil(entry.index + size_t{1})));
    }
    if (!passages_.empty()) next_ = passages_[0].begin;
  }

  void draw(RankDrawing& lane, double resolution) {
    lane_ = &lane;
    resolution_ = resolution;
    for (const Tape::Stream& each : tape_.streams)
      lane.streams.push_back({each.is_backends ? "" : fmt::format("cuda:{}", each.gpu)});
  }

  /// Up to a collective that other ranks must come to, which it returns.
  const TapedCollective* advance() {
    for (; passage_ < passages_.size(); step_on()) {
      const Entry& entry = tape_.entries[next_];
      if (entry.type == Entry::Type::kKernel) {
        run_kernel(entry);
      } else if (entry.type != Entry::Type::kCollective) {
        wait(entry);
      } else if (tape_.collectives[entry.index].attendees > 1) {
        return &tape_.collectives[entry.index];
      } else {
        run_collective(arrival());
      }
    }
    return nullptr;
  }

  double arrival() const { return std::max(streams_[tape_.entries[next_].stream].ready, host_); }
  void meet(double begin) {
    run_collective(begin);
    step_on();
  }

  double end() const { return std::ranges::max(streams_, {}, &Clock::ready).ready; }

  void add_to(Playback& all, double weight) {
    spent_[kWaiting] += all.seconds - streams_[0].ready;
    all.model_flops += weight * model_flops_;
    for (size_t i = 0; i < kFixedCauses; ++i)
      all.seconds_by_cause[kCauseNames[i]] += weight * spent_[i];
    for (const auto& [name, i] : causes_)
      all.seconds_by_cause["communication: " + name] += weight * spent_[i];
  }

 private:
  struct Cost {
    double seconds;
    size_t cause;
  };
  struct Done {
    double begin = 0;
    double end = 0;
    size_t cause = kWaiting;
    double lateness = 0;  ///< How long other ranks have kept it from beginning.
  };
  struct Clock {
    double ready = 0;
    size_t count = 0;
    std::vector<Done> latest{1};  ///< A ring, as long as waits look back.

    Done& back(size_t skipped) { return latest[(count - 1 - skipped) & (latest.size() - 1)]; }
    void push(const Done& done) {
      ++count;
      back(0) = done;
      ready = done.end;
    }
  };

  void step_on() {
    const Passage& passage = passages_[passage_];
    if (++next_ < passage.end) return;
    times_ = (times_ + 1) % passage.times;
    if (times_ == 0) ++passage_;
    if (passage_ < passages_.size()) next_ = passages_[passage_].begin;
  }

  void run_kernel(const Entry& entry) {
    const auto [seconds, cause] = kernels_[entry.index];
    const TapedKernel& kernel = tape_.kernels[entry.index];
    const double begin = arrival();
    streams_[entry.stream].push({begin, begin + seconds});
    model_flops_ += kernel.work.model_flops;
    if (entry.stream == 0) spent_[cause] += seconds;
    if (lane_ == nullptr) return;
    lane_->streams[entry.stream].add(
        {std::string(kernel.name), name_of(kernel.phase), begin, begin + seconds}, resolution_);
    if (tape_.streams[entry.stream].gpu != tape_.streams[0].gpu) return;
    auto& samples = lane_->allocated_bytes;
    if (samples.empty() || begin - samples.back().first >= resolution_)
      samples.emplace_back(begin, 0);
    samples.back().second = std::max(samples.back().second, kernel.allocated_bytes);
  }

  void run_collective(double begin) {
    const Entry& entry = tape_.entries[next_];
    const auto [seconds, cause] = collectives_[entry.index];
    streams_[entry.stream].push({begin, begin + seconds, cause, begin - arrival()});
    streams_[0].ready += kShareTakenFromKernels * seconds;
    spent_[cause] += kShareTakenFromKernels * seconds;
    if (lane_ == nullptr) return;
    const TapedCollective& collective = tape_.collectives[entry.index];
    const bool transfers = collective.pattern == TapedCollective::Pattern::kTransfer;
    StreamRow& row = lane_->streams[entry.stream];
    if (row.name.empty())
      row.name = transfers ? "transfers" : fmt::format("group of {}", collective.ranks);
    const std::string purpose = collective.purpose.empty() ? "" : " (" + collective.purpose + ")";
    row.add({std::string(collective.name) + purpose, transfers ? "transfer" : "collective", begin,
             begin + seconds},
            resolution_);
  }

  void wait(const Entry& entry) {
    const Done& awaited = streams_[entry.other].back(entry.index);
    if (entry.type == Entry::Type::kHostWait) host_ = std::max(host_, awaited.end);
    double& ready = streams_[entry.stream].ready;
    if (awaited.end <= ready) return;
    if (entry.stream == 0) {
      const double idle = std::clamp(awaited.begin - ready, 0.0, awaited.lateness);
      spent_[kWaiting] += idle;
      spent_[awaited.cause] += awaited.end - ready - idle;
    }
    ready = awaited.end;
  }

  const Tape& tape_;
  std::vector<Passage> passages_;
  std::vector<Clock> streams_;
  std::vector<Cost> kernels_;
  std::vector<Cost> collectives_;
  std::map<std::string, size_t> causes_;
  std::vector<double> spent_;
  size_t passage_ = 0;
  int64_t times_ = 0;
  size_t next_ = 0;
  double host_ = 0;
  double model_flops_ = 0;
  RankDrawing* lane_ = nullptr;
  double resolution_ = 0;
};

}  // namespace

Playback play(const TapedStep& step, const GpuModel& gpu, StepDrawing* drawing) {
  std::deque<Player> players;
  std::vector<Player*> free;
  free.reserve(step.tapes.size());
  for (const Tape* tape : step.tapes) free.push_back(&players.emplace_back(*tape, step, gpu));
  if (drawing != nullptr) {
    for (auto& [number, lane] : drawing->lanes) players[number].draw(lane, drawing->resolution);
  }

  std::map<int, std::vector<Player*>> meetings;
  while (!free.empty()) {
    Player* player = free.back();
    free.pop_back();
    const TapedCollective* shared = player->advance();
    if (shared == nullptr) continue;
    std::vector<Player*>& present = meetings[shared->meeting];
    present.push_back(player);
    if (std::ssize(present) < shared->attendees) continue;
    const double begin = std::ranges::max(present, {}, &Player::arrival)->arrival();
    for (Player* each : present) free.emplace_back(each)->meet(begin);
    present.clear();
  }
  if (std::ranges::any_of(meetings, [](const auto& each) { return !each.second.empty(); }))
    throw Error("The ranks start their collectives in orders that do not fit together.");

  Playback all;
  for (const Player& each : players) all.seconds = std::max(all.seconds, each.end());
  for (Player& each : players) each.add_to(all, 1 / static_cast<double>(players.size()));
  return all;
}

}  // namespace lockstep::test::internal
