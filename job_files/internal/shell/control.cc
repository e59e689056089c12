// Shell: sequences, pipelines, branches and loops.

#include <algorithm>
#include <utility>

#include "lockstep/job_files/internal/shell/shell.h"

namespace lockstep::test::launchers {

using Kind = Statement::Kind;

Shell::Shell(const Variables& env, std::string_view host, Budget& budget, Runner runner)
    : budget_(budget), runner_(std::move(runner)) {
  for (const auto& [name, value] : env) scope_.variables[name] = {{value}, /*exported=*/true};
  scope_.set("HOSTNAME", {std::string(host)});
}

std::string Shell::run(std::string_view script, int first_line) {
  budget_.spend(4 * std::ssize(script), first_line);
  Streams io;
  execute(parse_script(script, first_line), io);
  return io.output;
}

Expander Shell::expander(int line) {
  const auto substitute = [this](std::string_view script, int at) {
    budget_.spend(4 * std::ssize(script), at);
    Streams io;
    in_subshell(parse_script(script, at), io);
    return io.output;
  };
  return {scope_, budget_, substitute, line};
}

Shell::Status Shell::execute(const Statement& statement, Streams& io) {
  const Budget::Nested nested(budget_, statement.line);
  budget_.spend(200, statement.line);
  if (!statement.here_string && !statement.reads_file && !statement.writes_file) {
    return dispatch(statement, io);
  }
  Streams redirected{.input = statement.reads_file ? unknown("a file") : io.input};
  if (statement.here_string) {
    redirected.input = expander(statement.line).text(*statement.here_string) + "\n";
  }
  const Status status = dispatch(statement, redirected);
  if (!statement.writes_file) io.output += redirected.output;
  return status;
}

Shell::Status Shell::dispatch(const Statement& statement, Streams& io) {
  const auto& children = statement.children;
  Status status = Status::kTrue;
  switch (statement.kind) {
    case Kind::kCommand:
      return command(statement, io);
    case Kind::kArithmetic: {
      const std::string value = expander(statement.line).arithmetic(statement.words[0].text);
      return doubt(value) ? Status::kUnknown : value == "0" ? Status::kFalse : Status::kTrue;
    }
    case Kind::kSequence:
      for (size_t i = 0; i < children.size() && jump_ == Jump::kNone; ++i) {
        status = execute(children[i], io);
      }
      return status;
    case Kind::kSubshell:
      return in_subshell(children[0], io);
    case Kind::kBackground: {
      const bool outer = std::exchange(background_, true);
      in_subshell(children[0], io);
      background_ = outer;
      return status;
    }
    case Kind::kPipeline:
      return pipeline(statement, io);
    case Kind::kNot:
      status = execute(children[0], io);
      if (status == Status::kTrue) return Status::kFalse;
      return status == Status::kFalse ? Status::kTrue : Status::kUnknown;
    case Kind::kAnd:
    case Kind::kOr:
      return and_or(statement, io);
    case Kind::kIf:
      status = execute(children[0], io);
      if (status == Status::kTrue) return execute(children[1], io);
      if (status == Status::kFalse) return execute(children[2], io);
      return either(children[1], children[2], statement.line, io);
    case Kind::kFor:
      return for_loop(statement, io);
    case Kind::kWhile:
      return while_loop(statement, io);
    case Kind::kCase:
      return case_of(statement, io);
    case Kind::kFunction:
      functions_[statement.words[0].text] = std::make_shared<Statement>(children[0]);
      return status;
  }
  return status;
}

Shell::Status Shell::in_subshell(const Statement& statement, Streams& io) {
  budget_.spend(scope_.bytes() + 50 * std::ssize(scope_.variables), statement.line);
  Scope outer = scope_;
  const Status status = execute(statement, io);
  scope_ = std::move(outer);
  jump_ = Jump::kNone;
  return status;
}

Shell::Status Shell::pipeline(const Statement& statement, Streams& io) {
  Status status = Status::kTrue;
  Streams stage{.input = io.input};
  for (const Statement& child : statement.children) {
    status = in_subshell(child, stage);
    stage.input = std::exchange(stage.output, "");
  }
  io.output += stage.input;
  return status;
}

Shell::Status Shell::and_or(const Statement& statement, Streams& io) {
  const Status left = execute(statement.children[0], io);
  if (jump_ != Jump::kNone) return left;
  if (left == Status::kUnknown) return either(statement.children[1], {}, statement.line, io);
  if ((left == Status::kFalse) == (statement.kind == Kind::kAnd)) return left;
  const Status right = execute(statement.children[1], io);
  return left == Status::kAssumed && right == Status::kTrue ? left : right;
}

Shell::Status Shell::either(const Statement& first, const Statement& second, int line,
                            Streams& io) {
  budget_.spend(scope_.bytes() + 50 * std::ssize(scope_.variables), line);
  const size_t printed = io.output.size();
  Scope other = scope_;
  execute(first, io);
  const Jump first_jump = std::exchange(jump_, Jump::kNone);
  std::swap(scope_, other);
  execute(second, io);
  const Jump second_jump = std::exchange(jump_, Jump::kNone);

  const std::string mark = unknown(fmt::format("the outcome of the condition on line {}", line));
  if (io.output.size() > printed) io.output += mark;
  may_have_jumped_ |= first_jump != Jump::kNone || second_jump != Jump::kNone;
  if (first_jump == second_jump) jump_ = first_jump;
  // A branch that ends the script is an error path, and what it sets does not count.
  if (first_jump == Jump::kExit) return Status::kUnknown;
  if (second_jump == Jump::kExit) scope_ = other;
  for (const auto& [name, variable] : other.variables) {
    scope_.variables[name].exported |= variable.exported;
  }
  for (auto& [name, variable] : scope_.variables) {
    if (variable.items != other.items(name)) variable.items = {mark};
  }
  return Status::kUnknown;
}

bool Shell::leaves_loop() {
  const Jump jump = jump_;
  if (jump == Jump::kBreak || jump == Jump::kContinue) jump_ = Jump::kNone;
  return jump != Jump::kNone && jump != Jump::kContinue;
}

Shell::Status Shell::for_loop(const Statement& statement, Streams& io) {
  for (const Word& item : expand(statement, 1)) {
    if (!item.text.empty() && with_unset_as_empty(item.text).empty()) continue;
    scope_.set(statement.words[0].text, {item.text});
    execute(statement.children[0], io);
    if (leaves_loop()) break;
  }
  return Status::kAssumed;
}

Shell::Status Shell::while_loop(const Statement& statement, Streams& io) {
  const auto& children = statement.children;
  while (true) {
    budget_.spend(scope_.bytes() + 50 * std::ssize(scope_.variables), statement.line);
    const auto before = scope_.variables;
    const Status status = execute(children[0], io);
    if (status == Status::kFalse) return Status::kTrue;
    if (status != Status::kTrue) {
      either(children[1], {}, statement.line, io);
      return Status::kAssumed;
    }
    may_have_jumped_ = false;
    execute(children[1], io);
    if (leaves_loop() || may_have_jumped_) return Status::kAssumed;
    if (children.size() > 2) execute(children[2], io);
    // A loop that only retries or waits does the same again.
    if (scope_.variables == before) return Status::kAssumed;
  }
}

Shell::Status Shell::case_of(const Statement& statement, Streams& io) {
  Expander words = expander(statement.line);
  const std::string subject = with_unset_as_empty(words.text(statement.words[0].text));
  for (const Statement& arm : statement.children) {
    if (has_unknown(subject)) {
      either(arm, {}, statement.line, io);
    } else if (std::ranges::any_of(arm.words, [&](const Word& pattern) {
                 return matches(words.text(pattern.text), subject);
               })) {
      return execute(arm, io);
    }
  }
  return Status::kAssumed;
}

}  // namespace lockstep::test::launchers
