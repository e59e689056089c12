// Follows a bash script without running anything. It keeps the variables, takes the branches, and
// hands each command that is not the shell's own to its caller.
//
// Where a condition cannot be known, both branches are followed, and a variable on which they
// disagree becomes unknown. Surroundings::choices picks one branch instead.
#pragma once

#include <functional>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "lockstep/job_files/internal/shell/expansion.h"
#include "lockstep/job_files/internal/shell/scope.h"
#include "lockstep/job_files/internal/shell/surroundings.h"
#include "lockstep/job_files/internal/shell/syntax.h"

namespace lockstep::test::launchers {

struct ShellCommand {
  Words words;
  const Scope* scope = nullptr;
  std::string_view input;
  bool background = false;
};

class Shell {
 public:
  /// Gives what the command would print. It is taken to succeed, except as the test of an `if`.
  using Runner = std::function<std::string(const ShellCommand&)>;

  Shell(const Variables& env, std::string_view host, Surroundings& world, Runner runner);

  /// $0, and $1 and on.
  void set_arguments(std::string script, std::vector<std::string> arguments);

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
  Status redirect(const Statement& statement, Streams& io);
  Status in_subshell(const Statement& statement, Streams& io);
  Status pipeline(const Statement& statement, Streams& io);
  Status and_or(const Statement& statement, Streams& io);
  Status for_loop(const Statement& statement, Streams& io);
  Status while_loop(const Statement& statement, Streams& io);
  Status case_of(const Statement& statement, Streams& io);
  Status either(const Statement& first, const Statement& second, int line, Streams& io);
  /// A status that cannot be known becomes what was chosen for that line, if anything was.
  Status chosen(Status status, int line) const;
  bool leaves_loop();

  Status command(const Statement& statement, Streams& io);
  Words expand(const Statement& statement, size_t first);
  std::optional<Status> builtin(const Statement& statement, const Words& words, Streams& io);
  Status call(const Statement& function, const Words& words, Streams& io);
  void declare(const Words& raw);
  void export_function(const std::string& name);
  Status test(std::span<const std::string> words, int line);
  Status next_option(std::span<const std::string> arguments);
  Status source(std::span<const std::string> arguments, int line, Streams& io);
  Status read(const std::string& name, std::span<const std::string> arguments, int line,
              Streams& io);
  std::optional<Status> filter(std::span<const std::string> words, int line, Streams& io);
  void write(const std::string& path, std::string text, bool append, int line);
  /// Gives the variable's name, or nothing if `word` is not an assignment.
  std::optional<std::string> assign(const Word& word);
  Expander expander(int line);

  Scope scope_;
  Functions functions_;
  /// For each call in progress, what its local variables hide.
  std::vector<std::map<std::string, Scope::Variable>> hidden_;
  Surroundings& world_;
  Runner runner_;
  Jump jump_ = Jump::kNone;
  bool may_have_jumped_ = false;
  bool background_ = false;
};

}  // namespace lockstep::test::launchers
