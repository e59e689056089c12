// What every backend must do, simulated or real. A test is a function of a Communicator that uses
// only c10d and the host, and expected values come from arithmetic on plain numbers.

#include "lockstep/testing/internal/conformance.h"

#include <algorithm>
#include <functional>
#include <numeric>
#include <vector>

#include <fmt/format.h>
#include <gmock/gmock.h>
#include <torch/torch.h>

#include "lockstep/framework/errors.h"

namespace lockstep::test::conformance {
namespace {

const std::vector<at::ScalarType> kDtypes = {at::kBool,     at::kByte,  at::kChar,
                                             at::kInt,      at::kLong,  at::kHalf,
                                             at::kBFloat16, at::kFloat, at::kDouble};

std::vector<Op> operators_for(const Communicator& ranks, at::ScalarType dtype) {
  std::vector<Op> operators = {Op::SUM, Op::PRODUCT, Op::MIN, Op::MAX};
  if (at::isFloatingType(dtype) || (is_nccl(ranks) && dtype != at::kBool)) {
    operators.push_back(Op::AVG);
  }
  if (!is_nccl(ranks) && !at::isFloatingType(dtype)) {
    operators.insert(operators.end(), {Op::BAND, Op::BOR, Op::BXOR});
  }
  return operators;
}

// What `from` holds for `to`. Small enough that a product over three ranks is exact in any dtype.
Numbers share(at::ScalarType dtype, int from, int to = 0) {
  Numbers numbers;
  for (int i = 0; i < kLength; ++i) {
    numbers.push_back(dtype == at::kBool ? ((i + 3 * to) >> from) & 1
                                         : 1 + (from * (i + 1) + 2 * to + i) % 5);
  }
  return numbers;
}

int64_t combine(Op op, int64_t one, int64_t other) {
  switch (op) {
    case Op::PRODUCT:
      return one * other;
    case Op::MIN:
      return std::min(one, other);
    case Op::MAX:
      return std::max(one, other);
    case Op::BAND:
      return one & other;
    case Op::BOR:
      return one | other;
    case Op::BXOR:
      return one ^ other;
    default:
      return one + other;
  }
}

Numbers reduced(at::ScalarType dtype, Op op, int world_size, int to = 0) {
  Numbers totals = share(dtype, 0, to);
  for (int from = 1; from < world_size; ++from) {
    std::ranges::transform(totals, share(dtype, from, to), totals.begin(),
                           [op](auto one, auto other) { return combine(op, one, other); });
  }
  for (double& total : totals) total /= op == Op::AVG ? world_size : 1;
  return totals;
}

void for_each_reduction(const Communicator& ranks,
                        const std::function<void(at::ScalarType, Op)>& body) {
  for (const at::ScalarType dtype : kDtypes) {
    for (const Op op : operators_for(ranks, dtype)) {
      SCOPED_TRACE(fmt::format("operator {}", static_cast<int>(op)));
      body(dtype, op);
    }
  }
}

TEST_P(Conformance, BroadcastCopiesFromAnyRoot) {
  on_every_rank([](const Communicator& ranks) {
    for (const at::ScalarType dtype : kDtypes) {
      for (int root = 0; root < ranks.world_size(); ++root) {
        Tensors tensors{on(ranks, dtype, share(dtype, ranks.rank()))};
        ranks.process_group()->broadcast(tensors, {.rootRank = root})->wait();
        expect_values(tensors[0], share(dtype, root));
      }
    }
  });
}

TEST_P(Conformance, AllReduceAppliesEachOperator) {
  on_every_rank([](const Communicator& ranks) {
    for_each_reduction(ranks, [&](at::ScalarType dtype, Op op) {
      Tensors tensors{on(ranks, dtype, share(dtype, ranks.rank()))};
      ranks.process_group()->allreduce(tensors, {.reduceOp = op})->wait();
      expect_values(tensors[0], reduced(dtype, op, ranks.world_size()));
    });
  });
}

TEST_P(Conformance, ReduceDeliversToTheRoot) {
  on_every_rank([](const Communicator& ranks) {
    const int root = ranks.world_size() - 1;
    for_each_reduction(ranks, [&](at::ScalarType dtype, Op op) {
      Tensors tensors{on(ranks, dtype, share(dtype, ranks.rank()))};
      ranks.process_group()->reduce(tensors, {.reduceOp = op, .rootRank = root})->wait();
      if (ranks.rank() == root) expect_values(tensors[0], reduced(dtype, op, ranks.world_size()));
    });
  });
}

TEST_P(Conformance, AllGatherKeepsRankOrder) {
  on_every_rank([](const Communicator& ranks) {
    for (const at::ScalarType dtype : kDtypes) {
      Tensors inputs{on(ranks, dtype, share(dtype, ranks.rank()))};
      TensorLists outputs{for_each_rank(ranks, [&](int) { return blank(ranks, dtype); })};
      ranks.process_group()->allgather(outputs, inputs)->wait();
      at::Tensor flat = blank(ranks, dtype, kLength * ranks.world_size());
      ranks.process_group()->_allgather_base(flat, inputs[0])->wait();
      for (int from = 0; from < ranks.world_size(); ++from) {
        expect_values(outputs[0][from], share(dtype, from));
        expect_values(flat.narrow(0, from * kLength, kLength), share(dtype, from));
      }
    }
  });
}

TEST_P(Conformance, GatherFillsTheRootsList) {
  on_every_rank([](const Communicator& ranks) {
    const int root = ranks.world_size() - 1;
    for (const at::ScalarType dtype : kDtypes) {
      Tensors inputs{on(ranks, dtype, share(dtype, ranks.rank()))};
      TensorLists outputs;
      if (ranks.rank() == root) {
        outputs.push_back(for_each_rank(ranks, [&](int) { return blank(ranks, dtype); }));
      }
      ranks.process_group()->gather(outputs, inputs, {.rootRank = root})->wait();
      for (int from = 0; ranks.rank() == root && from < ranks.world_size(); ++from) {
        expect_values(outputs[0][from], share(dtype, from));
      }
    }
  });
}

TEST_P(Conformance, ScatterGivesEachRankItsPiece) {
  on_every_rank([](const Communicator& ranks) {
    const int root = ranks.world_size() - 1;
    for (const at::ScalarType dtype : kDtypes) {
      TensorLists inputs;
      if (ranks.rank() == root) {
        inputs.push_back(
            for_each_rank(ranks, [&](int to) { return on(ranks, dtype, share(dtype, root, to)); }));
      }
      Tensors outputs{blank(ranks, dtype)};
      ranks.process_group()->scatter(outputs, inputs, {.rootRank = root})->wait();
      expect_values(outputs[0], share(dtype, root, ranks.rank()));
    }
  });
}

TEST_P(Conformance, ReduceScatterGivesEachRankItsReducedPiece) {
  on_every_rank([](const Communicator& ranks) {
    for_each_reduction(ranks, [&](at::ScalarType dtype, Op op) {
      TensorLists inputs{for_each_rank(
          ranks, [&](int to) { return on(ranks, dtype, share(dtype, ranks.rank(), to)); })};
      at::Tensor flat = at::cat(inputs[0]);
      Tensors outputs{blank(ranks, dtype)};
      ranks.process_group()->reduce_scatter(outputs, inputs, {.reduceOp = op})->wait();
      at::Tensor from_flat = blank(ranks, dtype);
      ranks.process_group()->_reduce_scatter_base(from_flat, flat, {.reduceOp = op})->wait();
      const Numbers expected = reduced(dtype, op, ranks.world_size(), ranks.rank());
      expect_values(outputs[0], expected);
      expect_values(from_flat, expected);
    });
  });
}

TEST_P(Conformance, AllToAllTransposes) {
  on_every_rank([](const Communicator& ranks) {
    for (const at::ScalarType dtype : kDtypes) {
      at::Tensor sent = at::cat(for_each_rank(
          ranks, [&](int to) { return on(ranks, dtype, share(dtype, ranks.rank(), to)); }));
      at::Tensor received = at::zeros_like(sent);
      std::vector<int64_t> equally;
      ranks.process_group()->alltoall_base(received, sent, equally, equally)->wait();
      for (int from = 0; from < ranks.world_size(); ++from) {
        expect_values(received.narrow(0, from * kLength, kLength),
                      share(dtype, from, ranks.rank()));
      }
    }
  });
}

TEST_P(Conformance, AllToAllTakesUnevenSplits) {
  on_every_rank([](const Communicator& ranks) {
    // Each rank sends its number to rank r, r times.
    std::vector<int64_t> sent_rows(ranks.world_size());
    std::iota(sent_rows.begin(), sent_rows.end(), 0);
    std::vector<int64_t> received_rows(ranks.world_size(), ranks.rank());
    const int total = ranks.world_size() * (ranks.world_size() - 1) / 2;
    at::Tensor sent = on(ranks, at::kLong, Numbers(total, ranks.rank()));
    at::Tensor received = blank(ranks, at::kLong, ranks.rank() * ranks.world_size());
    ranks.process_group()->alltoall_base(received, sent, received_rows, sent_rows)->wait();
    Numbers expected;
    for (int from = 0; from < ranks.world_size(); ++from) {
      expected.insert(expected.end(), ranks.rank(), from);
    }
    expect_values(received, expected);
  });
}

TEST_P(Conformance, BarrierWaitsForTheLastRank) {
  on_every_rank([](const Communicator& ranks) {
    constexpr std::chrono::milliseconds kDelay(20);
    Host& host = current_host();
    const auto start = host.now();
    ranks.barrier();
    if (ranks.rank() == ranks.world_size() - 1) host.sleep_for(kDelay);
    ranks.barrier();
    EXPECT_GE(host.now() - start, kDelay);
  });
}

TEST_P(Conformance, MessagesArriveInTheOrderSent) {
  on_every_rank([](const Communicator& ranks) {
    for (const at::ScalarType dtype : kDtypes) {
      for (int message = 0; message < 2 && ranks.rank() > 0; ++message) {
        Tensors tensors{blank(ranks, dtype)};
        ranks.process_group()->recv(tensors, ranks.rank() - 1, /*tag=*/0)->wait();
        expect_values(tensors[0], share(dtype, ranks.rank() - 1, message));
      }
      for (int message = 0; message < 2 && ranks.rank() + 1 < ranks.world_size(); ++message) {
        Tensors tensors{on(ranks, dtype, share(dtype, ranks.rank(), message))};
        ranks.process_group()->send(tensors, ranks.rank() + 1, /*tag=*/0)->wait();
      }
    }
  });
}

TEST_P(Conformance, CollectivesInFlightCanBeAwaitedInAnyOrder) {
  on_every_rank([](const Communicator& ranks) {
    Tensors first{on(ranks, at::kFloat, share(at::kFloat, ranks.rank()))};
    Tensors second{on(ranks, at::kLong, share(at::kLong, ranks.rank()))};
    const auto sum = ranks.process_group()->allreduce(first);
    const auto maximum = ranks.process_group()->allreduce(second, {.reduceOp = Op::MAX});
    maximum->wait();
    expect_values(second[0], reduced(at::kLong, Op::MAX, ranks.world_size()));
    const auto future = sum->getFuture();
    future->wait();
    expect_values(future->value().toTensorVector().at(0),
                  reduced(at::kFloat, Op::SUM, ranks.world_size()));
  });
}

TEST_P(Conformance, ScalarsAndEmptyTensorsPass) {
  on_every_rank([](const Communicator& ranks) {
    const at::Tensor scalar = torch::ones({}, ranks.device());
    ranks.all_reduce(scalar);
    EXPECT_EQ(scalar.item<int>(), ranks.world_size());
    EXPECT_EQ(at::stack(ranks.all_gather(scalar)).sum().item<int>(),
              ranks.world_size() * ranks.world_size());
    const at::Tensor empty = blank(ranks, at::kFloat, 0);
    ranks.all_reduce(empty);
    EXPECT_EQ(std::ssize(ranks.all_gather(empty)), ranks.world_size());
  });
}

TEST_P(Conformance, AScalarMeetsATensorOfOneAndAFlatTensorAnyOfItsSize) {
  on_every_rank([](const Communicator& ranks) {
    const at::Tensor one = on(ranks, at::kFloat, {1});
    ranks.all_reduce(ranks.rank() == 0 ? one[0] : one);
    expect_values(one, {1.0 * ranks.world_size()});
    const at::Tensor flat = on(ranks, at::kFloat, share(at::kFloat, ranks.rank()));
    ranks.broadcast(ranks.rank() == 0 ? flat.view({2, 3}) : flat);
    expect_values(flat, share(at::kFloat, 0));
  });
}

TEST_P(Conformance, ComplexNumbersAddButHaveNoMaximum) {
  on_every_rank([](const Communicator& ranks) {
    const at::Tensor number = at::view_as_complex(on(ranks, at::kFloat, {1, 2}));
    ranks.all_reduce(number);
    expect_values(at::view_as_real(number), {1.0 * ranks.world_size(), 2.0 * ranks.world_size()});
    EXPECT_THROW(ranks.all_reduce(number, Op::MAX), c10::Error);
  });
}

TEST_P(Conformance, ASubgroupHasItsOwnRanksAndSequence) {
  on_every_rank([](const Communicator& ranks) {
    const int last = ranks.world_size() - 1;
    const std::vector<int> ends = last > 0 ? std::vector{last, 0} : std::vector{0};
    const ProcessGroupPtr group = current_host().new_group(ranks.process_group(), {.ranks = ends});
    EXPECT_EQ(group != nullptr, ranks.rank() == 0 || ranks.rank() == last);
    if (group) {
      const Communicator members(group, ranks.device());
      EXPECT_EQ(ends[members.rank()], ranks.rank());
      const Tensors gathered = members.all_gather(on(ranks, at::kInt, {1.0 * ranks.rank()}));
      expect_values(at::cat(gathered), Numbers(ends.begin(), ends.end()));
    }
    EXPECT_EQ(ranks.reduce_numbers({1}, Op::SUM).front(), ranks.world_size());
    EXPECT_THROW(current_host().new_group(ranks.process_group(), {.ranks = {0, 0}}),
                 MisconfigurationError);
  });
}

TEST_P(Conformance, ValuesAndTextTravel) {
  on_every_rank([](const Communicator& ranks) {
    const std::string own(ranks.rank(), 'x');
    const int last = ranks.world_size() - 1;
    EXPECT_EQ(ranks.broadcast_text(own, last), std::string(last, 'x'));
    for (const size_t size : {0, 247, 248, 249, 256, 257, 5000}) {  // Short ones go another way.
      std::string text(size, '\0');
      std::iota(text.begin(), text.end(), 0);
      EXPECT_EQ(ranks.broadcast_text(ranks.rank() == last ? text : "other", last), text);
    }
    EXPECT_EQ(ranks.broadcast_value(ranks.rank(), last).toInt(), last);
    EXPECT_TRUE(ranks.all_equal("same"));
    EXPECT_EQ(ranks.all_equal(own), last == 0);
    EXPECT_EQ(std::ssize(ranks.gather_values(own)), ranks.rank() == 0 ? last + 1 : 0);
    const std::vector<c10::IValue> values = ranks.all_gather_values(own);
    for (int from = 0; from <= last; ++from) {
      EXPECT_EQ(values.at(from).toStringRef(), std::string(from, 'x'));
    }
  });
}

TEST_P(Conformance, RefusesArgumentsThatDoNotFitEachOther) {
  on_every_rank([](const Communicator& ranks) {
    at::Tensor input = blank(ranks, at::kFloat);
    EXPECT_THROW(ranks.broadcast(input, ranks.world_size()), c10::Error);
    at::Tensor too_long = blank(ranks, at::kFloat, (kLength + 1) * ranks.world_size());
    EXPECT_THROW(ranks.process_group()->_allgather_base(too_long, input), c10::Error);
  });
}

TEST_P(Conformance, RefusesToGatherIntoTooLongAList) {
  if (GetParam().ranks.mode == RunMode::kGpu)
    GTEST_SKIP() << "Real NCCL does not check the length.";
  on_every_rank([](const Communicator& ranks) {
    Tensors inputs{blank(ranks, at::kFloat)};
    TensorLists too_many{Tensors(ranks.world_size() + 1, inputs[0])};
    EXPECT_THROW(ranks.process_group()->allgather(too_many, inputs), c10::Error);
  });
}

// Rank 1 sends 7 with tag 7 and then 8 with tag 8. Rank 0 asks for tag 8 first.
at::Tensor receive_against_tag_order(const Communicator& ranks) {
  const at::Tensor both =
      ranks.rank() == 1 ? on(ranks, at::kLong, {7, 8}) : blank(ranks, at::kLong, 2);
  Tensors first{both.narrow(0, 0, 1)};
  Tensors second{both.narrow(0, 1, 1)};
  const auto& group = ranks.process_group();
  const auto one = ranks.rank() == 1 ? group->send(first, 0, 7) : group->recv(first, 1, 8);
  const auto other = ranks.rank() == 1 ? group->send(second, 0, 8) : group->recv(second, 1, 7);
  one->wait();
  other->wait();
  return both;
}

TEST_P(Gloo, MatchesMessagesByTag) {
  on_every_rank([](const Communicator& ranks) {
    const at::Tensor received = receive_against_tag_order(ranks);
    if (ranks.rank() == 0) expect_values(received, {8, 7});
  });
}

TEST_P(Gloo, ReceivesFromAnySource) {
  on_every_rank([](const Communicator& ranks) {
    Tensors tensors{on(ranks, at::kLong, {10.0 + ranks.rank()})};
    const auto work = ranks.rank() == 1 ? ranks.process_group()->send(tensors, 0, /*tag=*/0)
                                        : ranks.process_group()->recvAnysource(tensors, /*tag=*/0);
    work->wait();
    expect_values(tensors[0], {11});
    if (ranks.rank() == 0) EXPECT_EQ(work->sourceRank(), 1);
  });
}

TEST_P(Gloo, RefusesWhatItLacks) {
  on_every_rank([](const Communicator& ranks) {
    EXPECT_ANY_THROW(ranks.all_reduce(blank(ranks, at::kFloat), Op::BAND));
    EXPECT_ANY_THROW(ranks.all_reduce(blank(ranks, at::kLong), Op::AVG));
    EXPECT_ANY_THROW(ranks.broadcast(blank(ranks, at::kShort)));
    Tensors tensors{blank(ranks, at::kFloat)};
    EXPECT_ANY_THROW(
        ranks.process_group()->allreduce(tensors, {.reduceOp = premultiplied_sum(0.5)})->wait());
    Tensors pieces = for_each_rank(ranks, [&](int) { return blank(ranks, at::kFloat); });
#if TORCH_VERSION_MINOR < 12
    EXPECT_ANY_THROW(ranks.process_group()->alltoall(pieces, pieces));
#else
    Tensors received = for_each_rank(ranks, [&](int) { return blank(ranks, at::kFloat); });
    EXPECT_NO_THROW(ranks.process_group()->alltoall(received, pieces)->wait());
#endif
    Tensors uneven =
        for_each_rank(ranks, [&](int to) { return torch::zeros({1 + to + ranks.rank()}); });
    EXPECT_ANY_THROW(ranks.process_group()->alltoall(uneven, uneven));
    Tensors strided{torch::zeros({2, 3}).t()};
    EXPECT_ANY_THROW(ranks.process_group()->send(strided, 1 - ranks.rank(), /*tag=*/0));
  });
}

TEST_P(Nccl, AllToAllTakesLists) {
  on_every_rank([](const Communicator& ranks) {
    Tensors inputs = for_each_rank(
        ranks, [&](int to) { return on(ranks, at::kInt, share(at::kInt, ranks.rank(), to)); });
    Tensors outputs = for_each_rank(ranks, [&](int) { return blank(ranks, at::kInt); });
    ranks.process_group()->alltoall(outputs, inputs)->wait();
    for (int from = 0; from < ranks.world_size(); ++from) {
      expect_values(outputs[from], share(at::kInt, from, ranks.rank()));
    }
  });
}

TEST_P(Nccl, IgnoresTags) {
  on_every_rank(
      [](const Communicator& ranks) { expect_values(receive_against_tag_order(ranks), {7, 8}); });
}

TEST_P(Nccl, ScalesEachRanksShareBeforeAPremultipliedSum) {
  on_every_rank([](const Communicator& ranks) {
    Tensors tensors{on(ranks, at::kFloat, {8})};
    const double factor = ranks.rank() == 0 ? 0.5 : 0.25;
    ranks.process_group()->allreduce(tensors, {.reduceOp = premultiplied_sum(factor)})->wait();
    expect_values(tensors[0], {6});
  });
}

TEST_P(Nccl, RefusesWhatItLacks) {
  on_every_rank([](const Communicator& ranks) {
    EXPECT_THROW(ranks.all_reduce(torch::zeros({1})), c10::Error);
    EXPECT_THROW(ranks.all_reduce(torch::zeros({2, 3}, ranks.device()).t()), c10::Error);
    EXPECT_THROW(ranks.all_reduce(blank(ranks, at::kShort)), c10::Error);
    EXPECT_THROW(ranks.all_reduce(blank(ranks, at::kBool), Op::AVG), c10::Error);
    for (const Op op : {Op::BAND, Op::BOR, Op::BXOR}) {
      EXPECT_THROW(ranks.all_reduce(blank(ranks, at::kInt), op), c10::Error);
    }
    Tensors integers{blank(ranks, at::kInt)};
    EXPECT_THROW(ranks.process_group()->recvAnysource(integers, /*tag=*/0), c10::Error);
    EXPECT_THROW(ranks.process_group()->allreduce(integers, {.reduceOp = premultiplied_sum(0.5)}),
                 c10::Error);
  });
}

std::string name_of(const ::testing::TestParamInfo<Subject>& info) {
  const auto& [options, bare] = info.param;
  return fmt::format("{}{}_{}", bare ? "bare_" : "", options.backend, options.world_size);
}

Subject subject(RunMode mode, const char* backend, int world_size = 2, bool bare = false) {
  return {{.mode = mode, .world_size = world_size, .backend = backend}, bare};
}

std::vector<Subject> gated() {
  if (!is_standalone()) return {};
  return {subject(RunMode::kGpu, "nccl", 2, /*bare=*/true)};
}

using ::testing::Values;
using ::testing::ValuesIn;

INSTANTIATE_TEST_SUITE_P(Simulated, Conformance,
                         Values(subject(RunMode::kSim, "gloo", 1),
                                subject(RunMode::kSim, "gloo", 3),
                                subject(RunMode::kSim, "nccl", 2),
                                subject(RunMode::kSim, "nccl", 3)),
                         name_of);
INSTANTIATE_TEST_SUITE_P(Simulated, Gloo, Values(subject(RunMode::kSim, "gloo")), name_of);
INSTANTIATE_TEST_SUITE_P(Simulated, Nccl, Values(subject(RunMode::kSim, "nccl")), name_of);

INSTANTIATE_TEST_SUITE_P(Processes, Conformance,
                         Values(subject(RunMode::kProcess, "gloo", 3, /*bare=*/true),
                                subject(RunMode::kProcess, "gloo", 2),
                                subject(RunMode::kProcess, "nccl", 3)),
                         name_of);
INSTANTIATE_TEST_SUITE_P(Processes, Gloo,
                         Values(subject(RunMode::kProcess, "gloo", 2, /*bare=*/true),
                                subject(RunMode::kProcess, "gloo")),
                         name_of);
INSTANTIATE_TEST_SUITE_P(Processes, Nccl, Values(subject(RunMode::kProcess, "nccl")), name_of);

INSTANTIATE_TEST_SUITE_P(Gpu, Conformance, ValuesIn(gated()), name_of);
INSTANTIATE_TEST_SUITE_P(Gpu, Nccl, ValuesIn(gated()), name_of);

}  // namespace
}  // namespace lockstep::test::conformance
