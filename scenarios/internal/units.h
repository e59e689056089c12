// Sizes and durations, as people write them.
#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

namespace lockstep::test::internal {

/// "512", "80GiB" or "1.5 G". KB, MB, GB and TB are decimal; K, M, G, T and KiB to TiB are binary.
std::optional<int64_t> parse_bytes(std::string_view text);

/// "250ms", "30s", "10 min", "1h30m", or a plain number of seconds.
std::optional<double> parse_seconds(std::string_view text);

}  // namespace lockstep::test::internal
