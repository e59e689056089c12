// Random programs over three streams, two groups and pinned memory. Whether one has a race is
// worked out here with plain sets, and its values with plain numbers.

#include <array>
#include <chrono>
#include <random>
#include <set>

#include <fmt/format.h>
#include <torch/torch.h>

#include "lockstep/framework/host/host.h"
#include "lockstep/testing/internal/streams.h"
#include "lockstep/testing/ranks.h"

namespace lockstep::test::random_overlap {
namespace {

constexpr int kStreams = 3;
constexpr int kHost = kStreams;  // After it come the streams of the groups.
constexpr int kGroups = 2;
constexpr int kOnGpu = 3;  // The other buffers are pinned.
constexpr int kBuffers = 5;

struct Step {
  enum Kind { kAdd, kCopy, kAllReduce, kWait };
  Kind kind = kAdd;
  int place = 0;  // The current stream, or the host.
  int to = -1;
  int from = -1;
  int group = 0;
  int id = 0;  // Of this step's work, or of the work that it waits for.
};

using Program = std::vector<Step>;

class Oracle {
 public:
  /// The earlier work that conflicts with `step`, and that nothing puts before it.
  std::set<int> unordered_with(const Step& step) const {
    std::set<int> found;
    const std::set<int> known = before(step);
    for (const Step& earlier : work_) {
      const bool conflicts =
          earlier.to == step.to || earlier.to == step.from || earlier.from == step.to;
      if (conflicts && !known.contains(earlier.id)) found.insert(earlier.id);
    }
    return found;
  }

  void take(const Step& step) {
    if (step.kind == Step::kWait)
      return known_[step.place].insert(ends_[step.id].begin(), ends_[step.id].end());
    has_race = has_race || !unordered_with(step).empty();
    ends_.push_back(before(step));
    ends_.back().insert(step.id);
    known_[runs_on(step)] = ends_.back();
    work_.push_back(step);
  }

  bool has_race = false;

 private:
  static int runs_on(const Step& step) {
    return step.kind == Step::kAllReduce ? kHost + 1 + step.group : step.place;
  }

  std::set<int> before(const Step& step) const {
    std::set<int> all;
    for (const int place : {kHost, step.place, runs_on(step)})
      all.insert(known_[place].begin(), known_[place].end());
    return all;
  }

