// Text of which a part cannot be known without running a script. The part is marked in place, with
// its origin, so that it can travel through variables and words and be named where it matters.
#pragma once

#include <optional>
#include <string>
#include <string_view>

namespace lockstep::test::launchers {

/// Stands for the result of something that was not run, such as "$(cat hosts)".
std::string unknown(std::string_view origin);
/// Stands for a variable that the script never sets: empty, unless its caller exports it.
std::string unset(std::string_view name);

/// The length of the mark at the start of `text`, or 0.
size_t mark_length(std::string_view text);
bool has_unknown(std::string_view text);
/// Why `text` is in doubt, as a clause, if it has a mark of either kind.
std::optional<std::string> doubt(std::string_view text);

std::string with_unset_as_empty(std::string_view text);
/// With each mark replaced by its origin, for messages.
std::string shown(std::string_view text);

}  // namespace lockstep::test::launchers
