// Shell: redirections, and the builtins that read input and files.

#include <algorithm>
#include <sstream>
#include <utility>

#include "lockstep/job_files/internal/shell/filters.h"
#include "lockstep/job_files/internal/shell/shell.h"

namespace lockstep::test::launchers {

Shell::Status Shell::redirect(const Statement& statement, Streams& io) {
  Expander words = expander(statement.line);
  Streams redirected{.input = io.input};
  if (statement.here_string) redirected.input = words.text(*statement.here_string) + "\n";
  if (statement.input_file) {
    const Files::File* file = world_.files.written(words.text(*statement.input_file));
    redirected.input = file != nullptr ? file->text : unknown("a file");
  }
  if (const auto& document = statement.here_document) {
    redirected.input = document->expands ? words.document(document->text) : document->text;
    world_.at.document_line = document->line;
  }
  world_.budget.spend(std::ssize(redirected.input), statement.line);
  const Status status = dispatch(statement, redirected);
  if (!statement.output_file) {
    io.output += redirected.output;
  } else if (!statement.output_file->empty()) {
    write(words.text(*statement.output_file), redirected.output, statement.appends,
          statement.here_document ? statement.here_document->line : statement.line);
  }
  return status;
}

void Shell::write(const std::string& path, std::string text, bool append, int line) {
  if (world_.at.condition) text += outcome_of(*world_.at.condition);
  world_.budget.spend(100 + std::ssize(text), line);
  world_.files.write(path, text, append, line);
}

std::optional<Shell::Status> Shell::filter(std::span<const std::string> words, int line,
                                           Streams& io) {
  const std::string& name = words.front();
  const std::string& last = words.back();
  if (name == "tee") {
    const bool append = std::ranges::count(words, "-a") > 0;
    if (words.size() > 1) write(last, io.input, append, line);
    io.output += io.input;
    return Status::kTrue;
  }
  const bool in_place = name == "sed" && std::ranges::any_of(words, [](const std::string& word) {
                          return matches("-i*", word) || matches("-[a-zA-Z]i", word) ||
                                 word.starts_with("--in-place");
                        });
  const Files::File* file = nullptr;
  if (in_place) {
    file = world_.files.open(last, line, world_.remarks);
  } else if (words.size() > 1 && reads_input(name)) {
    file = world_.files.written(last);
  }
  auto output = file != nullptr
                    ? run_filter(words.first(words.size() - 1), file->text, world_.budget, line)
                    : run_filter(words, io.input, world_.budget, line);
  if (!output) return std::nullopt;
  if (file != nullptr && in_place) {
    write(last, std::exchange(*output, ""), /*append=*/false, line);
  }
  if (file != nullptr && name == "wc" && output->ends_with('\n')) {
    output->insert(output->size() - 1, " " + last);
  }
  io.output += *output;
  return name == "grep" && doubt(*output) ? Status::kUnknown : Status::kTrue;
}

Shell::Status Shell::source(std::span<const std::string> arguments, int line, Streams& io) {
  const Files::File* file =
      arguments.empty() ? nullptr : world_.files.open(arguments.front(), line, world_.remarks);
  if (file == nullptr || !is_shell_script(file->text)) return Status::kAssumed;
  const std::vector<std::string> outer = scope_.arguments;
  if (arguments.size() > 1) scope_.arguments.assign(arguments.begin() + 1, arguments.end());
  io.output += run(file->text, file->first_line);
  if (arguments.size() > 1) scope_.arguments = outer;
  if (jump_ == Jump::kReturn) jump_ = Jump::kNone;
  return Status::kAssumed;
}

Shell::Status Shell::read(const std::string& name, std::span<const std::string> arguments, int line,
                          Streams& io) {
  std::vector<std::string> names;
  bool array = name != "read";
  for (const std::string& argument : arguments) {
    array = array || matches("-*a", argument);
    if (name_length(argument) > 0) names.push_back(argument);
  }
  world_.budget.spend(4 * std::ssize(io.input) * (1 + std::ssize(names)), line);
  if (doubt(io.input)) {
    for (const std::string& variable : names) scope_.set(variable, {unknown("read", io.input)});
    return Status::kAssumed;
  }
  const bool at_end = io.input.empty();
  std::string text = io.input.substr(0, name == "read" ? io.input.find('\n') : std::string::npos);
  io.input.erase(0, text.size() + 1);
  std::string separators = " \t\n";
  if (name != "read") {
    separators = "\n";
  } else if (!array && names.size() == 1) {
    separators = "";
  } else if (!scope_.items("IFS").empty()) {
    separators += scope_.items("IFS").front();
  }
  std::ranges::replace_if(
      text, [&](char c) { return separators.find(c) != std::string::npos; }, '\n');
  std::vector<std::string> items;
  std::istringstream stream(text);
  for (std::string item; std::getline(stream >> std::ws, item);) items.push_back(item);
  for (size_t i = 0; i < names.size(); ++i) {
    scope_.set(names[i], array ? items : std::vector{i < items.size() ? items[i] : ""});
  }
  return at_end ? Status::kFalse : Status::kTrue;
}

}  // namespace lockstep::test::launchers
