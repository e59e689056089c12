#include "lockstep/tools/terminal.h"

#include <fcntl.h>
#include <unistd.h>

#include <csignal>
#include <cstdlib>
#include <filesystem>
#include <iostream>

#include <gmock/gmock.h>

#include "lockstep/framework/errors.h"
#include "lockstep/testing/scratch_folder.h"

namespace lockstep::tools {
namespace {

using ::testing::ExitedWithCode;
using ::testing::KilledBySignal;

TEST(Terminal, ColoursAVerdictOnlyThereAndNotUnderNoColor) {
  const int terminal = ::posix_openpt(O_RDWR | O_NOCTTY);
  ASSERT_GE(terminal, 0);
  const int file = ::open("/dev/null", O_WRONLY);
  const auto label_on = [](int descriptor) {
    const int usual = ::dup(STDOUT_FILENO);
    ::dup2(descriptor, STDOUT_FILENO);
    std::string text = label(Verdict::kFail);
    ::dup2(usual, STDOUT_FILENO);
    ::close(usual);
    return text;
  };
  ::unsetenv("NO_COLOR");
  EXPECT_EQ(label_on(terminal), "\033[1;31mFAIL\033[0m ");
  EXPECT_EQ(label_on(file), "FAIL ");
  ::setenv("NO_COLOR", "1", 1);
  EXPECT_EQ(label_on(terminal), "FAIL ");
  ::close(terminal);
  ::close(file);
}

TEST(Terminal, ACommandKeepsItsStatus) {
  EXPECT_EXIT(std::_Exit(interruptibly([] { return 3; })), ExitedWithCode(3), "");
}

TEST(Terminal, CtrlCLeavesNoFileBehind) {
  const test::ScratchFolder temporary;
  const auto interrupted = [&] {
    ::setenv("TMPDIR", temporary.path().c_str(), 1);
    std::signal(SIGINT, SIG_DFL);
    interruptibly([] {
      const test::ScratchFolder in_use;
      ::kill(::getppid(), SIGINT);
      return ::pause();
    });
  };
  EXPECT_EXIT(interrupted(), KilledBySignal(SIGINT), "");
  EXPECT_TRUE(std::filesystem::is_empty(temporary.path()));
}

TEST(Terminal, OutputThatIsLostIsAnErrorWithItsCause) {
  for (const size_t bytes : {1, 1 << 20}) {
    const auto fill_the_disk = [bytes] {
      ::dup2(::open("/dev/full", O_WRONLY), STDOUT_FILENO);
      try {
        std::_Exit(with_checked_output([bytes] {
          std::cout << std::string(bytes, 'x');
          errno = 0;
          return 0;
        }));
      } catch (const IoError& error) {
        std::cerr << error.what();
        std::_Exit(2);
      }
    };
    EXPECT_EXIT(fill_the_disk(), ExitedWithCode(2), "standard output: No space left on device");
  }
  EXPECT_EQ(with_checked_output([] { return 3; }), 3);
}

}  // namespace
}  // namespace lockstep::tools
