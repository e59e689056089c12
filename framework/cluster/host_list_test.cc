#include "lockstep/framework/cluster/host_list.h"

#include <random>

#include <fmt/format.h>
#include <gmock/gmock.h>

#include "lockstep/framework/errors.h"

namespace lockstep {
namespace {

using ::testing::AllOf;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::ThrowsMessage;

TEST(HostList, TheFirstHostKeepsHyphensDigitsAndSuffixes) {
  EXPECT_EQ(first_host("gpu-rack-a[810-811]"), "gpu-rack-a810");
  EXPECT_EQ(first_host("alpha,beta,gamma"), "alpha");
  EXPECT_EQ(first_host("node[1,2]"), "node1");
  EXPECT_EQ(first_host("nodeA,nodeB[001,003],nodeC"), "nodeA");
  EXPECT_EQ(first_host("gpu-1-[3-4]"), "gpu-1-3");
  EXPECT_EQ(first_host("r2-n[35,44].hpc,z[3,5]-ib"), "r2-n35.hpc");
}

TEST(HostList, LeadingZerosFixTheWidth) {
  EXPECT_THAT(expand_host_list("n[008-010,7]"), ElementsAre("n008", "n009", "n010", "n7"));
  EXPECT_THAT(expand_host_list("n[9-10]"), ElementsAre("n9", "n10"));
}

TEST(HostList, TheLastGroupVariesFastest) {
  EXPECT_THAT(expand_host_list("r[0-1]_b[2,4]-ib"),
              ElementsAre("r0_b2-ib", "r0_b4-ib", "r1_b2-ib", "r1_b4-ib"));
}

TEST(HostList, BlanksAndLineEndsSeparateNames) {
  EXPECT_THAT(expand_host_list(" a, b\r\nc[1, 3]\n"), ElementsAre("a", "b", "c1", "c3"));
}

TEST(HostList, AMalformedListIsRefusedWithItsFlaw) {
  for (const auto& [list, flaw] : {std::pair{"n[1-3", "never closed"},
                                   {"n1-3]", "has no '['"},
                                   {"n[3-1]", "runs backwards"},
                                   {"n[a-c]", "neither a number nor a range"},
                                   {"n[]", "neither a number nor a range"},
                                   {"n[1-2-3]", "neither a number nor a range"},
                                   {" ,", "names no host"},
                                   {"n[0-999999999999]", "more than 262144 hosts"},
                                   {"a[0-999]b[0-999]c[0-999]d[0-999]", "more than 262144"}}) {
    EXPECT_THAT([&] { expand_host_list(list); },
                ThrowsMessage<MisconfigurationError>(AllOf(HasSubstr(list), HasSubstr(flaw))));
  }
}

TEST(HostList, FoldedCountsAreUnfolded) {
  EXPECT_THAT(unfold_counts("2(x3),1"), ::testing::Optional(ElementsAre(2, 2, 2, 1)));
  for (const char* text : {"", "2(x0)", "2(x3", "0", "2,,1", "1(x999999999)"}) {
    EXPECT_EQ(unfold_counts(text), std::nullopt) << text;
  }
}

TEST(HostList, AnyListGivesTheNamesThatItWasMadeFrom) {
  std::mt19937 random(1);
  const std::vector<std::string> prefixes = {"n", "gpu-1-", "rack_a.", "x9y"};
  for (int round = 0; round < 300; ++round) {
    std::string list;
    std::vector<std::string> names;
    for (auto items = 1 + random() % 4; items > 0; --items) {
      const std::string& prefix = prefixes[random() % prefixes.size()];
      const std::string suffix = random() % 2 == 0 ? "" : "-ib0";
      const auto width = 1 + random() % 4;
      std::string group;
      for (auto ranges = 1 + random() % 3; ranges > 0; --ranges) {
        const auto low = random() % 120;
        const auto high = low + random() % 4;
        group += fmt::format(",{:0{}}", low, width);
        if (high > low) group += fmt::format("-{:0{}}", high, width);
        for (auto n = low; n <= high; ++n) {
          names.push_back(fmt::format("{}{:0{}}{}", prefix, n, width, suffix));
        }
      }
      list += fmt::format("{}{}[{}]{}", list.empty() ? "" : ",", prefix, group.substr(1), suffix);
    }
    EXPECT_EQ(expand_host_list(list), names) << list;
    EXPECT_EQ(first_host(list), names.front()) << list;
    EXPECT_EQ(count_hosts(list), std::ssize(names)) << list;
  }
}

}  // namespace
}  // namespace lockstep
