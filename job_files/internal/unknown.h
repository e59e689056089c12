// Text of which a part cannot be known without running a script. The part is marked in place, with
// its origin, so that it can travel through variables and words and be named where it matters.
#pragma once

#include <optional>
#include <string>
#include <string_view>

namespace lockstep::test::launchers {

/// Stands for the result of something that was not run, such as "$(cat hosts)". It can be settled
/// in the same way as `cause`, if that has a mark.
std::string unknown(std::string_view origin, std::string_view cause = "");
/// Stands for a variable that the script never sets: empty, unless its caller exports it.
std::string unset(std::string_view name);
/// Stands for what differs between the branches of the condition on that line.
std::string outcome_of(int condition);
/// Stands for what follows from the GPUs of a node, where the job asks for none.
std::string unknown_gpus();
/// `text`, which if it is one mark now remembers the variable through which it can be supplied.
std::string held_by(std::string text, std::string_view variable);

/// The length of the mark at the start of `text`, or 0.
size_t mark_length(std::string_view text);
bool is_mark(std::string_view text);
bool has_unknown(std::string_view text);
/// Why `text` is in doubt, as a clause, if it has a mark of either kind.
std::optional<std::string> doubt(std::string_view text);
/// A sentence that names the option of `lockstep check` which would lift that doubt.
std::string how_to_settle(std::string_view text);
/// The line of the condition on which `text` depends.
std::optional<int> condition_in(std::string_view text);
/// Throws the Refusal that says so, if `text` is in doubt. `subject` is how it was written.
void require_known(std::string_view text, std::string_view subject, int line);

std::string with_unset_as_empty(std::string_view text);
/// With each mark replaced by its origin, for messages.
std::string shown(std::string_view text);

}  // namespace lockstep::test::launchers
