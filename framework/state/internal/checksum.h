// The CRC-32 of zip archives, which also guards the shards of a checkpoint.
#pragma once

#include <cstdint>
#include <string_view>

namespace lockstep::internal {

/// `before` is that of the bytes that come before these.
uint32_t checksum_of(std::string_view bytes, uint32_t before = 0);

}  // namespace lockstep::internal
