// Shell: assignments, builtins and other simple commands.

#include <algorithm>
#include <utility>

#include <fmt/ranges.h>

#include "lockstep/framework/internal/text.h"
#include "lockstep/job_files/internal/shell/conditions.h"
#include "lockstep/job_files/internal/shell/filters.h"
#include "lockstep/job_files/internal/shell/shell.h"

namespace lockstep::test::launchers {
namespace {

/// The length of "NAME=", "NAME+=" or "NAME[INDEX]=" at the start of a word, or 0.
size_t assignment_length(std::string_view word) {
  const size_t name = name_length(word);
  if (name == 0) return 0;
  const std::string_view rest = word.substr(name);
  if (rest.starts_with('[') && rest.find("]=") != std::string_view::npos)
    return word.find("]=") + 2;
  return rest.starts_with("+=") ? name + 2 : rest.starts_with('=') ? name + 1 : 0;
}

std::vector<std::string> texts_of(const Words& words) {
  std::vector<std::string> texts;
  texts.reserve(words.size());
  for (const Word& word : words) texts.push_back(word.text);
  return texts;
}

bool declares(std::string_view name) {
  return name == "export" || name == "declare" || name == "typeset" || name == "local" ||
         name == "readonly";
}

/// Such a command is run to learn whether it fails.
bool probes(std::string_view name) {
  return name == "command" || name == "type" || name == "hash" || name == "which" ||
         name == "ping" || name == "nc" || name == "pgrep";
}

}  // namespace

std::optional<std::string> Shell::assign(const Word& word) {
  const size_t length = assignment_length(word.text);
  if (length == 0) return std::nullopt;
  std::string name = word.text.substr(0, name_length(word.text));
  const std::string value = word.text.substr(length);
  std::vector<std::string> items;
  if (length > name.size() + 1) items = scope_.items(name);
  for (const auto& item : items) world_.budget.spend(30 + std::ssize(item), word.line);

  if (word.text[name.size()] == '[') {
    const std::string subscript = word.text.substr(name.size() + 1, length - name.size() - 3);
    const auto index =
        lockstep::internal::parse_integer<size_t>(expander(word.line).arithmetic(subscript));
    if (!index || *index > items.size() ||
        (name_length(subscript) == subscript.size() && scope_.items(subscript).empty())) {
      items = {unknown(word.text)};  // Arrays with gaps or named keys are not followed.
    } else {
      items.resize(std::max(items.size(), *index + 1));
      items[*index] = expander(word.line).text(value);
    }
  } else if (value.starts_with('(') && value.ends_with(')')) {
    // Read as commands, each line of the list gives its words.
    const Statement lines = parse_script(value.substr(1, value.size() - 2), word.line);
    for (const Statement& line : lines.children) {
      if (line.kind != Statement::Kind::kCommand) items.push_back(unknown(value));
      for (Word& item : expand(line, 0)) items.push_back(std::move(item.text));
    }
    if (std::ranges::any_of(items, [](const std::string& item) {
          return item.starts_with('[') && item.find("]=") != std::string::npos;
        })) {
      items = {unknown(word.text)};
    }
  } else if (scope_.variables[name].integer) {
    const std::string before = items.empty() ? "0" : items.front();
    items = {expander(word.line).arithmetic(
        fmt::format("{} + ({})", before, value.empty() ? "0" : value))};
  } else {
    items.resize(std::max<size_t>(items.size(), 1));
    items.front() += expander(word.line).text(value);
  }
  if (items.size() == 1 && has_unknown(items.front())) {
    const auto given = world_.given.find(name);
    items.front() = given != world_.given.end() ? given->second : held_by(items.front(), name);
  }
  scope_.set(name, std::move(items));
  if (Scope::Variable& variable = scope_.variables[name]; !variable.readonly)
    variable.line = word.line;
  return name;
}

Words Shell::expand(const Statement& statement, size_t first) {
  const bool splits = statement.words.empty() || statement.words.front().text != "[[";
  Words words;
  for (const Word& word : std::span(statement.words).subspan(first)) {
    Expander expand = expander(word.line);
    for (auto& text : splits ? expand.fields(word.text) : std::vector{expand.text(word.text)}) {
      words.push_back({std::move(text), word.line});
    }
  }
  return words;
}

// An attribute that the command does not name stays as it is.
void Shell::declare(const Words& raw) {
  const std::string& command = raw.front().text;
  std::string on = command == "export" ? "x" : command == "readonly" ? "r" : "";
  std::string off;
  auto rest = std::span(raw).subspan(1);
  for (; !rest.empty() && matches("[-+]*", rest.front().text); rest = rest.subspan(1)) {
    (rest.front().text.front() == '-' ? on : off) += rest.front().text;
  }
  const auto has = [](const std::string& flags, const char* letters) {
    return flags.find_first_of(letters) != std::string::npos;
  };
  const bool is_declare = command != "export" && command != "readonly";
  if (has(on, "f") && has(on, "x") && !has(on, "n")) {
    for (const Word& word : rest) export_function(word.text);
  }
  if (has(on, is_declare ? "fFp" : "f")) return;  // These are about functions, or only print.
  if (command == "export" && has(on, "n")) off += 'x';
  const bool is_local = is_declare && !has(on, "g") && !hidden_.empty();

  const auto introduce = [&](const std::string& name) {
    Scope::Variable& variable = scope_.variables[name];
    if (is_local) hidden_.back().emplace(name, variable);
    variable.integer = !has(off, "i") && (variable.integer || has(on, "i"));
  };
  const auto mark = [&](const std::string& name, bool assigned) {
    Scope::Variable& variable = scope_.variables[name];
    variable.exported = !has(off, "x") && (variable.exported || has(on, "x"));
    variable.exported |= assigned && is_declare && scope_.export_all;
    variable.readonly |= has(on, "r");
  };
  for (const Word& word : rest) {
    if (assignment_length(word.text) > 0) {
      introduce(word.text.substr(0, name_length(word.text)));
      mark(*assign(word), /*assigned=*/true);
      continue;
    }
    for (const std::string& text : expander(word.line).fields(word.text)) {
      const std::string name = text.substr(0, name_length(text));
      if (name.empty()) continue;
      introduce(name);
      if (name.size() < text.size()) scope_.set(name, {text.substr(name.size() + 1)});
      mark(name, /*assigned=*/name.size() < text.size());
    }
  }
}

void Shell::export_function(const std::string& name) {
  if (const auto found = functions_.find(name); found != functions_.end())
    world_.exported_functions[name] = found->second;
}

Shell::Status Shell::command(const Statement& statement, Streams& io) {
  const Words& raw = statement.words;
  size_t assignments = 0;
  while (assignments < raw.size() && assignment_length(raw[assignments].text) > 0) ++assignments;
  if (assignments == raw.size()) {
    bool known = true;
    for (const Word& word : raw)
      known &= std::ranges::none_of(scope_.items(*assign(word)), has_unknown);
    return known ? Status::kTrue : Status::kAssumed;
  }
  if (declares(raw.front().text)) {
    declare(raw);
    return Status::kTrue;
  }

  Words words = expand(statement, assignments);
  if (words.empty()) return Status::kTrue;

  // Assignments before a command hold for that command alone.
  std::map<std::string, Scope::Variable> outer;
  for (const Word& word : std::span(raw).first(assignments)) {
    const std::string name = word.text.substr(0, name_length(word.text));
    outer.emplace(name, scope_.variables[name]);
    assign(word);
    scope_.variables[name].exported = true;
  }
  std::optional<Status> status = builtin(statement, words, io);
  if (!status) {
    const bool replaces_shell = words.front().text == "exec" && words.size() > 1;
    if (probes(words.front().text)) status = Status::kUnknown;
    io.output += runner_({std::move(words), &scope_, io.input, background_});
    if (replaces_shell) jump_ = Jump::kExit;
  }
  for (auto& [name, variable] : outer) scope_.variables[name] = std::move(variable);
  return status.value_or(Status::kAssumed);
}

std::optional<Shell::Status> Shell::builtin(const Statement& statement, const Words& words,
                                            Streams& io) {
  const std::vector<std::string> texts = texts_of(words);
  const std::string& name = texts.front();
  const auto arguments = std::span(texts).subspan(1);
  static const std::map<std::string, Jump> kJumps = {{"break", Jump::kBreak},
                                                     {"continue", Jump::kContinue},
                                                     {"return", Jump::kReturn},
                                                     {"exit", Jump::kExit}};

  if (const auto function = functions_.find(name); function != functions_.end()) {
    const auto body = function->second;  // The function may define itself anew.
    return call(*body, words, io);
  }
  if (name == "false") return Status::kFalse;
  if (name == "test" || name == "[" || name == "[[") return test(texts, statement.line);
  if (name == "getopts") return next_option(arguments);
  if (name == "source" || name == ".") return source(arguments, statement.line, io);
  if (name == "read" || name == "mapfile" || name == "readarray") {
    return read(name, arguments, statement.line, io);
  }

  if (const auto jump = kJumps.find(name); jump != kJumps.end()) {
    jump_ = jump->second;
    const bool fails = lockstep::internal::parse_integer(texts.back()).value_or(0) != 0;
    if (jump_ == Jump::kExit && fails && !world_.at.condition)
      world_.at.failed_exit = statement.line;
    if (jump_ == Jump::kReturn && texts.back() != "0")
      return fails ? Status::kFalse : Status::kAssumed;
  } else if (name == "printf" && arguments.size() > 2 && arguments.front() == "-v") {
    std::vector<std::string> plain(arguments.begin() + 1, arguments.end());
    plain.front() = name;
    scope_.set(arguments[1],
               {run_filter(plain, "", world_.budget, statement.line).value_or(unknown(name))});
  } else if (name == "unset") {
    for (const std::string& variable : arguments) {
      if (!scope_.variables[variable].readonly) scope_.variables.erase(variable);
    }
  } else if (name == "let") {
    for (const std::string& expression : arguments) expander(statement.line).arithmetic(expression);
  } else if (name == "shift") {
    const size_t count = lockstep::internal::parse_integer<size_t>(texts.back()).value_or(1);
    auto& kept = scope_.arguments;
    kept.erase(kept.begin(), kept.begin() + std::min(count, kept.size()));
  } else if (name == "set" && !arguments.empty() && arguments.front() == "--") {
    scope_.arguments.assign(arguments.begin() + 1, arguments.end());
  } else if (name == "set") {
    for (size_t i = 1; i < texts.size(); ++i) {
      const std::string& flags = texts[i];
      if (matches("[-+]*a*", flags) && !flags.starts_with("--"))
        scope_.export_all = flags[0] == '-';
      if (flags == "allexport") scope_.export_all = texts[i - 1].starts_with('-');
    }
  } else if (name == "eval") {
    io.output += run(fmt::format("{}", fmt::join(arguments, " ")), statement.line);
    return Status::kAssumed;
  } else if (name != "true" && name != ":") {
    return filter(texts, statement.line, io);
  }
  return Status::kTrue;
}

Shell::Status Shell::call(const Statement& function, const Words& words, Streams& io) {
  auto outer = std::exchange(scope_.arguments, texts_of(words));
  scope_.arguments.erase(scope_.arguments.begin());
  hidden_.emplace_back();
  const bool may_have_jumped = std::exchange(may_have_jumped_, false);
  Status status = execute(function, io);
  if (may_have_jumped_) status = Status::kUnknown;
  may_have_jumped_ |= may_have_jumped;
  for (auto& [name, variable] : hidden_.back()) scope_.variables[name] = std::move(variable);
  hidden_.pop_back();
  if (jump_ == Jump::kReturn) jump_ = Jump::kNone;
  scope_.arguments = std::move(outer);
  return status;
}

Shell::Status Shell::test(std::span<const std::string> words, int line) {
  const std::string& name = words.front();
  words = words.subspan(1);
  if (name != "test" && !words.empty()) words = words.first(words.size() - 1);
  world_.at.tested.clear();
  for (const std::string& word : words) {
    if (with_unset_as_empty(word) != word) world_.at.tested = word;
  }
  const bool negated = words.size() == 3 && words.front() == "!";
  const auto plain = words.subspan(negated ? 1 : 0);
  if (plain.size() == 2 && plain[0] == "-f" &&
      (world_.files.written(plain[1]) != nullptr ||
       (plain[1].ends_with(".sh") &&
        world_.files.open(plain[1], line, world_.remarks) != nullptr))) {
    return negated ? Status::kFalse : Status::kTrue;
  }
  const auto holds = evaluate_condition(words, name == "[[");
  return !holds ? Status::kUnknown : *holds ? Status::kTrue : Status::kFalse;
}

/// getopts LETTERS NAME, for options that each have a word of their own.
Shell::Status Shell::next_option(std::span<const std::string> arguments) {
  const auto& position = scope_.items("OPTIND");
  size_t next =
      position.empty() ? 1 : lockstep::internal::parse_integer<size_t>(position[0]).value_or(1);
  scope_.set("OPTIND", {std::to_string(next)});
  const auto& words = scope_.arguments;
  if (arguments.size() < 2 || next == 0 || next > words.size()) return Status::kFalse;
  const std::string& word = words[next - 1];
  if (word.size() < 2 || word.front() != '-' || word == "--") return Status::kFalse;
  const std::string letter = word.substr(1, 1);
  if (arguments[0].find(letter + ":") != std::string::npos) {
    scope_.set("OPTARG",
               {word.size() > 2 || next == words.size() ? word.substr(2) : words[next++]});
  }
  scope_.set(arguments[1], {arguments[0].find(letter) != std::string::npos ? letter : "?"});
  scope_.set("OPTIND", {std::to_string(next + 1)});
  return Status::kTrue;
}

}  // namespace lockstep::test::launchers
