// The index of a sharded checkpoint is read or refused.

#include "lockstep/tools/fuzz/fuzzer.h"
#include "lockstep/tools/fuzz/memory_files.h"

void lockstep::fuzzing::fuzz(const std::string& text) {
  open_and_read({{"a/index.pt", without_checksums(text)}}, "a");
}
