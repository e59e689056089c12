#include <algorithm>
#include <numeric>
#include <random>

#include <gmock/gmock.h>

#include "lockstep/framework/devices/internal/selection.h"
#include "lockstep/framework/errors.h"

namespace lockstep::internal {
namespace {

using ::testing::AllOf;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::IsEmpty;
using ::testing::SizeIs;
using ::testing::ThrowsMessage;

std::vector<int> by_gpus(const Devices& gpus, int visible = 16) {
  return select_gpus(parse_devices({}, gpus), visible);
}

std::vector<int> by_devices(const Devices& devices) {
  return select_gpus(parse_devices(devices, {}), 16);
}

template <typename T>
concept ListOf = requires(T item) { Devices{item}; };

static_assert(!std::is_convertible_v<double, Devices>);
static_assert(!std::is_convertible_v<bool, Devices>);
static_assert(!ListOf<std::nullptr_t> && !ListOf<const char*> && !ListOf<double> && ListOf<int>);

TEST(Gpus, ZeroSelectsNone) {
  EXPECT_THAT(by_gpus(0), IsEmpty());
  EXPECT_THAT(by_gpus(0, 0), IsEmpty());
}

TEST(Gpus, ANumberIsACountAndAListIsIds) {
  EXPECT_THAT(by_gpus(1), ElementsAre(0));
  EXPECT_THAT(by_gpus(3), ElementsAre(0, 1, 2));
  EXPECT_THAT(by_gpus(-1), SizeIs(16));
  EXPECT_THAT(by_gpus("-1"), SizeIs(16));
  EXPECT_THAT(by_gpus({0}), ElementsAre(0));
  EXPECT_THAT(by_gpus({1, 3}), ElementsAre(1, 3));
}

TEST(Gpus, AnyTextIsIds) {
  EXPECT_THAT(by_gpus("0"), ElementsAre(0));
  EXPECT_THAT(by_gpus("3"), ElementsAre(3));
  EXPECT_THAT(by_gpus("1, 3"), ElementsAre(1, 3));
}

TEST(Gpus, MalformedValuesAreRefused) {
  for (const Devices& gpus : std::vector<Devices>{-2, std::vector<int>{}, Devices{-1}, "", "0.1",
                                                  "false", Devices{1, 1}, "1,,2", ",", "0-3"}) {
    EXPECT_THAT([&] { by_gpus(gpus); }, ThrowsMessage<MisconfigurationError>(HasSubstr("gpus=")));
  }
}

TEST(Gpus, AMissingIdIsRefusedWithWhatExists) {
  EXPECT_THAT([] { by_gpus({1, 2, 19}); },
              ThrowsMessage<MisconfigurationError>(
                  AllOf(HasSubstr("[1, 2, 19]"), HasSubstr("16 GPUs"), HasSubstr("14, 15]"))));
}

TEST(Gpus, AreRefusedWhereThereAreNone) {
  for (const Devices& gpus : std::vector<Devices>{1, 3, {1, 2}, {0, 1}, -1, "-1"}) {
    EXPECT_THAT([&] { by_gpus(gpus, 0); },
                ThrowsMessage<MisconfigurationError>(HasSubstr("sees none")));
  }
}

TEST(Devices, TextIsACountUnlessItIsAList) {
  EXPECT_THAT(by_devices("3"), ElementsAre(0, 1, 2));
  EXPECT_THAT(by_devices("3,"), ElementsAre(3));
  EXPECT_THAT(by_devices(" [3] "), ElementsAre(3));
  EXPECT_THAT(by_devices("Auto"), SizeIs(16));
  EXPECT_THAT(by_devices({}), SizeIs(16));
}

TEST(Devices, NoneAndTooManyAreRefused) {
  EXPECT_THROW(parse_devices(0, {}), MisconfigurationError);
  EXPECT_THAT([] { parse_devices(int64_t{1} << 32, {}); },
              ThrowsMessage<MisconfigurationError>(HasSubstr("limit of 65536")));
}

TEST(Devices, CannotBeGivenBesideGpus) {
  EXPECT_THAT([] { parse_devices(2, {1}); },
              ThrowsMessage<MisconfigurationError>(HasSubstr("devices=2 and gpus=[1]")));
  EXPECT_EQ(parse_devices("auto", 2).count, 2);
}

TEST(Devices, AnyListOfIdsKeepsItsOrderAsTextToo) {
  std::mt19937 random(1);
  for (int round = 0; round < 100; ++round) {
    std::vector<int> ids(16);
    std::iota(ids.begin(), ids.end(), 0);
    std::shuffle(ids.begin(), ids.end(), random);
    ids.resize(1 + random() % 16);
    std::string text;
    for (const int id : ids) text += std::to_string(id) + (random() % 2 == 0 ? "," : " , ");
    EXPECT_EQ(by_devices(ids), ids);
    EXPECT_EQ(by_devices(text), ids) << text;
  }
}

TEST(Devices, ARefusalSaysWhatCudaVisibleDevicesHasDone) {
  const auto refused = [](const Devices& devices, int visible, const char* variable,
                          const std::string& text) {
    EXPECT_THAT([&] { select_gpus(parse_devices(devices, {}), visible, variable); },
                ThrowsMessage<MisconfigurationError>(AllOf(HasSubstr("CUDA_VISIBLE_DEVICES"),
                                                           HasSubstr(variable), HasSubstr(text))));
  };
  refused({6, 7}, 2, "6,7", "GPUs 6 and 7 are now 0 and 1. Set devices=[0, 1].");
  refused({5}, 3, "2, 5,3", "GPU 5 is now 1. Set devices=[1].");
  refused({4, 7}, 2, "6,7", "Select by those numbers");
  refused({7}, 1, "6,-1,7", "Select by those numbers");
  refused({3}, 1, "GPU-8932f937", "Select by those numbers");
  refused(4, 2, "6,7", "List more GPUs there");
  refused(1, 0, "none", "sees none");
}

}  // namespace
}  // namespace lockstep::internal
