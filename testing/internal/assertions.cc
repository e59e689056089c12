// Connects GoogleTest to the harness, which does not itself link it.

#include "lockstep/mocks/internal/rank/assertions.h"

#include <gtest/gtest-spi.h>
#include <gtest/gtest.h>

namespace lockstep::test::internal {
namespace {

using ::testing::TestPartResult;

class Interceptor final : public ::testing::ScopedFakeTestPartResultReporter {
 public:
  Interceptor(bool of_all_threads, AssertionHooks::Sink sink)
      : ScopedFakeTestPartResultReporter(
            of_all_threads ? INTERCEPT_ALL_THREADS : INTERCEPT_ONLY_CURRENT_THREAD, nullptr),
        sink_(std::move(sink)) {}

  void ReportTestPartResult(const TestPartResult& result) override {
    if (result.passed()) return;
    sink_({.kind = result.type(),
           .file = result.file_name() != nullptr ? result.file_name() : "",
           .line = result.line_number(),
           .message = result.message()});
  }

 private:
  AssertionHooks::Sink sink_;
};

std::shared_ptr<void> intercept(bool of_all_threads, AssertionHooks::Sink sink) {
  return std::make_shared<Interceptor>(of_all_threads, std::move(sink));
}

void report(const Assertion& assertion) {
  GTEST_MESSAGE_AT_(assertion.file.empty() ? nullptr : assertion.file.c_str(), assertion.line,
                    assertion.message.c_str(), static_cast<TestPartResult::Type>(assertion.kind));
}

[[maybe_unused]] const AssertionHooks kInstalled = assertion_hooks = {intercept, report};

}  // namespace
}  // namespace lockstep::test::internal
