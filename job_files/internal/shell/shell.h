// Follows a bash script without running anything. It keeps the variables, takes the branches, and
// hands each command that is not the shell's own to its caller.
//
// Where a condition cannot be known, both branches are followed, and a variable on which they
// disagree becomes unknown.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "lockstep/job_files/internal/shell/expansion.h"
#include "lockstep/job_files/internal/shell/scope.h"
#include "lockstep/job_files/internal/shell/syntax.h"

namespace lockstep::test::launchers {

struct ShellCommand {
  Words words;
  Variables env;
  bool background = false;
  std::map<std::string, int> env_lines;  ///< Of those in `env` that this script assigned.
};

class Shell {
 public:
  /// Gives what the command would print. It is taken to succeed, except as the test of an `if`.
  using Runner = std::function<std::string(const ShellCommand&)>;

  Shell(const Variables& env, std::string_view host, Budget& budget, Runner runner);

  /// Gives what the script would print.
  std::string run(std::string_view script, int first_line);

 private:
  enum class Status { kTrue, kFalse, kAssumed, kUnknown };
  enum class Jump { kNone, kBreak, kContinue, kReturn, kExit };

  /// Standard input and output.
  struct Streams {
    std::string input = unknown("standard input");
    std::string output;
  };

  Status execute(const Statement& statement, Streams& io);
  Status dispatch(const Statement& statement, Streams& io);
  Status in_subshell(const Statement& statement, Streams& io);
  Status pipeline(const Statement& statement, Streams& io);
  Status and_or(const Statement& statement, Streams& io);
  Status for_loop(const Statement& statement, Streams& io);
  Status while_loop(const Statement& statement, Streams& io);
  Status case_of(const Statement& statement, Streams& io);
  Status either(const Statement& first, const Statement& second, int line, Streams& io);
  bool leaves_loop();

  Status command(const Statement& statement, Streams& io);
  Words expand(const Statement& statement, size_t first);
  std::optional<Status> builtin(const Statement& statement, const Words& words, Streams& io);
  Status call(const Statement& function, const Words& words, Streams& io);
  void declare(const Words& raw);
  void read(const std::string& name, std::span<const std::string> arguments, Streams& io);
  /// Gives the variable's name, or nothing if `word` is not an assignment.
  std::optional<std::string> assign(const Word& word);
  Expander expander(int line);

  Scope scope_;
  std::map<std::string, std::shared_ptr<const Statement>> functions_;
  /// For each call in progress, what its local variables hide.
  std::vector<std::map<std::string, Scope::Variable>> hidden_;
  Budget& budget_;
  Runner runner_;
  Jump jump_ = Jump::kNone;
  bool may_have_jumped_ = false;
  bool background_ = false;
};

}  // namespace lockstep::test::launchers
