#include "lockstep/job_files/internal/shell/filters.h"

#include <algorithm>
#include <map>
#include <sstream>

#include <fmt/ranges.h>

#include "lockstep/framework/internal/text.h"
#include "lockstep/job_files/internal/shell/arithmetic.h"

namespace lockstep::test::launchers {
namespace {

using lockstep::internal::parse_integer;
using lockstep::internal::split;
using Lines = std::vector<std::string>;
/// Nothing where the form is not followed.
using Output = std::optional<std::string>;

struct Call {
  std::span<const std::string> arguments;
  const std::string& input;
  Budget& budget;
  int line;

  /// The value of a short option, attached or not.
  std::optional<std::string> option(std::string_view flag) const {
    for (size_t i = 0; i < arguments.size(); ++i) {
      if (arguments[i] == flag && i + 1 < arguments.size()) return arguments[i + 1];
      if (arguments[i].starts_with(flag)) return arguments[i].substr(flag.size());
    }
    return std::nullopt;
  }

  Lines lines() const {
    Lines all;
    std::istringstream stream(input);
    for (std::string text; std::getline(stream, text);) all.push_back(text);
    return all;
  }
};

std::string print(std::span<const std::string> lines) {
  return lines.empty() ? "" : fmt::format("{}\n", fmt::join(lines, "\n"));
}

Lines fields_of(const std::string& text, const std::optional<std::string>& separator) {
  Lines fields;
  if (separator && separator->size() == 1 && *separator != " ") {
    for (const auto field : split(text, separator->front())) fields.emplace_back(field);
    return fields;
  }
  std::istringstream stream(text);
  for (std::string field; stream >> field;) fields.push_back(field);
  return fields;
}

Output echo(const Call& call) {
  auto words = call.arguments;
  const bool flagged = !words.empty() && (words[0] == "-n" || words[0] == "-e");
  return fmt::format("{}{}", fmt::join(words.subspan(flagged ? 1 : 0), " "),
                     flagged && words[0] == "-n" ? "" : "\n");
}

Output print_formatted(const Call& call) {
  if (call.arguments.empty()) return std::nullopt;
  const std::string& format = call.arguments.front();
  const auto values = call.arguments.subspan(1);
  if (format == "%s\\n" || format == "%d\\n") return print(values);
  if (format == "%s" || format == "%d") return fmt::format("{}", fmt::join(values, ""));
  return std::nullopt;
}

Output head_or_tail(const Call& call, bool head) {
  const auto bytes = call.option("-c");
  std::string text = bytes.value_or(call.option("-n").value_or(call.option("-").value_or("10")));
  const bool from = !head && text.starts_with('+');
  const auto count = parse_integer<size_t>(text.substr(from ? 1 : 0));
  if (!count || (from && (*count == 0 || bytes))) return std::nullopt;
  if (bytes) {
    const size_t kept = std::min(*count, call.input.size());
    return call.input.substr(head ? 0 : call.input.size() - kept, kept);
  }
  const Lines lines = call.lines();
  const std::span all(lines);
  if (from) return print(all.subspan(std::min(*count - 1, all.size())));
  return print(head ? all.first(std::min(*count, all.size()))
                    : all.last(std::min(*count, all.size())));
}

Output word_count(const Call& call) {
  if (call.option("-l")) return fmt::format("{}\n", std::ranges::count(call.input, '\n'));
  if (call.option("-w")) return fmt::format("{}\n", fields_of(call.input, std::nullopt).size());
  return std::nullopt;
}

Output cut(const Call& call) {
  const auto separator = call.option("-d");
  const auto field = parse_integer<size_t>(call.option("-f").value_or(""));
  if (!separator || separator->size() != 1 || field.value_or(0) == 0) return std::nullopt;
  Lines lines = call.lines();
  for (std::string& line : lines) {
    const auto fields = split(line, separator->front());
    if (fields.size() > 1) line = *field <= fields.size() ? std::string(fields[*field - 1]) : "";
  }
  return print(lines);
}

Output translate(const Call& call) {
  if (call.arguments.size() != 2) return std::nullopt;
  const auto character = [](const std::string& text) {
    return text == "\\n" ? '\n' : text.size() == 1 ? text.front() : '\0';
  };
  const char from = character(call.arguments[0]);
  const char to = character(call.arguments[1]);
  std::string output = call.input;
  if (to == '\0' || (from == '\0' && call.arguments[0] != "-d")) return std::nullopt;
  if (from == '\0') {
    std::erase(output, to);
  } else {
    std::ranges::replace(output, from, to);
  }
  return output;
}

/// sed -n 1p
Output sed(const Call& call) {
  const std::string script = call.option("-n").value_or("");
  const auto number = parse_integer<size_t>(script.substr(0, script.size() - 1));
  if (!script.ends_with('p') || number.value_or(0) == 0) return std::nullopt;
  const Lines lines = call.lines();
  return *number <= lines.size() ? lines[*number - 1] + "\n" : "";
}

/// Programs such as NR==1, {print $1}, {print NF} and NR==1{print $2}.
Output awk(const Call& call) {
  if (call.arguments.empty()) return std::nullopt;
  std::string program = call.arguments.back();
  std::erase_if(program, [](char c) { return c == ' ' || c == ';'; });
  Lines lines = call.lines();
  if (program.starts_with("NR==1"))
    program =
        program.size() == 5 ? "{print$0exit}" : program.substr(5, program.size() - 6) + "exit}";
  if (program.ends_with("exit}")) {
    program.erase(program.size() - 5, 4);
    lines.resize(std::min<size_t>(lines.size(), 1));
  }
  if (!program.starts_with("{print") || !program.ends_with('}')) return std::nullopt;
  const std::string what = program.substr(6, program.size() - 7);
  const auto field = what.starts_with('$') ? parse_integer<size_t>(what.substr(1)) : std::nullopt;
  if (!field && what != "NF") return std::nullopt;
  for (std::string& line : lines) {
    const Lines fields = fields_of(line, call.option("-F"));
    if (!field) line = std::to_string(fields.size());
    if (field > 0U) line = *field <= fields.size() ? fields[*field - 1] : "";
  }
  return print(lines);
}

Output sort_lines(const Call& call) {
  if (!call.arguments.empty()) return std::nullopt;
  Lines lines = call.lines();
  std::ranges::sort(lines);
  return print(lines);
}

Output sequence(const Call& call) {
  const auto separator = call.option("-s");
  auto numbers = call.arguments;
  if (separator)
    numbers = numbers.subspan(std::min<size_t>(numbers[0] == "-s" ? 2 : 1, numbers.size()));
  if (numbers.empty() || numbers.size() > 2) return std::nullopt;
  const auto first = numbers.size() == 2 ? parse_integer(numbers.front()) : 1;
  const auto last = parse_integer(numbers.back());
  if (!first || !last) return std::nullopt;
  Lines lines;
  for (int64_t i = *first; i <= *last; ++i) {
    call.budget.spend(100 + std::ssize(separator.value_or("")), call.line);
    lines.push_back(std::to_string(i));
  }
  return fmt::format("{}\n", fmt::join(lines, separator.value_or("\n")));
}

/// shuf -i 20000-30000 -n 1
Output shuffle(const Call& call) {
  const std::string range = call.option("-i").value_or("");
  const auto ends = split(range, '-');
  const auto low = parse_integer(ends.front());
  const auto high = parse_integer(ends.back());
  if (!low || !high || *low > *high || call.option("-n") != "1") return std::nullopt;
  return fmt::format("{}\n", *low + call.budget.arbitrary_number() % (int64_t{*high} - *low + 1));
}

/// Unlike $(( )), expr reads a leading zero as decimal, which the last digits of a job id may have.
Output expr(const Call& call) {
  std::string expression;
  for (const std::string& word : call.arguments) {
    if (name_length(word) > 0) return std::nullopt;
    expression += (word.starts_with('0') ? " 10#" : " ") + word;
  }
  Scope none;
  return evaluate_arithmetic(expression, none) + "\n";
}

}  // namespace

std::optional<std::string> run_filter(std::span<const std::string> words, const std::string& input,
                                      Budget& budget, int line) {
  struct Filter {
    Output (*run)(const Call&);
    bool reads_input;
  };
  static const std::map<std::string, Filter, std::less<>> kFilters = {
      {"awk", {awk, true}},
      {"cut", {cut, true}},
      {"echo", {echo, false}},
      {"expr", {expr, false}},
      {"head", {[](const Call& call) { return head_or_tail(call, true); }, true}},
      {"printf", {print_formatted, false}},
      {"sed", {sed, true}},
      {"seq", {sequence, false}},
      {"shuf", {shuffle, false}},
      {"sort", {sort_lines, true}},
      {"tail", {[](const Call& call) { return head_or_tail(call, false); }, true}},
      {"tr", {translate, true}},
      {"wc", {word_count, true}},
  };
  const auto found = kFilters.find(words.front());
  if (found == kFilters.end()) return std::nullopt;
  const auto [run, reads_input] = found->second;
  if (reads_input && doubt(input)) return input;
  budget.spend(4 * std::ssize(input), line);
  return run({words.subspan(1), input, budget, line}).value_or(unknown(words.front()));
}

}  // namespace lockstep::test::launchers
