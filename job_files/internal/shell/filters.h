// What the small text programs of job scripts would print: echo, head, cut, awk and their kin, in
// the forms that pick a host, count GPUs or work out a port.
#pragma once

#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "lockstep/job_files/internal/shell/scope.h"

namespace lockstep::test::launchers {

/// Nothing if `words` run another program. A form that is not followed here gives a mark.
std::optional<std::string> run_filter(std::span<const std::string> words, const std::string& input,
                                      Budget& budget, int line);

/// Whether it is a filter that reads its input, or a file in its place.
bool reads_input(std::string_view name);

/// Such as node[0-3]. Its names are made up, so what a script cuts out of it cannot be known.
bool is_host_list(std::string_view text);

/// With \n, \t and an escaped quote or backslash replaced, as by echo -e.
std::string with_escapes(std::string_view text);

}  // namespace lockstep::test::launchers
