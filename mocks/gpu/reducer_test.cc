// c10d's gradient reducer, which needs pinned memory, streams and futures, runs on a virtual GPU.

#include <torch/torch.h>

#include "lockstep/framework/strategies/internal/plain_reducer.h"
#include "lockstep/mocks/gpu/internal/fixture.h"

namespace lockstep::test {
namespace {

using torch::Tensor;

/// Rank 0 of two, whose peer always contributes the same values.
class MirrorBackend : public c10d::Backend {
 public:
  MirrorBackend() : Backend(0, 2) {}

  c10::intrusive_ptr<c10d::Work> allreduce(std::vector<Tensor>& tensors,
                                           const c10d::AllreduceOptions& /*options*/) override {
    cpu_alias(tensors[0]).mul_(2);
    const auto future = c10::make_intrusive<c10::ivalue::Future>(c10::ListType::ofTensors(),
                                                                 std::vector{tensors[0].device()});
    future->markCompleted(tensors);
    return c10d::Work::create_from_future(future);
  }
};

using Reducer = OnFourGpus;

TEST_F(Reducer, AveragesGradientsAndFindsUnusedParameters) {
  const auto group = c10::make_intrusive<c10d::ProcessGroup>(0, 2);
  group->setBackend(c10::kCUDA, c10d::ProcessGroup::CUSTOM, c10::make_intrusive<MirrorBackend>());
  const Tensor used = torch::full({2}, 3.0, kGpu).requires_grad_();
  const Tensor unused = torch::ones({2}, kGpu).requires_grad_();
  constexpr int64_t kBucketBytes = 1024;
  lockstep::internal::PlainReducer reducer({used, unused}, {{0, 1}}, group, kBucketBytes,
                                           /*find_unused=*/true);

  reducer.prepare_for_forward();
  const Tensor loss = used.square().sum();
  reducer.prepare_for_backward({loss});
  loss.backward();

  EXPECT_TRUE(MatchesCpu(used.grad(), torch::full({2}, 6.0)));
  EXPECT_FALSE(unused.grad().defined());
  EXPECT_THAT(process->touched(), ::testing::ElementsAre(3));
}

}  // namespace
}  // namespace lockstep::test
