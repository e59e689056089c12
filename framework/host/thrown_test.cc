#include "lockstep/framework/host/internal/thrown.h"

#include <c10/util/Exception.h>
#include <gmock/gmock.h>

#include "lockstep/framework/errors.h"

namespace lockstep::internal {
namespace {

template <typename Arrived>
void expect_arrival(const auto& error, const std::string& message) {
  const CallOutcome sent = CallOutcome::of_failure(3, std::make_exception_ptr(error));
  EXPECT_THAT([&] { CallOutcome{sent.encoded}.result(); },
              ::testing::ThrowsMessage<Arrived>(::testing::StartsWith(message)));
}

TEST(CallOutcome, KeepsTheTypesThatACallerMayCatch) {
  expect_arrival<MisconfigurationError>(MisconfigurationError("No."), "Rank 3 failed: No.");
  expect_arrival<IoError>(IoError("No."), "Rank 3 failed: No.");
  expect_arrival<CheckpointError>(CheckpointError("No."), "Rank 3 failed: No.");
  expect_arrival<c10::OutOfMemoryError>(
      c10::OutOfMemoryError({__func__, __FILE__, __LINE__}, "No."), "Rank 3 failed: No.");
  expect_arrival<Error>(std::out_of_range("No."), "Rank 3 failed: No.");
  expect_arrival<Preempted>(Preempted("Later."), "Later.");
  EXPECT_EQ(CallOutcome::of_result("Error").result(), "Error");
}

}  // namespace
}  // namespace lockstep::internal
