// The fixtures of the conformance suite, which runs each test on simulated and on real backends.
// conformance_test.cc lists those.
#pragma once

#include <functional>
#include <map>
#include <vector>

#include <gmock/gmock.h>
#include <torch/torch.h>

#include "lockstep/framework/host/host.h"
#include "lockstep/testing/gates.h"
#include "lockstep/testing/matchers.h"
#include "lockstep/testing/pool.h"

namespace lockstep::test::conformance {

using Op = Communicator::Op;
using Tensors = std::vector<at::Tensor>;
using TensorLists = std::vector<Tensors>;
using Numbers = std::vector<double>;

inline constexpr int kLength = 6;

inline bool is_nccl(const Communicator& ranks) {
  return ranks.process_group()->getBackendName() == "nccl";
}

// Conversion truncates an integer's average, and makes a sum of bools their OR.
inline at::Tensor on(const Communicator& ranks, at::ScalarType dtype, const Numbers& numbers) {
  return torch::tensor(numbers, at::kDouble).to(dtype).to(ranks.device());
}

inline at::Tensor blank(const Communicator& ranks, at::ScalarType dtype, int64_t length = kLength) {
  return torch::zeros({length}, torch::dtype(dtype).device(ranks.device()));
}

inline Tensors for_each_rank(const Communicator& ranks,
                             const std::function<at::Tensor(int)>& make) {
  Tensors tensors;
  tensors.reserve(ranks.world_size());
  for (int rank = 0; rank < ranks.world_size(); ++rank) tensors.push_back(make(rank));
  return tensors;
}

// The tolerance allows for the rounding of an average.
inline void expect_values(const at::Tensor& actual, const Numbers& numbers) {
  const at::Tensor expected = torch::tensor(numbers, at::kDouble).to(actual.scalar_type());
  const double tolerance = actual.element_size() == 2 ? 1.0 / 128 : 1e-6;
  EXPECT_TRUE(at::allclose(actual.cpu().to(at::kDouble), expected.to(at::kDouble), tolerance))
      << actual.dtype() << '\n'
      << actual.cpu() << "\nis not\n"
      << expected;
}

struct Subject {
  RanksOptions ranks;
  /// The real host's own group, with none of the harness's checks in front of it.
  bool bare = false;
};

inline Host* real_host = nullptr;

inline void on_bare_backend(const Communicator& ranks, void (*body)(const Communicator&)) {
  const ScopedHost scope(*real_host);
  // One for the life of a pool's worker.
  static const Communicator bare(
      real_host->init_process_group(
          {.backend = ranks.process_group()->getBackendName(),
           .rank = ranks.rank(),
           .world_size = ranks.world_size(),
           .main_port = static_cast<int>(ranks.broadcast_value(real_host->free_port()).toInt())}),
      ranks.device());
  body(bare);
}

inline Pool& pool_for(const RanksOptions& options) {
  static std::map<std::string, Pool> pools;
  return pools.try_emplace(options.backend + std::to_string(options.world_size), options)
      .first->second;
}

class Conformance : public ::testing::TestWithParam<Subject> {
 protected:
  void SetUp() override {
    real_host = &current_host();
    const RanksOptions& options = GetParam().ranks;
    if (options.mode != RunMode::kGpu) return;
    LOCKSTEP_SKIP_UNLESS({.min_gpus = options.world_size, .backend = options.backend});
  }

  /// Whether the backend is the real one, with none of the harness's checks in front of it.
  static bool is_bare() { return GetParam().bare; }

  template <typename Body>
  static void on_every_rank(Body body) {
    const auto& [options, bare] = GetParam();
    if (options.mode == RunMode::kSim) {
      EXPECT_THAT(run_ranks(options, body), Completed());
      return;
    }
    Pool& pool = pool_for(options);
    EXPECT_THAT(bare ? pool.run([](const Communicator& ranks) { on_bare_backend(ranks, Body()); })
                     : pool.run(body),
                Completed());
  }
};

// For rules that only one backend has.
class Gloo : public Conformance {};
class Nccl : public Conformance {};

// LibTorch's own function for this has different names in different releases.
inline c10d::ReduceOp premultiplied_sum(const auto& factor) {
  c10d::ReduceOp op;
  op.op_ = c10d::ReduceOp::PREMUL_SUM;
  op.supplement_ = c10::make_intrusive<c10d::NCCLPreMulSumSupplement>(factor);
  return op;
}

}  // namespace lockstep::test::conformance
