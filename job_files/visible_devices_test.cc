#include "lockstep/job_files/visible_devices.h"

#include <algorithm>
#include <numeric>
#include <random>

#include <fmt/ranges.h>
#include <gmock/gmock.h>
#include <gtest/gtest.h>

namespace lockstep::test {
namespace {

using ::testing::ElementsAre;
using ::testing::IsEmpty;

const std::vector<int> kFour = {0, 1, 2, 3};

TEST(VisibleGpus, UnsetShowsAll) { EXPECT_EQ(visible_gpus(std::nullopt, kFour), kFour); }

TEST(VisibleGpus, FollowsTheDriversRules) {
  const std::vector<std::pair<std::string, std::vector<int>>> cases = {
      {"", {}},
      {"2,1", {2, 1}},
      {"0,2,-1,1", {0, 2}},
      {"-1", {}},
      {"0,7,1", {0}},
      {"0,1,0", {}},
      {"1gpu2,2ampere", {1, 2}},
      {"0, 1", {0, 1}},
      {"+1,0,", {1, 0}},
      {"0-2", {0}},
      {"0,,1", {0}},
      {"0,x,1", {0}},
      {"99999999999999999999999", {}},
      {"NoDevFiles", {}},
      {"GPU-aaaaaaaa-0000-0000-0000-000000000001", {0}},
      {"GPU-aaaaaaad,GPU-aaaaaaab-0000", {3, 1}},
      {"GPU-aaaaaaa", {}},
      {"GPU-ffffffff", {}},
      {"GPU-aaaaaaab,GPU-aaaaaaab", {}},
      {"GPU-aaaaaaac,1", {2}},
      {"1,GPU-aaaaaaac", {1}},
      {"MIG-aaaaaaab-0000-0000-0000-000000000002", {1}},
      {"MIG-GPU-aaaaaaac-0000-0000-0000-000000000003/1/0", {2}},
      {"MIG-aaaaaaab,MIG-aaaaaaac", {1}},
  };
  for (const auto& [value, expected] : cases) {
    EXPECT_EQ(visible_gpus(value, kFour), expected) << '"' << value << '"';
  }
}

TEST(VisibleGpus, CountsOnlyWhatTheCgroupLeaves) {
  const std::vector<int> accessible = {2, 3};
  EXPECT_THAT(visible_gpus("1,0", accessible), ElementsAre(3, 2));
  EXPECT_THAT(visible_gpus("2,3", accessible), IsEmpty());
  EXPECT_THAT(visible_gpus(gpu_uuid(3), accessible), ElementsAre(3));
  EXPECT_THAT(visible_gpus(gpu_uuid(0), accessible), IsEmpty());
}

TEST(VisibleGpus, AnySelectionReadsBackByNumberAndByUuidPrefix) {
  std::vector<int> all(64);
  std::iota(all.begin(), all.end(), 0);
  std::mt19937 random(1);
  for (int round = 0; round < 50; ++round) {
    std::vector<int> chosen = all;
    std::ranges::shuffle(chosen, random);
    chosen.resize(random() % 16 + 1);
    std::vector<std::string> prefixes;
    prefixes.reserve(chosen.size());
    for (const int gpu : chosen) prefixes.push_back(gpu_uuid(gpu).substr(0, 12 + random() % 29));
    EXPECT_EQ(visible_gpus(fmt::to_string(fmt::join(chosen, ",")), all), chosen);
    EXPECT_EQ(visible_gpus(fmt::to_string(fmt::join(prefixes, ",")), all), chosen);
  }
}

}  // namespace
}  // namespace lockstep::test
