// Slurm's host lists, such as "login,gpu-[01-04,07],rack[0-1]n[0-7]-ib".
//
// Commas or blanks separate names. A name may hold several groups of numbers and ranges, of which
// the last varies fastest, and leading zeros fix the width. A function that reads a list
// throws MisconfigurationError if the part that it reads is malformed.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace lockstep {

/// The most hosts that a list may name.
inline constexpr int kMaxHosts = 262144;

std::vector<std::string> expand_host_list(std::string_view list);

/// Reads no further than the first name.
std::string first_host(std::string_view list);

/// Takes time in proportion to the text, not to the hosts.
int count_hosts(std::string_view list);

/// Reads the count for each host, as Slurm folds them: "2(x3),1" gives {2, 2, 2, 1}. Nothing if the
/// text is malformed, or covers more than kMaxHosts.
std::optional<std::vector<int>> unfold_counts(std::string_view text);

}  // namespace lockstep
