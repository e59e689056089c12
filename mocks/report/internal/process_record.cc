#include "lockstep/mocks/report/internal/process_record.h"

#include <array>

#include "lockstep/framework/host/internal/thrown.h"
#include "lockstep/mocks/report/internal/text.h"

namespace lockstep::test::internal {

Failure classify(const std::exception_ptr& exception) {
  using lockstep::internal::Thrown;
  const auto [type, message] = Thrown::from(exception);
  switch (type) {
    case Thrown::Type::kMisconfiguration:
      return {Outcome::kMisconfigured, message};
    case Thrown::Type::kPreempted:
      return {Outcome::kPreempted, message};
    case Thrown::Type::kOutOfMemory:
      return {Outcome::kOutOfMemory, message};
    default:
      return {Outcome::kCrashed, message};
  }
}

std::string to_string(Sighting::State state) {
  constexpr std::array kNames = {"absent", "idle", "no dump", "stale dump"};
  return kNames.at(static_cast<size_t>(state));
}

std::string describe_data_end(const ProcessRecord& process) {
  return "its data ran out after " + counted(process.batches_started, "batch");
}

}  // namespace lockstep::test::internal
