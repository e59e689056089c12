#include "lockstep/mocks/internal/judge/agreement.h"

#include <algorithm>
#include <cstring>

#include <fmt/format.h>

#include "lockstep/framework/internal/text.h"

namespace lockstep::test::internal {

std::optional<Mismatch> find_difference(const Requests& requests,
                                        const std::vector<ProcessRecord*>& members) {
  const Request& first = *requests.front();
  // The pieces of an all-to-all differ from rank to rank by design, and are checked in pairs.
  const bool exchanges = first.summary.operation == Operation::kAllToAll;
  for (const auto& request : requests) {
    const bool uneven = !first.elements_expected.empty() && !request->elements_expected.empty();
    const std::string_view difference = disagreement(first.summary, request->summary, !uneven);
    if (!difference.empty()) return Mismatch{.difference = std::string(difference)};
    if (!exchanges && first.elements_expected != request->elements_expected)
      return Mismatch{.difference = "list of sizes"};
    if (!is_transfer(first.summary.operation) &&
        std::max(first.coalesced, 1) != std::max(request->coalesced, 1)) {
      return Mismatch{.difference = "coalescing",
                      .advice = "Coalesce the same collectives on every rank."};
    }
  }
  if (!exchanges || first.elements_sent.empty()) return std::nullopt;
  for (const auto& from : requests) {
    for (const auto& to : requests) {
      const int64_t sent = from->elements_sent[to->rank];
      const int64_t expected = to->elements_expected[from->rank];
      if (sent == expected) continue;
      return Mismatch{
          .difference = "split sizes",
          .advice = fmt::format(
              "Here rank {} sends {} to rank {}, which expects {}. Each rank must expect from a "
              "peer what that peer sends it, so exchange the split sizes first.",
              members[from->rank]->rank(), lockstep::internal::counted(sent, "element"),
              members[to->rank]->rank(), expected)};
    }
  }
  return std::nullopt;
}

std::optional<OtherSite> find_other_site(const Requests& requests,
                                         const std::vector<ProcessRecord*>& members) {
  const CallSummary& first = requests.front()->summary;
  if (!first.purpose.empty() || first.site.line == 0) return std::nullopt;
  const auto other = std::ranges::find_if(requests, [&](const auto& request) {
    const CallSite& site = request->summary.site;
    return site.line != 0 &&
           (site.line != first.site.line || std::strcmp(site.file, first.site.file) != 0);
  });
  if (other == requests.end()) return std::nullopt;
  const std::string here = describe_site(first.site);
  const std::string there = describe_site((*other)->summary.site);
  return OtherSite{
      {"call_sites_differ",
       fmt::format("{} paired rank {} at {} with rank {} at {}. Check that they are meant to meet.",
                   describe_call(first), members[requests.front()->rank]->rank(), here,
                   members[(*other)->rank]->rank(), there)},
      here + there};
}

}  // namespace lockstep::test::internal