  std::array<std::set<int>, kHost + 1 + kGroups> known_;
  std::vector<Step> work_;
  std::vector<std::set<int>> ends_;
};

bool has_race(const Program& program) {
  Oracle oracle;
  for (const Step& step : program) oracle.take(step);
  return oracle.has_race;
}

Step random_work(std::mt19937& random) {
  const auto below = [&](int count) { return static_cast<int>(random() % count); };
  const int stream = below(kStreams);
  const int gpu = below(kOnGpu);
  const int pinned = kOnGpu + below(kBuffers - kOnGpu);
  switch (below(7)) {
    case 0:
      return {Step::kAdd, kHost, pinned, kOnGpu + below(kBuffers - kOnGpu)};
    case 1:
      return {Step::kCopy, stream, pinned, gpu};
    case 2:
      return {Step::kCopy, stream, gpu, pinned};
    case 3:
    case 4:
      return {Step::kAllReduce, stream, gpu, gpu, below(kGroups)};
    default:
      return {Step::kAdd, stream, gpu, below(kOnGpu)};
  }
}

Program race_free_program(uint32_t seed) {
  std::mt19937 random(seed);
  Program program;
  Oracle oracle;
  const auto add = [&](const Step& step) { oracle.take(program.emplace_back(step)); };
  for (int id = 0; id < 14; ++id) {
    Step step = random_work(random);
    step.id = id;
    for (auto open = oracle.unordered_with(step); !open.empty();
         open = oracle.unordered_with(step)) {
      // A wait somewhere else may or may not help, and makes orders that go through a third place.
      const int place = random() % 4 == 0 ? static_cast<int>(random() % (kHost + 1)) : step.place;
      add({.kind = Step::kWait, .place = place, .id = *open.rbegin()});
    }
    add(step);
  }
  return program;
}

double first_value(int rank, int buffer) { return 1 + buffer + 10 * rank; }

std::array<std::array<double, kBuffers>, 2> values_after(const Program& program) {
  std::array<std::array<double, kBuffers>, 2> values{};
  for (int buffer = 0; buffer < kBuffers; ++buffer) {
    for (int rank = 0; rank < 2; ++rank) values[rank][buffer] = first_value(rank, buffer);
  }
  for (const Step& step : program) {
    if (step.kind == Step::kWait) continue;
    const double sum = values[0][step.to] + values[1][step.to];
    for (auto& own : values) {
      const double copied = own[step.from] + (step.kind == Step::kAdd ? own[step.to] : 0);
      own[step.to] = step.kind == Step::kAllReduce ? sum : copied;
    }
  }
  return values;
}

std::array<double, kBuffers> execute(const Program& program, const Communicator& ranks) {
  const at::Device gpu = ranks.device();
  const std::array groups{ranks.process_group(),
                          current_host().new_group(ranks.process_group(), {})};
  const std::array streams{current_stream(gpu), side_stream(gpu), side_stream(gpu)};
  std::vector<at::Tensor> buffers;
  for (int buffer = 0; buffer < kBuffers; ++buffer) {
    const at::Tensor first = torch::full({2}, first_value(ranks.rank(), buffer), at::kDouble);
    buffers.push_back(buffer < kOnGpu ? first.to(gpu) : first.pin_memory());
  }

  std::map<int, c10::intrusive_ptr<c10d::Work>> works;
  std::map<int, c10::Event> events;
  for (const Step& step : program) {
    const bool on_host = step.place == kHost;
    const c10::Stream stream = streams[on_host ? 0 : step.place];
    const c10::StreamGuard guard(stream);
    if (step.kind == Step::kAllReduce) {
      std::vector tensors{buffers[step.to]};
      works[step.id] = groups[step.group]->allreduce(tensors);
    } else if (step.kind != Step::kWait) {
      step.kind == Step::kAdd ? buffers[step.to].add_(buffers[step.from])
                              : buffers[step.to].copy_(buffers[step.from], /*non_blocking=*/true);
      if (!on_host) events.emplace(step.id, event_on(stream));
    } else if (works.contains(step.id)) {
      works[step.id]->wait(std::chrono::minutes(on_host ? 1 : 0));
    } else {
      on_host ? events.at(step.id).synchronize() : events.at(step.id).block(stream);
    }
  }

  torch::cuda::synchronize(gpu.index());
  std::array<double, kBuffers> values{};
  for (int buffer = 0; buffer < kBuffers; ++buffer)
    values[buffer] = buffers[buffer][1].item<double>();
  return values;
}

/// Returns whether it has a race.
bool check(const Program& program, RunMode mode, uint32_t seed) {
  const bool races = has_race(program);
  const Report run =
      run_ranks({.mode = mode, .backend = "nccl", .seed = seed}, [&](const Communicator& ranks) {
        const auto values = execute(program, ranks);
        if (!races) EXPECT_EQ(values, values_after(program)[ranks.rank()]);
      });
  EXPECT_THAT(run, races ? ::testing::AllOf(Completed(), HasFinding("unordered_access"))
                         : CompletedWithoutFindings());
  return races;
}

void check_programs(RunMode mode, uint32_t count) {
  uint32_t needed_waits = 0;
  for (uint32_t seed = 0; seed < count && !::testing::Test::HasFailure(); ++seed) {
    SCOPED_TRACE(fmt::format("program {}", seed));
    const Program program = race_free_program(seed);
    EXPECT_FALSE(check(program, mode, seed));
    for (size_t i = 0; i < program.size(); ++i) {
      if (program[i].kind != Step::kWait) continue;
      SCOPED_TRACE(fmt::format("without step {}", i));
      Program without = program;
      without.erase(without.begin() + static_cast<ptrdiff_t>(i));
      if (check(without, mode, seed)) ++needed_waits;
    }
  }
  EXPECT_GT(needed_waits, 3 * count);
}

TEST(RandomOverlap, HasAFindingExactlyIfANeededWaitIsRemoved) { check_programs(RunMode::kSim, 60); }

TEST(RandomOverlap, IsJudgedAlikeInProcesses) { check_programs(RunMode::kProcess, 2); }

}  // namespace
}  // namespace lockstep::test::random_overlap
