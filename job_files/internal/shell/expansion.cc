#include "lockstep/job_files/internal/shell/expansion.h"

#include <fnmatch.h>

#include <algorithm>

#include <fmt/ranges.h>

#include "lockstep/framework/internal/text.h"
#include "lockstep/job_files/internal/shell/arithmetic.h"
#include "lockstep/job_files/internal/shell/filters.h"

namespace lockstep::test::launchers {
namespace {

using lockstep::internal::parse_integer;
constexpr size_t kNotFound = std::string_view::npos;

/// The longest value in which a pattern is sought, since the search is cubic.
constexpr size_t kMaxSearched = 512;

std::string joined(const std::vector<std::string>& items) {
  return fmt::format("{}", fmt::join(items, " "));
}

/// ${v#p}, ${v##p}, ${v%p} and ${v%%p}.
std::string strip(const std::string& value, const std::string& pattern, bool prefix, bool longest) {
  for (size_t i = 0; i <= value.size(); ++i) {
    const size_t length = longest ? value.size() - i : i;
    const size_t kept = value.size() - length;
    if (matches(pattern, value.substr(prefix ? 0 : kept, length))) {
      return value.substr(prefix ? length : 0, kept);
    }
  }
  return value;
}

/// ${v/p/r} and ${v//p/r}.
std::string replace(const std::string& value, const std::string& pattern, const std::string& by,
                    bool all) {
  std::string result;
  for (size_t at = 0; at < value.size();) {
    size_t length = value.size() - at;
    while (length > 0 && !matches(pattern, value.substr(at, length))) --length;
    result += length > 0 ? by : value.substr(at, 1);
    at += std::max<size_t>(length, 1);
    if (length > 0 && !all) return result + value.substr(at);
  }
  return result;
}

/// {0..3}
std::optional<std::pair<int, int>> brace_range(std::string_view word) {
  const size_t dots = word.find("..");
  if (!word.starts_with('{') || !word.ends_with('}') || dots == kNotFound) return std::nullopt;
  const auto first = parse_integer(word.substr(1, dots - 1));
  const auto last = parse_integer(word.substr(dots + 2, word.size() - dots - 3));
  if (!first || !last || *first > *last) return std::nullopt;
  return std::pair(*first, *last);
}

}  // namespace

class Expander::Fields {
 public:
  /// Without separators nothing is split.
  explicit Fields(std::string_view separators = "") : separators_(separators) {}

  void add(std::string_view text) {
    if (!open_) words_.emplace_back();
    open_ = true;
    words_.back() += text;
  }

  /// What a substitution gave. Outside quotes, a separator in it ends a word.
  void add_result(std::string_view text, bool quoted) {
    if (quoted || separators_.empty()) return add(text);
    while (!text.empty()) {
      const size_t length = std::max<size_t>(mark_length(text), 1);
      if (separators_.find(text.front()) != kNotFound) {
        open_ = false;
      } else {
        add(text.substr(0, length));
      }
      text.remove_prefix(length);
    }
  }

  void add_items(const std::vector<std::string>& items, bool quoted) {
    for (size_t i = 0; i < items.size(); ++i) {
      if (i > 0) open_ = false;
      add_result(items[i], quoted);
    }
  }

  std::vector<std::string> take() { return std::move(words_); }

