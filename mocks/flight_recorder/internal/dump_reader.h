// Turns the bytes of a Flight Recorder dump, a pickle or JSON, into a Dump.
#pragma once

#include <memory>
#include <string_view>

#include "lockstep/mocks/flight_recorder/internal/dump.h"

namespace lockstep::test::internal::recorder {

/// Whether a file that starts with these bytes is meant to be a dump.
bool starts_like_dump(std::string_view bytes);

/// For one thread. The dumps that it reads share whatever they have in common, and may outlive it.
class DumpReader {
 public:
  DumpReader();
  ~DumpReader();

  /// Leaves out the file, the rank and the time of writing. Throws BadData.
  Dump read(std::string_view bytes);

 private:
  class Reading;
  struct Shared;
  struct Scratch;

  std::shared_ptr<Shared> shared_;
  std::unique_ptr<Scratch> scratch_;
};

}  // namespace lockstep::test::internal::recorder
