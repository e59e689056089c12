// A safetensors file is read or refused: alone, as one of PyTorch's shards, and under an index.

#include "lockstep/tools/fuzz/fuzzer.h"
#include "lockstep/tools/fuzz/memory_files.h"

void lockstep::fuzzing::fuzz(const std::string& text) {
  if (text.starts_with('{')) {
    const std::string header = R"({"0.weight":{"dtype":"U8","shape":[2],"data_offsets":[0,2]}})";
    const std::string file =
        static_cast<char>(header.size()) + std::string(7, '\0') + header + "ab";
    open_and_read({{"a/model.safetensors.index.json", text}, {"a/a.safetensors", file}}, "a");
  } else if (text.ends_with('\0')) {
    open_and_read({{"a/shard-1.safetensors", text}}, "a");
  } else {
    open_and_read({{"a.safetensors", text}}, "a.safetensors");
  }
}
