#include "lockstep/framework/collectives/uneven.h"

#include <random>

#include <gmock/gmock.h>
#include <torch/torch.h>

#include "lockstep/framework/errors.h"
#include "lockstep/testing/matchers.h"
#include "lockstep/testing/pool.h"

namespace lockstep {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::IsEmpty;

void expect_same(const at::Tensor& actual, const at::Tensor& expected, at::Device device) {
  ASSERT_EQ(actual.defined(), expected.defined());
  if (!expected.defined()) return;
  EXPECT_EQ(actual.device(), device);
  EXPECT_EQ(actual.dtype(), expected.dtype());
  EXPECT_TRUE(actual.cpu().equal(expected)) << actual.cpu() << "\nis not\n" << expected;
}

// Any dtype and shape, often transposed, and sometimes undefined.
std::vector<at::Tensor> random_list(uint64_t seed) {
  constexpr std::array kDtypes = {at::kBool, at::kByte,  at::kShort,  at::kLong,
                                  at::kHalf, at::kFloat, at::kDouble, at::kComplexDouble};
  std::mt19937_64 random(seed);
  std::vector<at::Tensor> list(random() % 4);
  for (at::Tensor& tensor : list) {
    if (random() % 5 == 0) continue;
    std::vector<int64_t> shape(random() % 4);
    for (int64_t& size : shape) size = random() % 4;
    tensor = (torch::arange(c10::multiply_integers(shape)) + static_cast<int>(random() % 50))
                 .view(shape)
                 .to(kDtypes.at(random() % kDtypes.size()));
    if (random() % 2 == 0) tensor = tensor.transpose(0, -1);
  }
  return list;
}

class Gather : public ::testing::TestWithParam<test::RanksOptions> {
 protected:
  static void on_two_ranks(void (*body)(const Communicator&)) {
    if (GetParam().mode == test::RunMode::kSim) {
      EXPECT_THAT(test::run_ranks(GetParam(), body), test::Completed());
      return;
    }
    static test::Pool pool(GetParam());
    EXPECT_THAT(pool.run(body), test::Completed());
  }
};

TEST_P(Gather, KeepsEachRanksOwnShape) {
  on_two_ranks([](const Communicator& ranks) {
    const auto lengths = all_gather_uneven(ranks, torch::ones({ranks.rank()}, ranks.device()));
    expect_same(lengths.at(0), torch::ones({0}), ranks.device());
    expect_same(lengths.at(1), torch::ones({1}), ranks.device());
    const auto shapes =
        all_gather_uneven(ranks, torch::ones({1 + ranks.rank(), 2 - ranks.rank()}, ranks.device()));
    expect_same(shapes.at(0), torch::ones({1, 2}), ranks.device());
    expect_same(shapes.at(1), torch::ones({2, 1}), ranks.device());
  });
}

TEST_P(Gather, TakesNonContiguousTensors) {
  on_two_ranks([](const Communicator& ranks) {
    const at::Tensor grid = torch::arange(6, ranks.device()).view({3, 2});
    const auto columns = all_gather_uneven(ranks, grid.select(1, ranks.rank()));
    expect_same(columns.at(0), torch::tensor({0, 2, 4}), ranks.device());
    expect_same(columns.at(1), torch::tensor({1, 3, 5}), ranks.device());
  });
}

TEST_P(Gather, ServesARankThatKnowsNeitherDtypeNorShape) {
  on_two_ranks([](const Communicator& ranks) {
    const at::Tensor known = torch::ones({2, 3}, at::kShort);
    const auto each =
        all_gather_uneven(ranks, ranks.rank() == 1 ? known.to(ranks.device()) : at::Tensor());
    expect_same(each.at(0), {}, ranks.device());
    expect_same(each.at(1), known, ranks.device());
  });
}

TEST_P(Gather, ReturnsCpuTensorsToTheCpuAndLeavesAutograd) {
  on_two_ranks([](const Communicator& ranks) {
    const auto each = all_gather_uneven(ranks, torch::ones({2}, torch::requires_grad()));
    expect_same(each.at(1), torch::ones({2}), at::kCPU);
    EXPECT_FALSE(each.at(ranks.rank()).requires_grad());
  });
}

TEST_P(Gather, CarriesRandomListsUnchanged) {
  on_two_ranks([](const Communicator& ranks) {
    for (uint64_t seed = 0; seed < 400; seed += 2) {
      std::vector<at::Tensor> own = random_list(seed + ranks.rank());
      for (at::Tensor& tensor : own) tensor = tensor.defined() ? tensor.to(ranks.device()) : tensor;
      const auto lists = all_gather_lists(ranks, own);
      for (int rank = 0; rank < 2; ++rank) {
        const std::vector<at::Tensor> expected = random_list(seed + rank);
        EXPECT_EQ(lists.at(rank).size(), expected.size());
        for (size_t i = 0; i < expected.size(); ++i) {
          expect_same(lists[rank].at(i), expected[i], ranks.device());
        }
      }
    }
  });
}

TEST_P(Gather, PadsToTheWidestRankAndTellsTheTrueShapes) {
  on_two_ranks([](const Communicator& ranks) {
    const int64_t width = ranks.rank() == 0 ? 37 : 52;
    const auto [values, shapes] =
        all_gather_padded(ranks, torch::full({8, width}, width, ranks.device()), /*padding=*/-1);
    const at::Tensor narrow = torch::cat({torch::full({8, 37}, 37), torch::full({8, 15}, -1)}, 1);
    expect_same(values, torch::cat({narrow, torch::full({8, 52}, 52)}), ranks.device());
    EXPECT_THAT(shapes, ElementsAre(ElementsAre(8, 37), ElementsAre(8, 52)));
  });
}

TEST_P(Gather, PadsAroundRanksWithoutData) {
  on_two_ranks([](const Communicator& ranks) {
    const auto [values, shapes] = all_gather_padded(
        ranks, ranks.rank() == 0 ? at::Tensor() : torch::ones({2, 3}, ranks.device()));
    expect_same(values, torch::ones({2, 3}), ranks.device());
    EXPECT_THAT(shapes, ElementsAre(IsEmpty(), ElementsAre(2, 3)));
    EXPECT_FALSE(all_gather_padded(ranks, {}).values.defined());
  });
}

TEST_P(Gather, RefusesOnEveryRankToPadWhatCannotBeJoined) {
  on_two_ranks([](const Communicator& ranks) {
    const at::Tensor own = ranks.rank() == 0 ? torch::ones({2}) : torch::ones({2, 3});
    EXPECT_THAT([&] { all_gather_padded(ranks, own); },
                ::testing::ThrowsMessage<Error>(
                    HasSubstr("rank 0 has float32[2] and rank 1 has float32[2, 3]")));
  });
}

INSTANTIATE_TEST_SUITE_P(
    Simulated, Gather,
    ::testing::Values(test::RanksOptions{.mode = test::RunMode::kSim, .backend = "gloo"},
                      test::RanksOptions{.mode = test::RunMode::kSim, .backend = "nccl"}),
    [](const auto& each) { return each.param.backend; });
INSTANTIATE_TEST_SUITE_P(Pool, Gather,
                         ::testing::Values(test::RanksOptions{.mode = test::RunMode::kProcess}),
                         [](const auto& each) { return each.param.backend; });

TEST(GatherAlone, NeedsNoProcessGroup) {
  expect_same(all_gather_uneven(Communicator(), torch::arange(3)).at(0), torch::arange(3),
              at::kCPU);
}

}  // namespace
}  // namespace lockstep
