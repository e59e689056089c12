#include "lockstep/job_files/internal/shell/syntax.h"

#include <algorithm>
#include <cctype>
#include <initializer_list>
#include <utility>

#include "lockstep/framework/internal/text.h"
#include "lockstep/job_files/internal/refusal.h"
#include "lockstep/job_files/internal/unknown.h"

namespace lockstep::test::launchers {
namespace {

using Kind = Statement::Kind;
constexpr int kMaxCommands = 200'000;
constexpr size_t kNone = std::string_view::npos;

void check_depth(int depth, int line) {
  if (depth > kMaxNesting)
    cannot_tell(line, "The script nests more than {} levels deep.", kMaxNesting);
}

/// Where the delimiter ends that closes the here-document whose "<<" is at `at`, if any does.
size_t end_of_document(std::string_view text, size_t at) {
  at = std::min(text.find_first_not_of("-\\'\" ", at + 2), text.size());
  const std::string_view delimiter = text.substr(at, name_length(text.substr(at)));
  while (!delimiter.empty() && (at = text.find('\n', at)) != kNone) {
    at = std::min(text.find_first_not_of('\t', at + 1), text.size());
    const std::string_view line = text.substr(at, text.find_first_of(")\n", at) - at);
    if (line == delimiter) return at + line.size();
  }
  return kNone;
}

/// Whether a command starts with `keyword` at `at`, which is not the start of the text.
bool starts_command(std::string_view text, size_t at, std::string_view keyword) {
  if (!text.substr(at).starts_with(keyword)) return false;
  const char before = text[text.find_last_not_of(" \t", at - 1)];
  return std::string_view("(;\n").find(before) != kNone &&
         name_length(text.substr(at)) == keyword.size();
}

size_t skip(std::string_view text, size_t at, int line, int depth) {
  if (std::isalnum(static_cast<unsigned char>(text[at])) != 0) return at + 1;
  check_depth(depth, line);
  if (const size_t mark = mark_length(text.substr(at))) return at + mark;
  if (text[at] == '\\') return std::min(at + 2, text.size());
  if (text.substr(at).starts_with("$'")) {
    for (size_t i = at + 2; i < text.size(); i += text[i] == '\\' ? 2 : 1) {
      if (text[i] == '\'') return i + 1;
    }
  }
  const bool dollar = text.substr(at).starts_with("$(") || text.substr(at).starts_with("${");
  const char open = text[at + (dollar ? 1 : 0)];
  if (!dollar && std::string_view("'\"`(").find(open) == kNone) return at + 1;

  const char close = open == '(' ? ')' : open == '{' ? '}' : open;
  const bool runs_commands = dollar && open == '(' && !text.substr(at).starts_with("$((");
  int open_cases = 0;  // Their patterns end in a parenthesis that closes nothing.
  for (size_t i = at + (dollar ? 2 : 1); i < text.size();) {
    const char c = text[i];
    if (c == close && open_cases == 0) return i + 1;
    if (runs_commands && starts_command(text, i, "case") && text.substr(i).starts_with("case "))
      ++open_cases;
    if (open_cases > 0 && starts_command(text, i, "esac")) --open_cases;
    if (open == '(' && c == '#' && std::isspace(static_cast<unsigned char>(text[i - 1])) != 0) {
      i = text.find('\n', i);
      continue;
    }
    if (runs_commands && text.substr(i).starts_with("<<")) {
      i = text.substr(i).starts_with("<<<") ? i + 3 : end_of_document(text, i);
      continue;
    }
    const bool literal =
        open == '\'' || (open == '`' && c != '\\') ||
        (open == '"' && (c == '\'' || c == '(' || text.substr(i).starts_with("$'"))) ||
        (open == '{' && c == '(');
    i = literal ? i + std::max<size_t>(mark_length(text.substr(i)), 1)
                : skip(text, i, line, depth + 1);
  }
  // Inside a substitution, these have rules of their own.
  if (text.find("<<", at) != kNone && (open == '(' || depth > 0)) {
    cannot_tell(line, "A here-document inside a substitution cannot be followed here.");
  }
  refuse(line, "The shell finds a {} that is never closed. Close it.", open);
}

Statement node(Kind kind, int line, Statement first) {
  Statement statement{.kind = kind, .line = line};
  statement.children.push_back(std::move(first));
  return statement;
}

class Parser {
 public:
  Parser(std::string_view text, int line) : text_(text), line_(line) {}

