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

bool has(std::string_view text, char c) { return text.find(c) != std::string_view::npos; }

/// Such as "-ne", for the letters "ne".
bool is_flags(std::string_view word, std::string_view letters) {
  return word.size() > 1 && word.starts_with('-') &&
         word.find_first_not_of(letters, 1) == std::string_view::npos;
}

/// A pattern that matches only itself.
bool is_literal(std::string_view pattern) {
  return !pattern.empty() && !doubt(pattern) &&
         pattern.find_first_of("\\^$.*+?[](){}|") == std::string_view::npos;
}

Output echo(const Call& call) {
  auto words = call.arguments;
  std::string flags;
  for (; !words.empty() && is_flags(words[0], "ne"); words = words.subspan(1)) flags += words[0];
  const std::string text = fmt::format("{}", fmt::join(words, " "));
  return (has(flags, 'e') ? with_escapes(text) : text) + (has(flags, 'n') ? "" : "\n");
}

/// With %s and %d.
Output print_formatted(const Call& call) {
  if (call.arguments.empty() || call.arguments.front().starts_with('-')) return std::nullopt;
  const std::string format = with_escapes(call.arguments.front());
  auto values = call.arguments.subspan(1);
  std::string output;
  do {
    call.budget.spend(std::ssize(format), call.line);
    for (size_t i = 0; i < format.size(); ++i) {
      if (format[i] != '%') {
        output += format[i];
        continue;
      }
      ++i;
      if (i == format.size() || !has("sd", format[i])) return std::nullopt;
      if (values.empty()) continue;
      output += values.front();
      values = values.subspan(1);
    }
  } while (!values.empty() && has(format, '%'));
  return output;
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

/// s/TEXT/BY/, s/TEXT/BY/g and s/$/BY/.
Output substitute(const Call& call, const std::string& script) {
  if (script.size() < 4 || script.front() != 's') return std::nullopt;
  const auto parts = split(script, script[1]);
  if (parts.size() != 4 || (!parts[3].empty() && parts[3] != "g")) return std::nullopt;
  const std::string by = with_escapes(parts[2]);
  if (has(by, '&') || has(by, '\\') || (parts[1] != "$" && !is_literal(parts[1])))
    return std::nullopt;
  call.budget.spend(std::ssize(call.input) * std::ssize(script), call.line);
  Lines lines = call.lines();
  for (std::string& line : lines) {
    if (parts[1] == "$") {
      line += by;
      continue;
    }
    std::string changed;
    size_t from = 0;
    for (size_t at = 0;
         (from == 0 || parts[3] == "g") && (at = line.find(parts[1], from)) != std::string::npos;) {
      changed += line.substr(from, at - from) + by;
      from = at + parts[1].size();
    }
    line = changed + line.substr(from);
  }
  return print(lines);
}

/// sed -n 1p, or one substitution.
Output sed(const Call& call) {
  const auto printed = call.option("-n");
  if (!printed) {
    Lines scripts(call.arguments.begin(), call.arguments.end());
    std::erase_if(scripts, [](const std::string& word) { return is_flags(word, "ei"); });
    return scripts.size() == 1 ? substitute(call, scripts.front()) : std::nullopt;
  }
  const auto number = parse_integer<size_t>(printed->substr(0, printed->size() - 1));
  if (!printed->ends_with('p') || number.value_or(0) == 0) return std::nullopt;
  const Lines lines = call.lines();
  return *number <= lines.size() ? lines[*number - 1] + "\n" : "";
}

/// What awk prints for items such as $1, NF and "text".
Output awk_items(std::string_view items, const std::string& line, const Lines& fields) {
  std::string output;
  while (!items.empty()) {
    size_t length = 1;
    if (items.starts_with('"') && has(items.substr(1), '"')) {
      length = items.find('"', 1) + 1;
      output += with_escapes(items.substr(1, length - 2));
    } else if (items.starts_with("NF")) {
      length = 2;
      output += std::to_string(fields.size());
    } else if (items.starts_with(',')) {
      output += ' ';
    } else {
      length = std::min(items.find_first_not_of("0123456789", 1), items.size());
      const auto field = parse_integer<size_t>(items.substr(1, length - 1));
      if (!items.starts_with('$') || !field) return std::nullopt;
      output += *field == 0 ? line : *field <= fields.size() ? fields[*field - 1] : "";
    }
    items.remove_prefix(length);
  }
  return output;
}

/// Programs such as NR==1, {print $1 " slots=4"}, {print NF}, NR==1{print $2} and END{print NR}.
Output awk(const Call& call) {
  if (call.arguments.empty()) return std::nullopt;
  std::string program;
  bool quoted = false;
  for (const char c : call.arguments.back()) {
    quoted ^= c == '"';
    if (quoted || (c != ' ' && c != ';')) program += c;
  }
  Lines lines = call.lines();
  if (program == "END{printNR}") return fmt::format("{}\n", lines.size());
  if (program.starts_with("NR==1"))
    program =
        program.size() == 5 ? "{print$0exit}" : program.substr(5, program.size() - 6) + "exit}";
  if (program.ends_with("exit}")) {
    program.erase(program.size() - 5, 4);
    lines.resize(std::min<size_t>(lines.size(), 1));
  }
  if (!program.starts_with("{print") || !program.ends_with('}')) return std::nullopt;
  const std::string items = program.size() == 7 ? "$0" : program.substr(6, program.size() - 7);
  call.budget.spend(std::ssize(call.input) * std::ssize(items), call.line);
  for (std::string& line : lines) {
    const Output printed = awk_items(items, line, fields_of(line, call.option("-F")));
    if (!printed) return std::nullopt;
    line = *printed;
  }
  return print(lines);
}

Output unique_lines(Lines lines) {
  lines.erase(std::unique(lines.begin(), lines.end()), lines.end());
  return print(lines);
}

Output uniq(const Call& call) {
  return call.arguments.empty() ? unique_lines(call.lines()) : std::nullopt;
}

Output sort_lines(const Call& call) {
  const bool unique = call.arguments.size() == 1 && call.arguments[0] == "-u";
  if (!call.arguments.empty() && !unique) return std::nullopt;
  Lines lines = call.lines();
  std::ranges::sort(lines);
  return unique ? unique_lines(lines) : print(lines);
}

/// For plain text, with -c, -n, -o, -v or -x. The input is made up, so finding nothing says
/// nothing.
Output grep(const Call& call) {
  std::string flags;
  auto words = call.arguments;
  for (; !words.empty() && is_flags(words[0], "cnovx"); words = words.subspan(1)) flags += words[0];
  if (words.size() != 1 || !is_literal(words[0]) || words[0].starts_with('-')) return std::nullopt;
  const std::string& text = words[0];
  call.budget.spend(std::ssize(call.input) * std::ssize(text), call.line);
  Lines found;
  int number = 0;
  for (const std::string& line : call.lines()) {
    const std::string prefix = has(flags, 'n') ? fmt::format("{}:", ++number) : "";
    size_t at = has(flags, 'x') && line != text ? std::string::npos : line.find(text);
    if ((at == std::string::npos) != has(flags, 'v')) continue;
    const bool parts = has(flags, 'o') && !has(flags, 'c');
    if (!parts) found.push_back(prefix + line);
    for (; parts && at != std::string::npos; at = line.find(text, at + text.size())) {
      found.push_back(prefix + text);
    }
  }
  if (found.empty() && text != ",") return std::nullopt;
  return has(flags, 'c') ? fmt::format("{}\n", found.size()) : print(found);
}

Output concatenate(const Call& call) {
  return call.arguments.empty() ? Output(call.input) : std::nullopt;
}

/// paste -sd,
Output paste(const Call& call) {
  const auto separator = call.option("-sd") ? call.option("-sd") : call.option("-d");
  if (!call.option("-s") || !separator || separator->size() != 1) return std::nullopt;
  return fmt::format("{}\n", fmt::join(call.lines(), *separator));
}

Output xargs(const Call& call) {
  if (!call.arguments.empty()) return std::nullopt;
  return fmt::format("{}\n", fmt::join(fields_of(call.input, std::nullopt), " "));
}

/// jq length, of a list of numbers.
Output jq(const Call& call) {
  const bool inline_list = call.arguments.size() == 2 && call.arguments[0] == "-n";
  if (call.arguments.size() != 1 && !inline_list) return std::nullopt;
  const auto stages = split(call.arguments.back(), '|');
  const std::string_view list = lockstep::internal::trim(inline_list ? stages.front() : call.input);
  if (doubt(list)) return unknown("jq", list);
  if (stages.size() != call.arguments.size() ||
      lockstep::internal::trim(stages.back()) != "length" || !list.starts_with('[') ||
      list.find_first_not_of("0123456789, ", 1) != list.size() - 1) {
    return std::nullopt;
  }
  return fmt::format("{}\n", list == "[]" ? 0 : split(list, ',').size());
}

Output calculate(const Call& call) {
  if (!call.arguments.empty() ||
      call.input.find_first_not_of("0123456789+-*/%() \n") != std::string::npos) {
    return std::nullopt;
  }
  Scope none;
  return evaluate_arithmetic(call.input, none) + "\n";
}

Output part_of_path(const Call& call, bool folder) {
  if (call.arguments.size() != 1 || doubt(call.arguments[0]) || call.arguments[0].ends_with('/')) {
    return std::nullopt;
  }
  const std::string& path = call.arguments[0];
  const size_t slash = path.rfind('/');
  if (!folder) return path.substr(slash + 1) + "\n";
  return slash == std::string::npos ? ".\n" : path.substr(0, std::max<size_t>(slash, 1)) + "\n";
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

struct Filter {
  Output (*run)(const Call&);
  bool reads_input;
};

const Filter* find_filter(std::string_view name) {
  static const std::map<std::string, Filter, std::less<>> kFilters = {
      {"basename", {[](const Call& call) { return part_of_path(call, false); }, false}},
      {"dirname", {[](const Call& call) { return part_of_path(call, true); }, false}},
      {"bc", {calculate, true}},
      {"cat", {concatenate, true}},
      {"grep", {grep, true}},
      {"jq", {jq, true}},
      {"paste", {paste, true}},
      {"uniq", {uniq, true}},
      {"xargs", {xargs, true}},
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
  const auto found = kFilters.find(name);
  return found == kFilters.end() ? nullptr : &found->second;
}

}  // namespace

std::optional<std::string> run_filter(std::span<const std::string> words, const std::string& input,
                                      Budget& budget, int line) {
  const Filter* filter = find_filter(words.front());
  if (filter == nullptr) return std::nullopt;
  if (filter->reads_input) {
    budget.spend(4 * std::ssize(input) + 40 * std::ranges::count(input, '\n'), line);
    const std::string& name = words.front();
    const bool minds_marks = name == "jq" || (name == "cat" && words.size() == 1);
    if (!minds_marks && (doubt(input) || is_host_list(input))) return unknown(name, input);
  }
  return filter->run({words.subspan(1), input, budget, line}).value_or(unknown(words.front()));
}

bool is_host_list(std::string_view text) {
  const size_t open = text.find('[');
  return open > 0 && open != std::string_view::npos &&
         text.find_first_not_of("0123456789,-", open + 1) == text.find(']') && has(text, ']');
}

bool reads_input(std::string_view name) {
  const Filter* filter = find_filter(name);
  return filter != nullptr && filter->reads_input;
}

std::string with_escapes(std::string_view text) {
  std::string result;
  for (size_t i = 0; i < text.size(); ++i) {
    const bool escape = text[i] == '\\' && i + 1 < text.size() && has("nt'\\", text[i + 1]);
    const char c = text[escape ? ++i : i];
    result += escape && c == 'n' ? '\n' : escape && c == 't' ? '\t' : c;
  }
  return result;
}

}  // namespace lockstep::test::launchers
