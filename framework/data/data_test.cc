#include <random>

#include <gmock/gmock.h>

#include "lockstep/framework/data/data_loader.h"
#include "lockstep/testing/reference/reference.h"

namespace lockstep {
namespace {

TEST(Sampler, GivesTheIndicesOfPyTorchsDistributedSampler) {
  const nlohmann::json cases = test::read_reference("sampler")["cases"];
  ASSERT_FALSE(cases.empty());
  for (const auto& each : cases) {
    for (int rank = 0; rank < each["world_size"]; ++rank) {
      const Remainder remainder = each["drop_last"] ? Remainder::kDrop : Remainder::kPad;
      EXPECT_EQ(sample_indices(each["size"], {rank, each["world_size"], each["epoch"]},
                               {each["shuffle"], each["seed"], remainder}),
                each["indices"][rank].get<std::vector<int64_t>>())
          << each;
    }
  }
}

TEST(Sampler, ManyRanksGetTheSamePermutationsAsOne) {
  for (const auto& [size, epoch] : {std::pair{64, 0}, {64, 1}, {128, 1}, {64, 0}}) {
    const std::vector<int64_t> all = sample_indices(size, {0, 1, epoch}, {.shuffle = true});
    for (int rank = 0; rank < 64; ++rank) {
      EXPECT_EQ(sample_indices(size, {rank, 64, epoch}, {.shuffle = true}).front(), all[rank]);
    }
  }
}

TEST(DataLoader, NoReadOvertakesAPrefetchOfAnotherLoader) {
  struct Recording : Dataset {
    int64_t size() const override { return 200; }
    Batch get(std::span<const int64_t> indices) override {
      seen.push_back(indices[0]);
      return at::zeros({1});
    }
    std::vector<int64_t> seen;
  };
  const auto dataset = std::make_shared<Recording>();
  Batches even = DataLoader(dataset, {.prefetch = true}).open({0, 2});
  Batches odd = DataLoader(dataset).open({1, 2});
  std::vector<int64_t> expected{0};
  for (int64_t i = 0; i < 99; ++i) {
    even.next();
    odd.next();
    expected.insert(expected.end(), {2 * i + 2, 2 * i + 1});
  }
  EXPECT_EQ(dataset->seen, expected);
}

TEST(DataLoader, EvaluationShardsPartitionAnyDataset) {
  std::mt19937 random(1);
  for (int trial = 0; trial < 200; ++trial) {
    const int64_t size = random() % 40;
    const int world_size = 1 + static_cast<int>(random() % 9);
    const DataLoader loader(Batch{{"id", at::arange(size)}}, {.batch_size = 1 + trial % 5,
                                                              .shuffle = trial % 2 == 0,
                                                              .drop_last = true,
                                                              .prefetch = trial % 3 == 0});
    at::Tensor seen = at::zeros({size}, at::kLong);
    for (int rank = 0; rank < world_size; ++rank) {
      Batches batches = loader.open({rank, world_size, trial}, Reading::kEvaluation);
      while (const auto batch = batches.next()) seen += (*batch)["id"].bincount({}, size);
    }
    EXPECT_TRUE(seen.eq(1).all().item<bool>()) << size << " samples on " << world_size;
  }
}

}  // namespace
}  // namespace lockstep
