// A 64-bit FNV-1a hash. Unlike std::hash, it is the same in every build.
#pragma once

#include <cstdint>
#include <string_view>

namespace lockstep::internal {

class Digest {
 public:
  Digest& add(std::string_view bytes) {
    for (const unsigned char byte : bytes) value_ = (value_ ^ byte) * 0x100000001b3U;
    return *this;
  }
  Digest& add(uint64_t number) {
    return add(std::string_view(reinterpret_cast<const char*>(&number), sizeof number));
  }

  uint64_t value() const { return value_; }

 private:
  uint64_t value_ = 0xcbf29ce484222325U;
};

}  // namespace lockstep::internal
