// On a real GPU, autograd runs the backward pass on a thread of its own. It does the same on the
// CPU once backward passes are nested deeply enough, which is how these tests get there.

#include <random>
#include <thread>

#include <ATen/ThreadLocalState.h>

#include "lockstep/framework/host/forwarding_host.h"
#include "lockstep/framework/host/process_group.h"
#include "lockstep/framework/strategies/distributed_data_parallel.h"
#include "lockstep/framework/strategies/sync_batch_norm.h"
#include "lockstep/testing/internal/support.h"

namespace lockstep::test {
namespace {

/// A loss whose backward pass calls `body` on one of autograd's threads.
at::Tensor loss_that_calls(const std::function<void()>& body, int depth = 70,
                           std::thread::id caller = std::this_thread::get_id()) {
  const at::Tensor loss = at::zeros({}).requires_grad_();
  loss.register_hook([=](const at::Tensor& /*gradient*/) {
    const at::AutoGradMode gradients(true);
    if (depth > 0) return loss_that_calls(body, depth - 1, caller).backward();
    EXPECT_NE(std::this_thread::get_id(), caller);
    body();
  });
  return loss;
}

TEST(BackwardOnAnotherThread, KeepsTheLabelAndTheHost) {
  ForwardingHost host;
  const ScopedHost scope(host);
  const ScopedLabel label("my gradients", CallSite("train.cc", 41));
  MockFunction<void(std::string_view, std::string_view, int, const Host*)> seen;
  EXPECT_CALL(seen, Call("my gradients", "train.cc", 41, &host));
  loss_that_calls([&] {
    const auto& [purpose, site] = current_label();
    seen.Call(purpose, site.file, site.line, &current_host());
  }).backward();
}

TEST(BackwardOnAnotherThread, DdpsReductionsKeepTheirPurposeAndCallSite) {
  const auto backend = c10::make_intrusive<NiceMock<MockBackend>>(0, 1);
  nn::Linear model(2, 1);
  DistributedDataParallel ddp(*model, Communicator(make_process_group(backend), at::kCPU));
  MockBackend echo(0, 1);
  EXPECT_CALL(echo, allreduce);
  EXPECT_CALL(*backend, allreduce).WillOnce([&](auto& tensors, const auto& options) {
    EXPECT_EQ(current_label().purpose, "gradients");
    EXPECT_EQ(current_label().site.line, 41);
    return echo.allreduce(tensors, options);
  });
  ddp.backward(loss_that_calls([&] { model(at::ones({1, 2})).sum().backward(); }),
               /*retain_graph=*/false, CallSite("train.cc", 41));
}

TEST(BackwardOnAnotherThread, ARecomputedBatchNormStaysSynchronized) {
  const auto backend = c10::make_intrusive<NiceMock<MockBackend>>(0, 2);
  const ScopedSyncBatchNorm synced(Communicator(make_process_group(backend), at::kCPU));
  nn::BatchNorm1d norm(2);
  EXPECT_CALL(*backend, allreduce);
  loss_that_calls([&] { norm(at::eye(2)); }).backward();
}

TEST(Labels, WorkThatOutlivesAScopeSeesTheOneAroundIt) {
  const ScopedLabel outer("outer");
  const at::ThreadLocalState state = [] {
    const ScopedLabel inner("inner");
    return at::ThreadLocalState();
  }();
  std::jthread([&] {
    EXPECT_EQ(current_label().purpose, "");
    const at::ThreadLocalStateGuard inherited(state);
    EXPECT_EQ(current_label().purpose, "outer");
  }).join();
}

TEST(Labels, TheInnermostCountsHoweverLabelsAndHostsNest) {
  std::mt19937 random(0);
  const std::function<void(int, int, const Host*)> descend = [&](int depth, int line,
                                                                 const Host* host) {
    for (int branch = 0; branch < 2 && depth < 8; ++branch) {
      if (random() % 2 == 0) {
        const ScopedLabel label("", CallSite("", depth + 1));
        descend(depth + 1, depth + 1, host);
      } else {
        ForwardingHost own;
        const ScopedHost scope(own);
        descend(depth + 1, line, &own);
      }
    }
    EXPECT_EQ(current_label().site.line, line);
    EXPECT_EQ(&current_host(), host);
  };
  descend(0, 0, &current_host());
}

}  // namespace
}  // namespace lockstep::test