  Statement script() {
    Statement all{.kind = Kind::kSequence, .line = line_};
    try {
      extend(all);
      if (at_ < text_.size()) unexpected();
    } catch (const Refusal& refusal) {
      all.children.push_back(
          {.kind = Kind::kError, .line = line_, .error = std::make_shared<Refusal>(refusal)});
    }
    return all;
  }

 private:
  static bool is_delimiter(char c) {
    return c == ' ' || c == '\t' || c == '\n' || c == ';' || c == '&' || c == '|' || c == '<' ||
           c == '>' || c == '(' || c == ')';
  }

  std::string_view rest() const { return text_.substr(at_); }

  void advance_to(size_t end) {
    end = std::min(end, text_.size());
    line_ += static_cast<int>(std::count(text_.begin() + at_, text_.begin() + end, '\n'));
    at_ = end;
  }

  void skip_blanks() {
    while (true) {
      if (rest().starts_with(' ') || rest().starts_with('\t')) {
        ++at_;
      } else if (rest().starts_with("\\\n")) {
        advance_to(at_ + 2);
      } else if (rest().starts_with('#')) {
        advance_to(text_.find('\n', at_));
      } else {
        return;
      }
    }
  }

  bool take(std::string_view symbol) {
    skip_blanks();
    if (!rest().starts_with(symbol)) return false;
    advance_to(at_ + symbol.size());
    return true;
  }

  void skip_newlines() {
    while (take("\n")) {
      for (const auto& [delimiter, strips_tabs, document] : std::exchange(here_documents_, {})) {
        document->line = line_;
        while (at_ < text_.size()) {
          std::string_view line = rest().substr(0, rest().find('\n'));
          advance_to(at_ + line.size() + 1);
          if (lockstep::internal::trim(line) == delimiter) break;
          while (strips_tabs && line.starts_with('\t')) line.remove_prefix(1);
          (document->text += line) += '\n';
        }
      }
    }
  }

  bool at_keyword(std::initializer_list<std::string_view> keywords) {
    skip_blanks();
    const std::string_view text = rest();
    return std::ranges::any_of(keywords, [&](std::string_view keyword) {
      return text.starts_with(keyword.front()) && text.starts_with(keyword) &&
             (text.size() == keyword.size() || is_delimiter(text[keyword.size()]));
    });
  }

  bool take_keyword(std::string_view keyword) { return at_keyword({keyword}) && take(keyword); }

  [[noreturn]] void unexpected() {
    const bool stray = at_closing_keyword();
    const std::string_view found = rest().substr(0, std::min<size_t>(rest().find('\n'), 40));
    const std::string place =
        found.empty() ? "the end of the line" : fmt::format("\"{}\"", shown(found));
    if (stray && lockstep::internal::trim(rest()) == lockstep::internal::trim(found) &&
        depth_ == 0) {
      cannot_tell(
          line_, "The shell finds a syntax error at {}, but only when all else has run. Remove it.",
          place);
    }
    if (stray) refuse(line_, "The shell finds a syntax error at {}.", place);
    cannot_tell(
        line_,
        "At {} is a syntax error, or syntax that is not followed here. `bash -n` says which.",
        place);
  }

  bool at_closing_keyword() {
    return at_keyword({"then", "elif", "else", "fi", "do", "done", "esac", "}"});
  }

  void expect(std::string_view keyword, int opened_on) {
    skip_newlines();
    if (keyword == ")" ? take(keyword) : take_keyword(keyword)) return;
    if (at_ < text_.size() && !at_closing_keyword()) unexpected();
    refuse(opened_on, "The shell finds no \"{}\" for the block that starts here. Add it.", keyword);
  }

  std::optional<Word> word() {
    skip_blanks();
    size_t end = at_;
    while (end < text_.size()) {
      const char c = text_[end];
      const bool substitutes = (c == '<' || c == '>') && text_.substr(end + 1).starts_with('(');
      const bool opens =
          c == '(' && end > at_ && std::string_view("=<>@?*+").find(text_[end - 1]) != kNone;
      if (!opens && !substitutes && is_delimiter(c)) break;
      end = skip(text_, end, line_, 0);
    }
    if (end == at_) return std::nullopt;
    Word result{std::string(text_.substr(at_, end - at_)), line_};
    advance_to(end);
    return result;
  }

  Word required_word() {
    auto found = word();
    if (!found) unexpected();
    return std::move(*found);
  }

