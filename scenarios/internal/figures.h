// An attempt's timeline as pieces of a page.
#pragma once

#include <string>

#include "lockstep/mocks/report/timeline.h"

namespace lockstep::test::internal {

/// Lanes, nodes and GPU memory. Ranks that did the same share a lane, and long runs lose their
/// middle, so the size has a bound whatever the job's.
std::string draw_timeline(const Timeline& timeline);

}  // namespace lockstep::test::internal
