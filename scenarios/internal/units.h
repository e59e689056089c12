// Sizes, durations and rates, as people write them.
#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

namespace lockstep::test::internal {

/// "512", "80GiB" or "1.5 G". KB, MB, GB and TB are decimal; K, M, G, T and KiB to TiB are binary.
std::optional<int64_t> parse_bytes(std::string_view text);

/// "250ms", "30s", "10 min", "1h30m", or a plain number of seconds.
std::optional<double> parse_seconds(std::string_view text);

/// Bytes a second, from "400Gb/s", "3.2 Tbps" or "50GB/s", where b is a bit and B a byte. It must
/// be a megabyte or more, so that a number whose unit was forgotten is refused.
std::optional<double> parse_rate(std::string_view text);

}  // namespace lockstep::test::internal
