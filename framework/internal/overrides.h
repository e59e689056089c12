// Whether a user's class has overridden a virtual method, asked without calling it.
#pragma once

#include <bit>
#include <cstddef>
#include <cstring>

namespace lockstep::internal {

/// Whether `method` runs other code on `object` than on `plain`. In the Itanium ABI, which every
/// compiler for Linux follows, a pointer to a virtual method begins with its offset in the table,
/// plus 1 on some processors.
template <typename Base, typename Method>
bool overrides(const Base& object, const Base& plain, Method Base::* method) {
  struct Pointer {
    size_t offset;
    ptrdiff_t adjustment;
  };
  const auto code_of = [&](const Base& each) {
    const void* const* table = nullptr;
    std::memcpy(static_cast<void*>(&table), static_cast<const void*>(&each), sizeof table);
    return table[std::bit_cast<Pointer>(method).offset / sizeof(void*)];
  };
  return code_of(object) != code_of(plain);
}

}  // namespace lockstep::internal