  bool redirection(Statement& statement) {
    skip_blanks();
    const size_t digits = std::min(rest().find_first_not_of("0123456789"), rest().size());
    const std::string_view symbols = rest().substr(digits);
    if (!symbols.starts_with('<') && !symbols.starts_with('>') && !symbols.starts_with('&'))
      return false;
    if (symbols.starts_with("<(") || symbols.starts_with(">(")) return false;
    for (const std::string_view symbol :
         {"<<<", "<<-", "<<", "&>>", "&>", ">>", ">&", "<&", ">|", "<", ">"}) {
      if (!symbols.starts_with(symbol)) continue;
      const bool standard = digits == 0 || rest().starts_with('1');
      advance_to(at_ + digits + symbol.size());
      std::string target = required_word().text;
      if (symbol == "<" && target.starts_with("<(")) {
        statement.here_string = "$" + target.substr(1);
      } else if (symbol == "<<<") {
        statement.here_string = std::move(target);
      } else if (symbol.starts_with("<<")) {
        const auto document = std::make_shared<HereDocument>();
        document->expands =
            std::erase_if(target, [](char c) { return c == '"' || c == '\'' || c == '\\'; }) == 0;
        statement.here_document = document;
        here_documents_.push_back({std::move(target), symbol == "<<-", document});
      } else if (symbol.starts_with('<')) {
        statement.input_file = std::move(target);
      } else if (standard) {
        statement.output_file = symbol == ">&" ? "" : std::move(target);
        statement.appends = symbol.ends_with(">>");
      }
      return true;
    }
    return false;
  }

  Statement sequence() {
    Statement all{.kind = Kind::kSequence, .line = line_};
    extend(all);
    return all;
  }

  bool at_end_of_arm() const { return rest().starts_with(";;") || rest().starts_with(";&"); }

  void extend(Statement& all) {
    check_depth(++depth_, line_);
    while (true) {
      skip_newlines();
      if (at_ == text_.size() || rest().starts_with(')') || at_end_of_arm() ||
          at_closing_keyword()) {
        break;
      }
      Statement next = and_or();
      if (take("&")) {
        next = node(Kind::kBackground, line_, std::move(next));
      } else if (!at_end_of_arm()) {
        take(";");
      }
      all.children.push_back(std::move(next));
    }
    --depth_;
  }

  Statement and_or() {
    Statement left = pipeline();
    for (int links = 0;; ++links) {
      const bool is_and = take("&&");
      if (!is_and && !take("||")) return left;
      check_depth(links, line_);
      skip_newlines();
      left = node(is_and ? Kind::kAnd : Kind::kOr, line_, std::move(left));
      left.children.push_back(pipeline());
    }
  }

  Statement pipeline() {
    if (take_keyword("time")) take("-p");
    const bool negated = take_keyword("!");
    Statement first = command();
    if (skip_blanks(), !negated && !rest().starts_with('|')) return first;
    const int line = first.line;
    Statement all = node(Kind::kPipeline, line, std::move(first));
    while (skip_blanks(), !rest().starts_with("||") && (take("|&") || take("|"))) {
      skip_newlines();
      all.children.push_back(command());
    }
    Statement result = all.children.size() == 1 ? std::move(all.children.front()) : std::move(all);
    return negated ? node(Kind::kNot, line_, std::move(result)) : std::move(result);
  }

  Statement command() {
    check_depth(++depth_, line_);
    if (++commands_ > kMaxCommands)
      cannot_tell(line_, "The script has more than {} commands.", kMaxCommands);
    skip_blanks();
    Statement statement = compound_or_simple(line_);
    while (redirection(statement)) {
    }
    --depth_;
    return statement;
  }

  Statement compound_or_simple(int line) {
    if (rest().starts_with("((")) return arithmetic(double_parentheses(), line);
    if (take("(")) return node(Kind::kSubshell, line, block(")", line));
    if (take_keyword("{")) return block("}", line);
    if (take_keyword("if")) return conditional(line);
    if (take_keyword("for")) return for_loop(line);
    if (take_keyword("case")) return case_of(line);
    if (take_keyword("while")) return loop(sequence(), line);
    if (take_keyword("until")) return loop(node(Kind::kNot, line, sequence()), line);
    if (take_keyword("function")) return function(required_word());
    if (at_keyword({"[["})) return double_brackets(line);

    Statement simple{.kind = Kind::kCommand, .line = line};
    const size_t start = at_;
    while (true) {
      if (redirection(simple)) continue;
      auto next = word();
      if (!next) break;
      simple.words.push_back(std::move(*next));
    }
    if (simple.words.size() == 1 && rest().starts_with('(')) return function(simple.words.front());
    if (at_ == start || rest().starts_with('(')) unexpected();
    return simple;
  }

  Statement block(std::string_view close, int line) {
    Statement body = sequence();
    expect(close, line);
    return body;
  }

