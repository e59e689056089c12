// Shell: sequences, pipelines, branches and loops.

#include <algorithm>
#include <tuple>
#include <utility>

#include "lockstep/job_files/internal/shell/conditions.h"
#include "lockstep/job_files/internal/shell/shell.h"

namespace lockstep::test::launchers {

using Kind = Statement::Kind;

namespace {

std::string uncounted(int line) {
  return fmt::format("How often the loop on line {} runs cannot be known.", line % kLinesPerFile);
}

bool assigns(const Statement& statement) {
  if (statement.kind != Kind::kCommand || statement.words.empty()) return false;
  const std::string_view first = statement.words.front().text;
  return first == "export" ||
         (statement.words.size() == 1 && first.substr(name_length(first)).starts_with('='));
}

}  // namespace

Shell::Shell(const Variables& env, std::string_view host, Surroundings& world, Runner runner)
    : functions_(world.exported_functions), world_(world), runner_(std::move(runner)) {
  world_.budget.charge(200 * std::ssize(functions_));
  for (const auto& [name, value] : env) scope_.variables[name] = {{value}, /*exported=*/true};
  scope_.set("IFS", {" \t\n"});
  scope_.set("HOSTNAME", {std::string(host)});
}

void Shell::set_arguments(std::string script, std::vector<std::string> arguments) {
  scope_.set("BASH_SOURCE", {script});
  scope_.script = std::move(script);
  scope_.arguments = std::move(arguments);
}

std::string Shell::run(std::string_view script, int first_line) {
  world_.budget.spend(4 * std::ssize(script), first_line);
  Streams io;
  execute(parse_script(script, first_line), io);
  return io.output;
}

Expander Shell::expander(int line) {
  const auto substitute = [this](std::string_view script, int at) {
    world_.budget.spend(4 * std::ssize(script), at);
    Streams io;
    in_subshell(parse_script(script, at), io);
    return io.output;
  };
  return {scope_, world_.budget, substitute, line};
}

Shell::Status Shell::execute(const Statement& statement, Streams& io) {
  const Budget::Nested nested(world_.budget, statement.line);
  world_.budget.spend(200, statement.line);
  const bool redirects = statement.here_string || statement.here_document || statement.input_file ||
                         statement.output_file;
  return redirects ? redirect(statement, io) : dispatch(statement, io);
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
      if (status == Status::kAssumed) status = Status::kUnknown;
      status = chosen(status, statement.line);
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
      if (scope_.export_all) export_function(statement.words[0].text);
      return status;
    case Kind::kError:
      throw Refusal(*statement.error);
  }
  return status;
}

Shell::Status Shell::in_subshell(const Statement& statement, Streams& io) {
  world_.budget.spend(scope_.cost(), statement.line);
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
  Status left = execute(statement.children[0], io);
  // A script that has a value ready for a failure reckons with one.
  if (left == Status::kAssumed && statement.kind == Kind::kOr && assigns(statement.children[1]))
    left = Status::kUnknown;
  left = chosen(left, statement.line);
  if (jump_ != Jump::kNone) return left;
  if (left == Status::kUnknown) return either(statement.children[1], {}, statement.line, io);
  if ((left == Status::kFalse) == (statement.kind == Kind::kAnd)) return left;
  const Status right = execute(statement.children[1], io);
  return left == Status::kAssumed && right == Status::kTrue ? left : right;
}

Shell::Status Shell::chosen(Status status, int line) const {
  const auto choice = world_.choices.find(line);
  if (status != Status::kUnknown || choice == world_.choices.end()) return status;
  return choice->second ? Status::kTrue : Status::kFalse;
}

Shell::Status Shell::either(const Statement& first, const Statement& second, int line,
                            Streams& io) {
  if (const Status choice = chosen(Status::kUnknown, line); choice != Status::kUnknown) {
    return execute(choice == Status::kTrue ? first : second, io);
  }
  const auto outer = std::exchange(world_.at.condition, world_.at.condition.value_or(line));
  world_.budget.spend(scope_.cost(), line);
  const size_t printed = io.output.size();
  Scope other = scope_;
  execute(first, io);
  const Jump first_jump = std::exchange(jump_, Jump::kNone);
  std::swap(scope_, other);
  execute(second, io);
  const Jump second_jump = std::exchange(jump_, Jump::kNone);
  world_.at.condition = outer;

  const std::string mark = outcome_of(line);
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
    if (variable.items == other.items(name)) continue;
    const auto given = world_.given.find(name);
    variable.items = {given != world_.given.end() ? given->second : mark};
  }
  return Status::kUnknown;
}

bool Shell::leaves_loop() {
  const Jump jump = jump_;
  if (jump == Jump::kBreak || jump == Jump::kContinue) jump_ = Jump::kNone;
  return jump != Jump::kNone && jump != Jump::kContinue;
}

Shell::Status Shell::for_loop(const Statement& statement, Streams& io) {
  const std::string outer = world_.at.doubt;
  const Words items = expand(statement, 1);
  for (const Word& item : items) {
    if (is_mark(item.text)) world_.at.doubt = uncounted(statement.line);
  }
  for (const Word& item : items) {
    // An unset list is taken to have one item, so that the loop's commands are seen.
    scope_.set(statement.words[0].text, {item.text});
    execute(statement.children[0], io);
    if (leaves_loop()) break;
  }
  world_.at.doubt = outer;
  return Status::kAssumed;
}

Shell::Status Shell::while_loop(const Statement& statement, Streams& io) {
  const auto& children = statement.children;
  while (true) {
    world_.budget.spend(scope_.cost(), statement.line);
    const auto before = std::tuple(scope_.variables, scope_.arguments, io.input.size());
    const Status status = execute(children[0], io);
    if (status == Status::kFalse) return Status::kTrue;
    if (status != Status::kTrue) {
      const std::string outer = std::exchange(world_.at.doubt, uncounted(statement.line));
      either(children[1], {}, statement.line, io);
      leaves_loop();
      world_.at.doubt = outer;
      return Status::kAssumed;
    }
    may_have_jumped_ = false;
    execute(children[1], io);
    if (leaves_loop() || may_have_jumped_) return Status::kAssumed;
    if (children.size() > 2) execute(children[2], io);
    // A loop that only retries or waits does the same again.
    if (std::tuple(scope_.variables, scope_.arguments, io.input.size()) == before)
      return Status::kAssumed;
  }
}

Shell::Status Shell::case_of(const Statement& statement, Streams& io) {
  Expander words = expander(statement.line);
  const std::string written = words.text(statement.words[0].text);
  const std::string subject = with_unset_as_empty(written);
  world_.at.tested = subject == written ? "" : written;
  std::optional<int> open_arm;
  for (const Statement& arm : statement.children) {
    bool open = false;
    for (const Word& pattern : arm.words) {
      const std::string text = words.text(pattern.text);
      if (has_unknown(subject) || depends_on_host_name(subject, text)) {
        open = true;
      } else if (matches(text, subject)) {
        return open_arm ? either({}, arm, *open_arm, io) : execute(arm, io);
      }
    }
    if (!open) continue;
    either(arm, {}, arm.line, io);
    const Status taken = chosen(Status::kUnknown, arm.line);
    if (taken == Status::kTrue) break;
    if (taken == Status::kUnknown) open_arm = arm.line;
  }
  return Status::kAssumed;
}

}  // namespace lockstep::test::launchers
