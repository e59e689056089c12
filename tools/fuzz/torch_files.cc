// A file from torch.save is read or refused.

#include "lockstep/tools/fuzz/fuzzer.h"
#include "lockstep/tools/fuzz/memory_files.h"

void lockstep::fuzzing::fuzz(const std::string& text) {
  open_and_read({{"a.pt", without_checksums(text)}}, "a.pt");
}
