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
