// The small pieces of text that reports are made of.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace lockstep::test::internal {

/// "0-510, 512-1023". Cut short, with a count, if the runs are many.
std::string format_runs(std::vector<int> numbers);

/// "rank 3" or "ranks 0-2, 5".
std::string format_ranks(const std::vector<int>& ranks, const std::string& noun = "rank");

/// "1.5 GiB".
std::string format_bytes(int64_t bytes);

/// "1 batch" or "3 batches".
std::string format_count(int64_t count, const std::string& one, const std::string& many);

/// `text` as one word of a shell command, in quotes if it needs them.
std::string shell_word(const std::string& text);

/// Indented lines with aligned columns. A row's last cell may overhang those of longer rows.
std::string format_table(const std::vector<std::vector<std::string>>& rows);

}  // namespace lockstep::test::internal
