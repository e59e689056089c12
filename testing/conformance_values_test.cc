// The rules of docs/order.md that decide which calls a backend takes, and what values come out. A
// test's name starts with the number of its rule.

#include <cmath>
#include <limits>

#include "lockstep/testing/internal/conformance.h"

namespace lockstep::test::conformance {
namespace {

at::Tensor floats(const Communicator& ranks, const Numbers& numbers) {
  return on(ranks, at::kFloat, numbers);
}

// 1 + 2 + ... + the number of ranks.
double triangle(const Communicator& ranks) {
  return ranks.world_size() * (ranks.world_size() + 1) / 2.0;
}

TEST_P(Nccl, N6ASynchronousCallReturnsNoWork) {
  on_every_rank([](const Communicator& ranks) {
    Tensors tensors{floats(ranks, {1.0 + ranks.rank()})};
    EXPECT_EQ(ranks.process_group()->allreduce(tensors, {.asyncOp = false}).get(), nullptr);
    expect_values(tensors[0], {3});
  });
}

TEST_P(Gloo, N6ASynchronousCallStillReturnsItsWork) {
  on_every_rank([](const Communicator& ranks) {
    Tensors tensors{floats(ranks, {1.0 + ranks.rank()})};
    const auto work = ranks.process_group()->allreduce(tensors, {.asyncOp = false});
    ASSERT_NE(work.get(), nullptr);
    work->wait();
    expect_values(tensors[0], {3});
  });
}

TEST_P(Nccl, N8ABatchExchangesInBothDirections) {
  on_every_rank([](const Communicator& ranks) {
    const auto& group = ranks.process_group();
    Tensors mine{floats(ranks, {1.0 + ranks.rank()})};
    Tensors theirs{floats(ranks, {0})};
    group->startCoalescing(c10::kCUDA);
    group->send(mine, 1 - ranks.rank(), /*tag=*/0);
    group->recv(theirs, 1 - ranks.rank(), /*tag=*/0);
    group->endCoalescing(c10::kCUDA)->wait();
    expect_values(theirs[0], {2.0 - ranks.rank()});
  });
}

TEST_P(Nccl, N8ABatchTakesCollectives) {
  on_every_rank([](const Communicator& ranks) {
    const auto& group = ranks.process_group();
    Tensors summed{floats(ranks, {1.0 + ranks.rank()})};
    Tensors copied{floats(ranks, {5.0 + ranks.rank()})};
    group->startCoalescing(c10::kCUDA);
    group->allreduce(summed);
    group->broadcast(copied, {.rootRank = 1});
    group->endCoalescing(c10::kCUDA)->wait();
    expect_values(at::cat({summed[0], copied[0]}), {3, 6});
  });
}

TEST_P(Conformance, N8TheCoalescedCallsTakeSeveralTensors) {
  on_every_rank([](const Communicator& ranks) {
    const auto& group = ranks.process_group();
    const int size = ranks.world_size();
    const double own = 1.0 + ranks.rank();
    Tensors parts{floats(ranks, {own}), floats(ranks, {10 * own, 100 * own})};
    Tensors wholes{blank(ranks, at::kFloat, size), blank(ranks, at::kFloat, 2 * size)};
    group->allgather_into_tensor_coalesced(wholes, parts)->wait();
    expect_values(wholes[0].slice(0, -1), {1.0 * size});
    expect_values(wholes[1].slice(0, -2), {10.0 * size, 100.0 * size});

    group->reduce_scatter_tensor_coalesced(parts, wholes)->wait();
    expect_values(at::cat(parts), {size * own, 10 * size * own, 100 * size * own});

    group->allreduce_coalesced(parts)->wait();
    const double total = size * triangle(ranks);
    expect_values(at::cat(parts), {total, 10 * total, 100 * total});
  });
}

void gather_two_tensors(const Communicator& ranks) {
  Tensors inputs{floats(ranks, {1.0 + ranks.rank()}), floats(ranks, {5.0 + ranks.rank(), 9})};
  TensorLists outputs;
  for (int rank = 0; rank < 2; ++rank)
    outputs.push_back({at::zeros_like(inputs[0]), at::zeros_like(inputs[1])});
  ranks.process_group()->allgather_coalesced(outputs, inputs)->wait();
  expect_values(at::cat(outputs[0]), {1, 5, 9});
  expect_values(at::cat(outputs[1]), {2, 6, 9});
}

TEST_P(Gloo, N8HasAllGatherCoalescedButNoBatches) {
  on_every_rank([](const Communicator& ranks) {
    gather_two_tensors(ranks);
    EXPECT_THROW(ranks.process_group()->startCoalescing(c10::kCPU), c10::Error);
  });
}

TEST_P(Nccl, N8LacksAllGatherCoalesced) {
  on_every_rank([](const Communicator& ranks) { EXPECT_ANY_THROW(gather_two_tensors(ranks)); });
}

TEST_P(Gloo, N13TakesAViewWithGapsForAdjacentElements) {
  on_every_rank([](const Communicator& ranks) {
    const at::Tensor whole = floats(ranks, {1, 2, 3, 4});
    Tensors every_other{whole.slice(0, 0, 4, 2)};
    ranks.process_group()->allreduce(every_other)->wait();
    expect_values(whole, {2, 4, 3, 4});
  });
}

TEST_P(Nccl, N14SendsInTheOrderOfMemory) {
  on_every_rank([](const Communicator& ranks) {
    const at::Tensor rows = floats(ranks, {1, 2, 3, 4}).view({2, 2});
    Tensors tensors{ranks.rank() == 0 ? rows.t() : at::zeros_like(rows)};
    const auto& group = ranks.process_group();
    (ranks.rank() == 0 ? group->send(tensors, 1, 0) : group->recv(tensors, 0, 0))->wait();
    if (ranks.rank() == 1) expect_values(tensors[0].flatten(), {1, 2, 3, 4});
  });
}

TEST_P(Nccl, N14AddsChannelsLastToChannelsFirstByPlaceInMemory) {
  on_every_rank([](const Communicator& ranks) {
    const at::Tensor image = floats(ranks, {1, 2, 3, 4}).view({1, 2, 1, 2});
    Tensors tensors{ranks.rank() == 0 ? image : image.contiguous(at::MemoryFormat::ChannelsLast)};
    ranks.process_group()->allreduce(tensors)->wait();
    expect_values(tensors[0].flatten(), {2, 5, 5, 8});
  });
}

TEST_P(Nccl, N15MinimumAndMaximumKeepOnlyANanThatAllHave) {
  on_every_rank([](const Communicator& ranks) {
    constexpr double kNan = std::numeric_limits<double>::quiet_NaN();
    for (const Op op : {Op::MIN, Op::MAX}) {
      const at::Tensor values =
          floats(ranks, ranks.rank() == 0 ? Numbers{kNan, 2, kNan} : Numbers{1, kNan, kNan});
      ranks.all_reduce(values, op);
      expect_values(values.slice(0, 0, 2), {1, 2});
      EXPECT_TRUE(std::isnan(values[2].item<float>()));
    }
  });
}

at::Tensor complex_number(const Communicator& ranks, double real, double imaginary) {
  return at::view_as_complex(floats(ranks, {real, imaginary}).view({1, 2}));
}

TEST_P(Conformance, N16ComplexNumbersAreBroadcastAndReducedButNotGathered) {
  on_every_rank([](const Communicator& ranks) {
    const auto& group = ranks.process_group();
    Tensors tensors{complex_number(ranks, 1 + ranks.rank(), 2)};
    group->broadcast(tensors)->wait();
    expect_values(at::view_as_real(tensors[0]).flatten(), {1, 2});
    group->reduce(tensors)->wait();
    const double size = ranks.world_size();
    if (ranks.rank() == 0) expect_values(at::view_as_real(tensors[0]).flatten(), {size, 2 * size});
    TensorLists outputs{for_each_rank(ranks, [&](int) { return at::zeros_like(tensors[0]); })};
    EXPECT_ANY_THROW(group->allgather(outputs, tensors)->wait());
  });
}

TEST_P(Nccl, N16ComplexNumbersAreNeitherScatteredNorSent) {
  on_every_rank([](const Communicator& ranks) {
    const auto& group = ranks.process_group();
    Tensors tensors{complex_number(ranks, 1, 2)};
    at::Tensor whole = at::cat({tensors[0], tensors[0]});
    EXPECT_ANY_THROW(group->_reduce_scatter_base(tensors[0], whole));
    EXPECT_ANY_THROW(ranks.rank() == 0 ? group->send(tensors, 1, 0) : group->recv(tensors, 0, 0));
  });
}

TEST_P(Nccl, N17AnAverageIsScaledBeforeItCanOverflow) {
  on_every_rank([](const Communicator& ranks) {
    const at::Tensor large = on(ranks, at::kHalf, {49152});  // The largest is 65,504.
    ranks.all_reduce(large, Op::AVG);
    expect_values(large, {49152});
  });
}

Tensors one_and_two_elements(const Communicator& ranks) {
  return {floats(ranks, {1}), floats(ranks, {2, 3})};
}

TEST_P(Nccl, N18ListsMayHaveUnequalParts) {
  on_every_rank([](const Communicator& ranks) {
    TensorLists parts{one_and_two_elements(ranks)};
    Tensors own{at::zeros_like(parts[0][ranks.rank()])};
    ranks.process_group()->reduce_scatter(own, parts)->wait();
    ranks.process_group()->allgather(parts, own)->wait();
    expect_values(at::cat(parts[0]), {2, 4, 6});
  });
}

TEST_P(Gloo, N18ListsMustHaveEqualParts) {
  on_every_rank([](const Communicator& ranks) {
    TensorLists parts{one_and_two_elements(ranks)};
    Tensors own{parts[0][ranks.rank()].clone()};
    EXPECT_ANY_THROW(ranks.process_group()->allgather(parts, own));
  });
}

TEST_P(Nccl, N19APremultipliedSumOfBfloat16IsRefusedWithTheReason) {
  if (is_bare()) GTEST_SKIP() << "Real NCCL takes it, and misreads the factor.";
  on_every_rank([](const Communicator& ranks) {
    Tensors tensors{blank(ranks, at::kBFloat16)};
    EXPECT_THAT(
        [&] { ranks.process_group()->allreduce(tensors, {.reduceOp = premultiplied_sum(0.5)}); },
        ::testing::ThrowsMessage<c10::Error>(::testing::HasSubstr("0.5 gives zeros")));
  });
}

TEST_P(Nccl, N20OnlyTheRootPassesAList) {
  on_every_rank([](const Communicator& ranks) {
    const int other = 1 - ranks.rank();
    Tensors own{blank(ranks, at::kFloat)};
    TensorLists one_empty_list(1);
    EXPECT_ANY_THROW(ranks.process_group()->gather(one_empty_list, own, {.rootRank = other}));
    EXPECT_ANY_THROW(ranks.process_group()->scatter(own, one_empty_list, {.rootRank = other}));
  });
}

TEST_P(Gloo, N22AFlatWholeCannotBeStacked) {
  on_every_rank([](const Communicator& ranks) {
    at::Tensor part = blank(ranks, at::kFloat, 3);
    at::Tensor stacked = torch::zeros({2, 3});
    EXPECT_ANY_THROW(ranks.process_group()->_allgather_base(stacked, part)->wait());
    EXPECT_ANY_THROW(ranks.process_group()->_reduce_scatter_base(part, stacked)->wait());
  });
}

TEST_P(Nccl, N22AFlatWholeCanBeStacked) {
  on_every_rank([](const Communicator& ranks) {
    at::Tensor part = floats(ranks, {1.0 + ranks.rank(), 7});
    at::Tensor stacked = torch::zeros({2, 2}, ranks.device());
    ranks.process_group()->_allgather_base(stacked, part)->wait();
    expect_values(stacked.flatten(), {1, 7, 2, 7});
  });
}

}  // namespace
}  // namespace lockstep::test::conformance
