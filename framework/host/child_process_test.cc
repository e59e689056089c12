#include "lockstep/framework/host/internal/child_process.h"

#include <unistd.h>

#include <csignal>

#include <gmock/gmock.h>

namespace lockstep::internal {
namespace {

TEST(ChildProcess, EndsAsItsCommandOrItsFunctionDoes) {
  const Command command{{"sh", "-c", "exit $STATUS"}, {{"STATUS", "3"}}};
  EXPECT_EQ(ChildProcess(command).wait().describe(), "exited with status 3");
  EXPECT_EQ(ChildProcess([] { return 4; }).wait().shell_status(), 4);
  EXPECT_EQ(ChildProcess([] { return std::raise(SIGTERM); }).wait().shell_status(), 143);
}

TEST(ChildProcess, AFailureEndsTheOthersAndWhatTheyStarted) {
  std::array<int, 2> pipe{};
  ASSERT_EQ(::pipe(pipe.data()), 0);
  std::deque<ChildProcess> children;
  children.emplace_back(Command{{"sh", "-c", "sleep 600 & echo; wait"}},
                        ChildOptions{.own_group = true, .descriptors = {{1, pipe[1]}}});
  ::close(pipe[1]);
  char byte = 0;
  ASSERT_EQ(::read(pipe[0], &byte, 1), 1);
  children.emplace_back(Command{{"false"}});
  watch_together(children, {}, [] { return false; });
  EXPECT_TRUE(children[0].wait().by_parent);
  EXPECT_FALSE(children[1].wait().by_parent);
  EXPECT_EQ(::read(pipe[0], &byte, 1), 0) << "The pipe ends once sleep is gone too.";
  ::close(pipe[0]);
}

}  // namespace
}  // namespace lockstep::internal
