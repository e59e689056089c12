// Tracer: shells, scripts, wrappers and plain programs.

#include "lockstep/job_files/internal/tracer.h"

#include <algorithm>
#include <utility>

#include "lockstep/job_files/internal/invisible.h"
#include "lockstep/job_files/internal/queries.h"
#include "lockstep/job_files/internal/shell/filters.h"

namespace lockstep::test::launchers {
namespace {

std::vector<std::string> texts_in(std::span<const Word> words) {
  std::vector<std::string> texts;
  texts.reserve(words.size());
  for (const Word& word : words) texts.push_back(word.text);
  return texts;
}

std::optional<std::string> rank_argument(std::span<const Word> words) {
  for (const char* name : {"rank", "global_rank", "node_rank", "local_rank"}) {
    const auto value = find_argument(words, {name});
    if (value && value->text == "0") return fmt::format("--{} 0", name);
  }
  return std::nullopt;
}

}  // namespace

void Tracer::run_script(const Files::File& script, const std::vector<std::string>& arguments) {
  run_shell(script, arguments, allocation_.batch);
}

void Tracer::run_beside_others(const Words& command, const ProcessSpec& process) {
  beside_others_ = true;
  earlier_runs_.clear();
  world_.budget.grant_process();
  input_ = "";
  run(command, process);
}

std::string Tracer::run(Command words, const ProcessSpec& process) {
  if (words.empty()) return "";
  const auto& [first, line] = words.front();
  const Budget::Nested nested(world_.budget, line);
  for (const Word& word : words) world_.budget.spend(30 + std::ssize(word.text), line);
  const std::string_view name = base_name(first);

  if (first.find(kNoBreakSpace) != std::string::npos) {
    refuse(line, "The shell finds no command \"{}\".", shown(first));
  }
  if (condition_in(name)) require_known(first, first, line);
  if (name == "wait" && in_batch_script()) ++stage_;
  if (name == "wait") return "";
  if (const auto inner = unwrap(words)) {
    const bool replaces = name == "exec" && in_batch_script() && !context_.background;
    const bool outer = std::exchange(context_.replaces_shell, context_.replaces_shell || replaces);
    std::string output = run(*inner, process);
    context_.replaces_shell = outer;
    return output;
  }
  if (name == "env") return run_env(words.subspan(1), process);
  if (const auto call = find_launcher(words)) return run_launcher(*call, process);
  if (auto output = query(words, process, allocation_, world_.budget)) return std::move(*output);
  if (is_python(first) || is_shell(name)) return run_interpreter(words, process);
  if (is_housekeeping(name) || is_among(name, "source . export tee"))
    return is_silent(name) ? "" : unknown(name);
  if (auto output = run_filter(texts_in(words), std::string(input_), world_.budget, line))
    return std::move(*output);
  return run_other(words, process);
}

std::string Tracer::run_shell(const Files::File& script, std::vector<std::string> arguments,
                              const ProcessSpec& process) {
  world_.budget.spend(200 * std::ssize(process.env), script.first_line);
  Shell shell(process.env, allocation_.cluster.nodes[process.node].name, world_,
              [&](const ShellCommand& command) { return run_from_shell(command, process); });
  if (!arguments.empty()) {
    std::string name = std::move(arguments.front());
    arguments.erase(arguments.begin());
    shell.set_arguments(std::move(name), std::move(arguments));
  }
  return shell.run(script.text, script.first_line);
}

std::string Tracer::run_from_shell(const ShellCommand& command, const ProcessSpec& shell) {
  const auto& [first, line] = command.words.front();
  const std::string_view name = base_name(first);
  if (is_among(name, "cp mv ln")) spoil_files(std::span(command.words).last(1));
  if (is_silent(name)) return "";
  if (is_housekeeping(name) && name != "uname" && !unwrap(command.words)) return unknown(name);

  const Scope& scope = *command.scope;
  world_.budget.spend(2 * scope.cost() + 100 * std::ssize(context_.lines), line);
  Context outer = context_;
  const std::string_view outer_input = std::exchange(input_, command.input);
  context_.background |= command.background;
  for (const auto& [variable, value] : scope.variables) {
    if (value.line == 0) continue;
    if (value.exported) {
      context_.lines[variable] = value.line;
    } else if (is_among(variable, "MASTER_ADDR MASTER_PORT WORLD_SIZE RANK LOCAL_RANK")) {
      context_.unexported[variable] = value.line;
    }
  }
  if (in_batch_script()) ++origin_;
  std::string output = run(command.words, {shell.node, scope.environment(), shell.accessible_gpus});
  context_ = std::move(outer);
  input_ = outer_input;
  return output;
}

std::string Tracer::run_interpreter(Command words, const ProcessSpec& process) {
  using Form = Interpreted::Form;
  const int line = words.front().line;
  if (is_python(words.front().text)) {
    const auto [form, given] = read_python_command(words);
    if (form == Form::kText || form == Form::kInput) return unknown("python");
    if (is_among(base_name(given.front().text),
                 "pip venv ensurepip setup.py wandb torch.utils.collect_env")) {
      return unknown("python");
    }
    return record_program(words, process);
  }
  const auto [form, given] = read_shell_command(words);
  if (form == Form::kText)
    return run_shell({given.front().text, given.front().line}, texts_in(given.subspan(1)), process);
  if (form == Form::kInput) {
    if (is_mark(input_) || input_.empty()) return "";
    return run_shell(
        {std::string(input_), world_.at.document_line > 0 ? world_.at.document_line : line}, {},
        process);
  }
  if (auto output = run_file(given, process, /*by_shell=*/true)) return std::move(*output);
  const std::string& path = given.front().text;
  if (condition_in(path)) require_known(path, path, line);
  return run_other(words, process);
}

std::string Tracer::run_env(Command words, ProcessSpec process) {
  for (; !words.empty(); words = words.subspan(1)) {
    const std::string& text = words.front().text;
    const size_t name = name_length(text);
    if (text == "-u" && words.size() > 1) {
      words = words.subspan(1);
      process.env.erase(words.front().text);
    } else if (name > 0 && text[name] == '=') {
      process.env[text.substr(0, name)] = text.substr(name + 1);
    } else if (!text.starts_with('-')) {
      return run(words, process);
    }
  }
  return unknown("env");
}

std::optional<std::string> Tracer::run_file(Command words, const ProcessSpec& process,
                                            bool by_shell) {
  const auto& [path, line] = words.front();
  if (!by_shell && path.find('/') == std::string::npos && !names_shell_script(path))
    return std::nullopt;
  const Files::File* file = world_.files.open(path, line, world_.remarks);
  if (file == nullptr || !is_shell_script(file->text)) return std::nullopt;
  if (!by_shell && !file->text.starts_with("#!") && !names_shell_script(path)) return std::nullopt;
  if (condition_in(file->text)) require_known(file->text, path, line);
  const Files::File copy = *file;  // The script may write to itself.
  return run_shell(copy, texts_in(words), process);
}

std::string Tracer::run_other(Command words, const ProcessSpec& process) {
  const std::string& first = words.front().text;
  const bool by_shell = is_shell(base_name(first));
  const std::string name = program_name(words);
  if (auto output = by_shell ? std::nullopt : run_file(words, process, /*by_shell=*/false))
    return std::move(*output);
  if (is_other_launcher(base_name(first))) {
    return record_program(words, process,
                          fmt::format("{} is a launcher that is not simulated.", name));
  }
  if (first.ends_with(".py")) return record_program(words, process);

  // An unset word is nothing at all, and a container's image is what its wrapper was given.
  const bool vanishes = is_mark(first) || first.ends_with(".sif");
  const Command rest = words.subspan(1);
  if (vanishes && !rest.empty() &&
      (is_mark(rest.front().text) || is_python(rest.front().text) ||
       rest.front().text.starts_with("./") || unwrap(rest) || is_housekeeping(rest.front().text))) {
    return run_in_doubt(
        rest, process,
        is_mark(first) ? fmt::format("{} may change the launch. {}", name, how_to_settle(first))
                       : "");
  }
  if (const auto at = find_wrapped_launcher(words)) {
    return run_in_doubt(
        words.subspan(*at), process,
        first.ends_with(".sif")
            ? ""
            : fmt::format("{} stands before the launcher, and may change what it does.", name));
  }
  const Command script = by_shell ? read_shell_command(words).words : words;
  const std::string& path = script.front().text;
  if (is_mark(path)) {
    return record_program(words, process,
                          fmt::format("What is started cannot be seen, because {}. {}",
                                      *doubt(path), how_to_settle(path)));
  }
  // A script that is given a Python command is a wrapper, like any other unknown command.
  const bool wraps =
      std::ranges::any_of(rest, [](const Word& word) { return is_python(word.text); });
  if ((by_shell || names_shell_script(first)) && !wraps) {
    return record_program(
        words, process,
        fmt::format(
            "What {} starts cannot be known, since it is not beside this file. Put it there.",
            name));
  }
  return record_program(words, process);
}

std::string Tracer::run_in_doubt(Command words, const ProcessSpec& process, std::string doubt) {
  const std::string outer = world_.at.doubt;
  if (!doubt.empty()) world_.at.doubt = std::move(doubt);
  std::string output = run(words, process);
  world_.at.doubt = outer;
  return output;
}

void Tracer::spoil_files(Command words) {
  for (const auto& [text, line] : words) {
    // As in --out=hosts.
    const std::string path = text.substr(text.starts_with('-') ? text.find('=') + 1 : 0);
    if (!allocation_.launch.files.contains(path)) world_.files.spoil(path, line);
  }
}

Start& Tracer::record(Command words, std::vector<Agent> runs, bool by_agents) {
  const std::string name = program_name(words);
  const auto [group, is_new] = groups_.emplace(
      std::tuple(stage_, by_agents ? "torchrun" : name, earlier_runs_[name]), starts_.size());
  if (is_new) {
    starts_.push_back({.command = {words.begin(), words.end()},
                       .by_agents = by_agents,
                       .context = context_,
                       .line = context_.launcher_line.value_or(runs.front().line),
                       .origin = origin_,
                       .same_rank = rank_argument(words)});
  }
  Start& start = starts_[group->second];
  if (start.same_rank && start.same_rank != rank_argument(words)) start.same_rank.reset();
  if (!start.condition) start.condition = world_.at.condition;
  if (start.doubt.empty()) start.doubt = world_.at.doubt;
  ++start.tasks;
  std::ranges::move(runs, std::back_inserter(start.runs));
  if (start.origin == origin_) start.first_runs = start.runs.size();
  if (!context_.background) ++(in_batch_script() ? stage_ : earlier_runs_[name]);
  return start;
}

std::string Tracer::record_program(Command words, const ProcessSpec& process,
                                   const std::string& unseen) {
  spoil_files(words.subspan(1));
  record(words, {{.process = process, .line = words.front().line}}, /*by_agents=*/false).unseen =
      unseen;
  return unknown(program_name(words));
}

}  // namespace lockstep::test::launchers