  std::string_view double_parentheses() {
    const std::string_view text = rest().substr(0, skip(rest(), 0, line_, 0));
    if (!text.ends_with("))")) unexpected();
    advance_to(at_ + text.size());
    return text.substr(2, text.size() - 4);
  }

  static Statement arithmetic(std::string_view text, int line) {
    return {.kind = Kind::kArithmetic, .line = line, .words = {{std::string(text), line}}};
  }

  /// Inside [[ ]], operators are words like any other.
  Statement double_brackets(int line) {
    Statement test{.kind = Kind::kCommand, .line = line};
    while (test.words.empty() || test.words.back().text != "]]") {
      skip_newlines();
      if (at_ == text_.size()) expect("]]", line);
      auto next = word();
      if (!next) {
        const size_t length = rest().starts_with("&&") || rest().starts_with("||") ? 2 : 1;
        next = Word{std::string(rest().substr(0, length)), line_};
        advance_to(at_ + length);
      }
      test.words.push_back(std::move(*next));
    }
    return test;
  }

  Statement conditional(int line) {
    check_depth(++depth_, line_);
    Statement statement = node(Kind::kIf, line, block("then", line));
    statement.children.push_back(sequence());
    if (take_keyword("elif")) {
      statement.children.push_back(conditional(line));
    } else {
      statement.children.push_back(take_keyword("else") ? sequence() : Statement{});
      expect("fi", line);
    }
    --depth_;
    return statement;
  }

  Statement loop_body(int line) {
    take(";");
    expect("do", line);
    return block("done", line);
  }

  Statement loop(Statement condition, int line) {
    Statement statement = node(Kind::kWhile, line, std::move(condition));
    statement.children.push_back(loop_body(line));
    return statement;
  }

  Statement for_loop(int line) {
    skip_blanks();
    if (rest().starts_with("((")) {
      const auto parts = lockstep::internal::split(double_parentheses(), ';');
      if (parts.size() != 3) unexpected();
      Statement all = node(Kind::kSequence, line, arithmetic(parts[0], line));
      all.children.push_back(loop(arithmetic(parts[1], line), line));
      all.children.back().children.push_back(arithmetic(parts[2], line));
      return all;
    }
    Statement statement{.kind = Kind::kFor, .line = line, .words = {required_word()}};
    if (take_keyword("in")) {
      while (auto item = word()) statement.words.push_back(std::move(*item));
    } else {
      statement.words.push_back({"\"$@\"", line});
    }
    statement.children.push_back(loop_body(line));
    return statement;
  }

  Statement case_of(int line) {
    Statement statement{.kind = Kind::kCase, .line = line, .words = {required_word()}};
    expect("in", line);
    while (skip_newlines(), at_ < text_.size() && !at_keyword({"esac"})) {
      Words patterns;
      take("(");
      do {
        patterns.push_back(required_word());
      } while (take("|"));
      expect(")", line);
      statement.children.push_back(sequence());
      statement.children.back().words = std::move(patterns);
      if (!take(";;&") && !take(";;")) take(";&");
    }
    expect("esac", line);
    return statement;
  }

  Statement function(const Word& name) {
    if (take("(") && !take(")")) unexpected();
    skip_newlines();
    Statement statement = node(Kind::kFunction, name.line, command());
    statement.words = {name};
    return statement;
  }

  std::string_view text_;
  size_t at_ = 0;
  int line_;
  int depth_ = 0;
  int commands_ = 0;
  struct Awaited {
    std::string delimiter;
    bool strips_tabs;
    std::shared_ptr<HereDocument> document;
  };
  std::vector<Awaited> here_documents_;  ///< Until the line ends.
};

}  // namespace

Statement parse_script(std::string_view text, int first_line) {
  return Parser(text, first_line).script();
}

size_t end_of_construct(std::string_view text, size_t at, int line) {
  return skip(text, at, line, 0);
}

bool is_shell_script(std::string_view text) {
  if (text.find("\r\n") != kNone) return false;
  if (!text.starts_with("#!")) return true;
  const std::string_view line = text.substr(0, text.find('\n'));
  return line.find("sh") != kNone && line.find("csh") == kNone && line.find("fish") == kNone &&
         line.find("python") == kNone;
}

size_t name_length(std::string_view text) {
  size_t length = 0;
  for (; length < text.size(); ++length) {
    const auto c = static_cast<unsigned char>(text[length]);
    if (c != '_' && (length == 0 ? std::isalpha(c) : std::isalnum(c)) == 0) break;
  }
  return length;
}

}  // namespace lockstep::test::launchers
