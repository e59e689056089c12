// Whether calls that have met agree. Each request's `rank` is an index into `members`.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "lockstep/mocks/internal/judge/request.h"
#include "lockstep/mocks/report/internal/diagnosis.h"

namespace lockstep::test::internal {

/// What keeps the calls from pairing, if anything. It leaves the mismatch's `calls` empty.
std::optional<Mismatch> find_difference(const Requests& requests,
                                        const std::vector<ProcessRecord*>& members);

struct OtherSite {
  Warning warning;
  std::string key;  ///< The same whenever these two lines meet.
};

/// A barrier in each arm of an `if` is correct, so calls from two lines are a finding, no mismatch.
std::optional<OtherSite> find_other_site(const Requests& requests,
                                         const std::vector<ProcessRecord*>& members);

}  // namespace lockstep::test::internal
