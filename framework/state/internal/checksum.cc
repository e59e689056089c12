#include "lockstep/framework/state/internal/checksum.h"

// What the header below includes, so that it stays out of the namespace.
#include <stdint.h>
#include <sys/param.h>

#include <cstddef>

// LibTorch does not export its CRC-32, but ships it as a header of definitions.
namespace lockstep::internal::libtorch {
#include <caffe2/serialize/crc_alt.h>
}  // namespace lockstep::internal::libtorch

namespace lockstep::internal {

uint32_t checksum_of(std::string_view bytes, uint32_t before) {
  return libtorch::crc32_fast(bytes.data(), bytes.size(), before);
}

}  // namespace lockstep::internal
