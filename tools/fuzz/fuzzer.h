// What the fuzz targets share. Each defines fuzz(), and tools/fuzz/run runs them.
#pragma once

#include <cstdio>
#include <cstdlib>
#include <source_location>
#include <string>

namespace lockstep::fuzzing {

/// May throw lockstep::Error, which is how a parser refuses. Any other exception is a bug.
void fuzz(const std::string& text);

inline void expect(bool holds, std::source_location place = std::source_location::current()) {
  if (holds) return;
  std::fprintf(stderr, "%s:%u does not hold.\n", place.file_name(), place.line());
  std::abort();
}

}  // namespace lockstep::fuzzing
