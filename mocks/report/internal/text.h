// The small pieces of text that reports are made of.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "lockstep/framework/internal/text.h"

namespace lockstep::test::internal {

using lockstep::internal::counted;
using lockstep::internal::format_ranks;
using lockstep::internal::format_runs;

/// "1.5 GiB".
std::string format_bytes(int64_t bytes);

/// `text` as one word of a shell command, in quotes if it needs them.
std::string shell_word(const std::string& text);

/// Indented lines with aligned columns. A row's last cell may overhang those of longer rows.
std::string format_table(const std::vector<std::vector<std::string>>& rows);

}  // namespace lockstep::test::internal
