// Calls each public aten operator with arguments made up from its schema. Whatever the CPU accepts
// must give the same results on a virtual GPU.

#include <optional>
#include <set>

#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/torch.h>

#include "lockstep/mocks/gpu/internal/fixture.h"
#include "lockstep/mocks/gpu/internal/made_up_calls.h"

namespace lockstep::test {
namespace {

using namespace made_up;

void expect_same(const IValue& actual, const IValue& expected) {
  if (expected.isList()) {
    ASSERT_EQ(actual.toListRef().size(), expected.toListRef().size());
    for (size_t i = 0; i < expected.toListRef().size(); ++i) {
      expect_same(actual.toListRef()[i], expected.toListRef()[i]);
    }
  } else if (expected.isTensor() && expected.toTensor().defined()) {
    EXPECT_TRUE(MatchesCpu(actual.toTensor(), expected.toTensor(), 1e-10));
  } else if (!expected.isTensor() && !expected.isDevice()) {
    EXPECT_EQ(actual, expected);
  }
}

using EveryOperator = OnFourGpus;

TEST_F(EveryOperator, GivesWhatTheCpuGives) {
  IgnoreWarnings handler;
  const c10::WarningUtils::WarningHandlerGuard quiet(&handler);
  c10::Dispatcher& dispatcher = c10::Dispatcher::singleton();
  std::set<std::string> compared;
  for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
    const c10::OperatorHandle op = dispatcher.findOp(name).value();
    if (!is_compared(op)) continue;
    for (const Guess& guess : kGuesses) {
      SCOPED_TRACE(c10::str(name, " on ", guess.dtype, at::IntArrayRef(guess.shape)));
      std::optional<std::vector<IValue>> expected;
      try {
        expected = call(op, guess, kCpu);
      } catch (const std::exception&) {
        continue;
      }
      if (!expected) continue;
      compared.insert(c10::toString(name));
      try {
        const std::vector<IValue> actual = call(op, guess, kGpu).value();
        for (size_t i = 0; i < actual.size(); ++i) expect_same(actual[i], (*expected)[i]);
      } catch (const c10::Error& error) {
        ADD_FAILURE() << error.what_without_backtrace();
      }
    }
  }
  RecordProperty("operators", static_cast<int>(compared.size()));
  EXPECT_GT(compared.size(), 1500);
}

}  // namespace
}  // namespace lockstep::test
