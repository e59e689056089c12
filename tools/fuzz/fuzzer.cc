#include "lockstep/tools/fuzz/fuzzer.h"

#include "lockstep/framework/errors.h"

extern "C" int LLVMFuzzerTestOneInput(const char* data, size_t size) {
  try {
    lockstep::fuzzing::fuzz(std::string(data, size));
  } catch (const lockstep::Error& error) {
    lockstep::fuzzing::expect(*error.what() != '\0');
  }
  return 0;
}
