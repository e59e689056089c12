// What the Python package calls, through ctypes. It uses no header of Python's, so one library
// serves every version.
#pragma once

#include <exception>
#include <string>

#include "lockstep/framework/host/internal/thrown.h"

#define LOCKSTEP_C_API extern "C" [[gnu::visibility("default")]]

namespace lockstep::python {

/// Null if `body` returns. Otherwise why not, which is valid until this thread's next failure.
template <typename Body>
const char* error_of(const Body& body) {
  try {
    body();
    return nullptr;
  } catch (const std::exception&) {
    thread_local std::string message;
    message = internal::Thrown::from(std::current_exception()).message;
    return message.c_str();
  }
}

}  // namespace lockstep::python
