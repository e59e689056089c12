#include "lockstep/job_files/internal/slurm_notation.h"

#include <cstdint>
#include <string_view>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "lockstep/framework/internal/text.h"

namespace lockstep::test::launchers {
namespace {

struct Name {
  std::string_view stem;
  std::string_view digits;  ///< Those at the end, if they fit a number.
};

Name cut(std::string_view host) {
  const size_t stem = host.find_last_not_of("0123456789") + 1;
  if (host.size() - stem > 18) return {host, {}};
  return {host.substr(0, stem), host.substr(stem)};
}

}  // namespace

std::string compress_hosts(const std::vector<std::string>& hosts) {
  std::vector<std::string> items;
  for (size_t i = 0; i < hosts.size();) {
    const size_t first = i;
    const std::string_view stem = cut(hosts[first]).stem;
    std::vector<std::string> ranges;
    while (i < hosts.size() && cut(hosts[i]).stem == stem && !cut(hosts[i]).digits.empty()) {
      const std::string_view low = cut(hosts[i]).digits;
      int64_t next = *lockstep::internal::parse_integer<int64_t>(low);
      do {
        ++i;
      } while (i < hosts.size() && hosts[i] == fmt::format("{}{:0{}}", stem, ++next, low.size()));
      const std::string_view high = cut(hosts[i - 1]).digits;
      ranges.push_back(low == high ? std::string(low) : fmt::format("{}-{}", low, high));
    }
    if (i == first) ++i;
    items.push_back(i == first + 1 ? hosts[first]
                                   : fmt::format("{}[{}]", stem, fmt::join(ranges, ",")));
  }
  return fmt::format("{}", fmt::join(items, ","));
}

std::string fold_counts(const std::vector<int>& counts) {
  std::vector<std::string> runs;
  for (size_t first = 0, end = 0; first < counts.size(); first = end) {
    while (end < counts.size() && counts[end] == counts[first]) ++end;
    runs.push_back(end - first == 1 ? std::to_string(counts[first])
                                    : fmt::format("{}(x{})", counts[first], end - first));
  }
  return fmt::format("{}", fmt::join(runs, ","));
}

}  // namespace lockstep::test::launchers
