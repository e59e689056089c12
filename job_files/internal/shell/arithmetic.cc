#include "lockstep/job_files/internal/shell/arithmetic.h"

#include <algorithm>
#include <array>
#include <optional>

#include "lockstep/framework/internal/text.h"

namespace lockstep::test::launchers {
namespace {

using lockstep::internal::parse_integer;
using lockstep::internal::trim;

/// Nothing where it cannot be known.
using Number = std::optional<int64_t>;

struct Operator {
  std::string_view symbol;
  int precedence;
};

// A symbol comes before any that is its prefix.
constexpr auto kOperators = std::to_array<Operator>({{"||", 1},
                                                     {"&&", 2},
                                                     {"==", 3},
                                                     {"!=", 3},
                                                     {"<=", 4},
                                                     {">=", 4},
                                                     {"<", 4},
                                                     {">", 4},
                                                     {"+", 5},
                                                     {"-", 5},
                                                     {"**", 7},
                                                     {"*", 6},
                                                     {"/", 6},
                                                     {"%", 6}});

Number apply(std::string_view symbol, Number left, Number right) {
  if (!left || !right) return std::nullopt;
  const int64_t a = *left;
  const int64_t b = *right;
  int64_t result = 1;
  if (symbol == "+") return __builtin_add_overflow(a, b, &result) ? Number() : result;
  if (symbol == "-") return __builtin_sub_overflow(a, b, &result) ? Number() : result;
  if (symbol == "*") return __builtin_mul_overflow(a, b, &result) ? Number() : result;
  if (symbol == "/") return b == 0 ? Number() : b == -1 ? apply("-", 0, a) : a / b;
  if (symbol == "%") return b == 0 ? Number() : b == -1 ? 0 : a % b;
  if (symbol == "**") {
    Number power = b >= 0 && b < 64 ? Number(1) : Number();
    for (int64_t i = 0; power && i < b; ++i) power = apply("*", power, a);
    return power;
  }
  if (symbol == "||") return a != 0 || b != 0;
  if (symbol == "&&") return a != 0 && b != 0;
  if (symbol == "!=") return a != b;
  return (a == b && symbol.ends_with('=')) || (a < b && symbol.starts_with('<')) ||
         (a > b && symbol.starts_with('>'));
}

/// Decimal, 0x1f, 017 or BASE#DIGITS.
Number literal(std::string_view text) {
  if (const size_t hash = text.find('#'); hash != std::string_view::npos) {
    const int base = parse_integer(text.substr(0, hash)).value_or(0);
    return base >= 2 && base <= 36 ? parse_integer<int64_t>(text.substr(hash + 1), base) : Number();
  }
  if (text.starts_with("0x")) return parse_integer<int64_t>(text.substr(2), 16);
  return parse_integer<int64_t>(text, text.starts_with('0') ? 8 : 10);
}

class Evaluator {
 public:
  Evaluator(std::string_view text, Scope& scope) : whole_(text), rest_(text), scope_(scope) {}

  std::string result() {
    Number value = trim(rest_).empty() ? 0 : expression(0);
    while (take(",")) value = expression(0);
    return text_of(trim(rest_).empty() ? value : Number());
  }

 private:
  std::string text_of(Number value) const {
    if (value) return std::to_string(*value);
    return cause_.empty() ? unknown(fmt::format("$(({}))", whole_)) : cause_;
  }

  bool take(std::string_view symbol) {
    rest_ = trim(rest_);
    if (!rest_.starts_with(symbol)) return false;
    rest_.remove_prefix(symbol.size());
    return true;
  }

  Number expression(int depth) {
    const Number condition = binary(1, depth);
    if (depth > kMaxNesting || !take("?")) return condition;
    const Number if_true = expression(depth + 1);
    if (!take(":")) return std::nullopt;
    const Number if_false = expression(depth + 1);
    return !condition ? condition : *condition != 0 ? if_true : if_false;
  }

  Number binary(int least_precedence, int depth) {
    Number left = operand(depth);
    while (true) {
      rest_ = trim(rest_);
      const auto next = std::ranges::find_if(kOperators, [&](const Operator& candidate) {
        return rest_.starts_with(candidate.symbol);
      });
      if (next == kOperators.end() || next->precedence < least_precedence) return left;
      take(next->symbol);
      left = apply(next->symbol, left, binary(next->precedence + 1, depth));
    }
  }

  Number operand(int depth) {
    if (depth > kMaxNesting) return std::nullopt;
    if (take("(")) {
      const Number inner = expression(depth + 1);
      return take(")") ? inner : Number();
    }
    for (const std::string_view step : {"++", "--"}) {
      if (!take(step)) continue;
      const std::string name = take_name();
      return assign(name, apply(step.substr(1), value_of(name), 1));
    }
    if (take("-")) return apply("-", 0, operand(depth + 1));
    if (take("+")) return operand(depth + 1);
    if (take("!")) return apply("==", 0, operand(depth + 1));
    if (name_length(rest_) > 0) return variable(depth);

    const size_t length =
        std::min(rest_.find_first_not_of("0123456789abcdefABCDEFx#"), rest_.size());
    const Number number = literal(rest_.substr(0, length));
    rest_.remove_prefix(length);
    return number;
  }

  Number variable(int depth) {
    const std::string name = take_name();
    const Number value = value_of(name);
    for (const std::string_view step : {"++", "--"}) {
      if (!take(step)) continue;
      assign(name, apply(step.substr(1), value, 1));
      return value;
    }
    for (const std::string_view update : {"+=", "-=", "*=", "/=", "%="}) {
      if (take(update))
        return assign(name, apply(update.substr(0, 1), value, expression(depth + 1)));
    }
    if (!rest_.starts_with("==") && take("=")) return assign(name, expression(depth + 1));
    // A counter may start unset. A name in capitals is rather one that the surroundings export.
    const auto& items = scope_.items(name);
    if (items.empty() ? lockstep::internal::lower_case(name) != name
                      : value == 0 && doubt(items[0])) {
      cause_ = unknown(fmt::format("${}", name), items.empty() ? unset(name) : items[0]);
      return std::nullopt;
    }
    return value;
  }

  std::string take_name() {
    rest_ = trim(rest_);
    std::string name(rest_.substr(0, name_length(rest_)));
    rest_.remove_prefix(name.size());
    return name;
  }

  Number value_of(const std::string& name) {
    const auto& items = scope_.items(name);
    const std::string text = items.empty() ? "" : with_unset_as_empty(items.front());
    if (has_unknown(text)) cause_ = text;
    return text.empty() ? 0 : literal(trim(text));
  }

  Number assign(const std::string& name, Number value) {
    if (!name.empty()) scope_.set(name, {text_of(value)});
    return value;
  }

  std::string_view whole_;
  std::string_view rest_;
  Scope& scope_;
  std::string cause_;
};

}  // namespace

std::string evaluate_arithmetic(std::string_view expression, Scope& scope) {
  for (size_t i = 0; i < expression.size(); ++i) {
    if (const size_t mark = mark_length(expression.substr(i))) {
      return unknown(expression.substr(i, mark), expression.substr(i, mark));
    }
  }
  return Evaluator(expression, scope).result();
}

}  // namespace lockstep::test::launchers