 private:
  std::string separators_;
  bool open_ = false;
  std::vector<std::string> words_;
};

std::string_view Expander::separators() const {
  const auto& items = scope_.items("IFS");
  return items.empty() || doubt(items.front()) ? " \t\n"
                                               : std::string_view(items.front()).substr(0, 16);
}

std::vector<std::string> Expander::fields(std::string_view word) {
  if (const auto range = brace_range(word)) {
    budget_.spend(100 * (int64_t{range->second} - range->first), line_);
    std::vector<std::string> numbers;
    for (int64_t i = range->first; i <= range->second; ++i) numbers.push_back(std::to_string(i));
    return numbers;
  }
  Fields fields(separators());
  expand(word, /*quoted=*/false, fields);
  auto words = fields.take();
  budget_.spend(30 * std::ssize(words), line_);
  return words;
}

std::string Expander::text(std::string_view word) {
  Fields fields;
  expand(word, /*quoted=*/false, fields);
  return joined(fields.take());
}

std::string Expander::document(std::string_view body) {
  budget_.spend(4 * std::ssize(body), line_);
  Fields fields;
  for (size_t at = 0, end = 0; at < body.size(); at = end) {
    const std::string_view rest = body.substr(at);
    if (rest.starts_with('$')) {
      end = expand_dollar(body, at, /*quoted=*/true, fields);
    } else if (rest.starts_with('`') && rest.find('`', 1) != kNotFound) {
      end = at + rest.find('`', 1) + 1;
      fields.add(output_of(rest.substr(1, end - at - 2)));
    } else if (rest.starts_with("\\$") || rest.starts_with("\\`") || rest.starts_with("\\\\")) {
      end = at + 2;
      fields.add(rest.substr(1, 1));
    } else {
      end = at + std::max<size_t>(mark_length(rest), 1);
      fields.add(rest.substr(0, end - at));
    }
  }
  return joined(fields.take());
}

std::string Expander::arithmetic(std::string_view expression) {
  const std::string expanded = text(expression);
  if (expanded.find("RANDOM") != kNotFound) scope_.set("RANDOM", look_up("RANDOM"));
  return evaluate_arithmetic(expanded, scope_);
}

void Expander::expand(std::string_view word, bool quoted, Fields& fields) {
  const Budget::Nested nested(budget_, line_);
  budget_.spend(std::ssize(word), line_);
  for (size_t at = 0, end = 0; at < word.size(); at = end) {
    const char c = word[at];
    if (c == '$') {
      end = expand_dollar(word, at, quoted, fields);
      continue;
    }
    end = c == '(' || (quoted && c == '\'') ? at + 1 : end_of_construct(word, at, line_);
    const std::string_view piece = word.substr(at, end - at);
    if (c == '\\' && piece.size() == 2) {
      const bool escapes = !quoted || std::string_view("$`\"\\").find(piece[1]) != kNotFound;
      if (piece[1] != '\n') fields.add(escapes ? piece.substr(1) : piece);
    } else if (c == '"') {
      if (piece.size() == 2) fields.add("");
      expand(piece.substr(1, piece.size() - 2), /*quoted=*/true, fields);
    } else if (c == '`') {
      fields.add_result(output_of(piece.substr(1, piece.size() - 2)), quoted);
    } else {
      fields.add(c == '\'' && !quoted ? piece.substr(1, piece.size() - 2) : piece);
    }
  }
}

size_t Expander::expand_dollar(std::string_view word, size_t at, bool quoted, Fields& fields) {
  const std::string_view rest = word.substr(at + 1);
  size_t end = at + 1;
  std::vector<std::string> items;
  if (rest.starts_with('(') || rest.starts_with('{')) {
    end = end_of_construct(word, at, line_);
    const std::string_view inside = word.substr(at + 2, end - at - 3);
    if (rest.starts_with('{')) {
      items = parameter(inside);
    } else {
      items = {inside.starts_with('(') && inside.ends_with(')') ? arithmetic(inside)
                                                                : output_of(inside)};
    }
  } else if (const size_t length = name_length(rest)) {
    end += length;
    items = parameter(rest.substr(0, length));
  } else if (!rest.empty() && std::string_view("0123456789@*#?$!").find(rest[0]) != kNotFound) {
    ++end;
    items = parameter(rest.substr(0, 1));
  } else if (!quoted && rest.starts_with('\'')) {
    end = std::max(end_of_construct(word, at, line_), at + 3);
    fields.add(with_escapes(word.substr(at + 2, end - at - 3)));
  } else {
    items = {"$"};
  }
  for (const auto& item : items) budget_.spend(30 + std::ssize(item), line_);
  fields.add_items(items, quoted);
  return end;
}

std::string Expander::output_of(std::string_view script) {
  std::string output = substitute_(script, line_);
  output.erase(output.find_last_not_of('\n') + 1);
  return has_unknown(output) ? unknown(fmt::format("$({})", script), output) : output;
}

std::vector<std::string> Expander::look_up(std::string_view name) {
  if (name == "@" || name == "*") return scope_.arguments;
  if (name == "#") return {std::to_string(scope_.arguments.size())};
  if (name == "RANDOM" || name == "$") return {std::to_string(budget_.arbitrary_number())};
  if (name == "0") return {scope_.script};
  if (name == "?" || name == "!") return {unknown(fmt::format("${}", name))};
  const auto position = parse_integer<size_t>(name);
  if (!position) return scope_.items(name);
  if (*position == 0 || *position > scope_.arguments.size()) return {};
  return {scope_.arguments[*position - 1]};
}

std::vector<std::string> Expander::parameter(std::string_view inside) {
  const std::string origin = fmt::format("${{{}}}", inside);
  const bool measures = inside.size() > 1 && inside.starts_with('#');
  const bool indexes = inside.starts_with('!') && inside.ends_with("[@]");
  if (measures || indexes) inside.remove_prefix(1);
  const std::string name(inside.substr(0, std::max<size_t>(name_length(inside), 1)));
  std::string_view operation = inside.substr(name.size());

  std::vector<std::string> items = look_up(name);
  budget_.spend(30 * std::ssize(items), line_);
  const bool in_doubt = std::ranges::any_of(items, has_unknown);
  bool all = name == "@" || name == "*";
  const bool as_one = name == "*" || operation == "[*]";
  if (const size_t close = operation.find(']'); operation.starts_with('[') && close != kNotFound) {
    const std::string_view subscript = operation.substr(1, close - 1);
    operation.remove_prefix(close + 1);
    all = subscript == "@" || subscript == "*";
    if (!all) {
      auto index = parse_integer(arithmetic(subscript));
      if (!index || in_doubt) return {in_doubt ? joined(items) : unknown(origin)};
      if (*index < 0) *index += static_cast<int>(items.size());
      items = *index >= 0 && *index < std::ssize(items) ? std::vector{items[*index]}
                                                        : std::vector<std::string>{};
    }
  }
  if (!all && !items.empty()) items.resize(1);
  const std::string value = joined(items);

  if (measures || indexes) {
    if (in_doubt || (all && is_mark(value))) return {unknown(origin, value)};
    if (measures) return {std::to_string(all ? items.size() : with_unset_as_empty(value).size())};
    for (size_t i = 0; i < items.size(); ++i) items[i] = std::to_string(i);
  }
  if (operation.empty() && as_one && !measures) {
    return {fmt::format("{}", fmt::join(items, separators().substr(0, 1)))};
  }
  if (operation.empty()) return all || !items.empty() ? items : std::vector{unset(name)};

  const bool colon = operation.starts_with(':');
  const std::string_view test = operation.substr(colon ? 1 : 0);
  if (!test.empty() && std::string_view("-=+?").find(test.front()) != kNotFound) {
    const bool is_set = colon ? !with_unset_as_empty(value).empty() : !items.empty();
    if (test.front() == '+') return {is_set ? text(test.substr(1)) : ""};
    if (is_set) return items;
    if (test.front() == '?') return {unset(name)};
    items = {text(test.substr(1))};
    items.front() = held_by(items.front(), name);
    if (test.front() == '=') scope_.set(name, items);
    return items;
  }
  if (items.empty()) return all ? items : std::vector{unset(name)};
  if (all && (!colon || in_doubt)) return {unknown(origin)};
  if (all && name_length(name) == 0) items.insert(items.begin(), scope_.script);
  if (all) {
    const auto part = slice(operation.substr(1), std::ssize(items));
    if (!part) return {unknown(origin)};
    return {items.begin() + part->first, items.begin() + part->second};
  }
  if (!doubt(value) && !is_host_list(value)) return {edit(value, operation, origin)};
  return {is_mark(value) ? value : unknown(origin, value)};
}

std::optional<std::pair<int64_t, int64_t>> Expander::slice(std::string_view bounds, int64_t size) {
  const auto parts = lockstep::internal::split(bounds, ':');
  const auto offset = parse_integer(arithmetic(parts.front()));
  const auto length =
      parts.size() > 1 ? parse_integer(arithmetic(parts[1])) : static_cast<int>(size);
  if (!offset || !length) return std::nullopt;
  const int64_t first = *offset < 0 ? size + *offset : *offset;
  const int64_t end = std::min(size, (*length < 0 ? size : first) + *length);
  return first < 0 || first > end ? std::pair<int64_t, int64_t>() : std::pair(first, end);
}

std::string Expander::edit(const std::string& value, std::string_view operation,
                           std::string_view origin) {
  const char kind = operation.front();
  if (kind == ':') {
    const auto part = slice(operation.substr(1), std::ssize(value));
    return part ? std::string(value.begin() + part->first, value.begin() + part->second)
                : unknown(origin);
  }
  if (operation == ",,") return lockstep::internal::lower_case(value);
  if (value.size() > kMaxSearched || std::string_view("#%/").find(kind) == kNotFound)
    return unknown(origin);

  const bool doubled = operation.size() > 1 && operation[1] == kind;
  operation.remove_prefix(doubled ? 2 : 1);
  const size_t slash = kind == '/' ? operation.find('/') : kNotFound;
  const std::string pattern = text(operation.substr(0, slash));
  if (doubt(pattern) || pattern.size() > kMaxSearched) return unknown(origin);
  const int64_t searches = std::ssize(value) * (kind == '/' ? std::ssize(value) : 1);
  budget_.spend(searches * (10 + std::ssize(pattern)), line_);
  if (kind != '/') return strip(value, pattern, kind == '#', doubled);
  const std::string by = slash == kNotFound ? "" : text(operation.substr(slash + 1));
  budget_.spend(std::ssize(by) * std::ssize(value), line_);
  return replace(value, pattern, by, doubled);
}

bool matches(const std::string& pattern, const std::string& text) {
  return fnmatch(pattern.c_str(), text.c_str(), 0) == 0;
}

}  // namespace lockstep::test::launchers
