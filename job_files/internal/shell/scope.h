// The variables of a shell, and the limit on the work that reading a script may take.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "lockstep/framework/host/variables.h"
#include "lockstep/job_files/internal/refusal.h"
#include "lockstep/job_files/internal/shell/syntax.h"
#include "lockstep/job_files/internal/unknown.h"
#include "lockstep/job_files/launch.h"

namespace lockstep::test::launchers {

struct Scope {
  struct Variable {
    std::vector<std::string> items;  ///< A plain variable has one, and a declared one none.
    bool exported = false;
    bool readonly = false;
    bool integer = false;  ///< declare -i
    int line = 0;          ///< Of the last assignment, or 0 if it was inherited.
    bool operator==(const Variable&) const = default;
  };

  std::map<std::string, Variable, std::less<>> variables;
  std::string script = unknown("$0");
  std::vector<std::string> arguments;  ///< $1 and on.
  bool export_all = false;             ///< set -a

  void set(const std::string& name, std::vector<std::string> items) {
    Variable& variable = variables[name];
    if (variable.readonly) return;
    variable.items = std::move(items);
    variable.exported |= export_all;
  }

  const std::vector<std::string>& items(std::string_view name) const {
    static const std::vector<std::string> kNone;
    const auto found = variables.find(name);
    return found == variables.end() ? kNone : found->second.items;
  }

  Variables environment() const {
    Variables env;
    for (const auto& [name, variable] : variables) {
      if (variable.exported && !variable.items.empty()) {
        env.emplace_hint(env.end(), name, variable.items.front());
      }
    }
    return env;
  }

  /// The work of one copy or walk.
  int64_t cost() const {
    int64_t total = 0;
    for (const auto& [name, variable] : variables) {
      total += 100;
      for (const auto& item : variable.items) total += std::ssize(item) + std::ssize(name);
    }
    return total;
  }
};

/// Shared by all the shells of a job, so that no script can loop, recurse or grow without bound.
class Budget {
 public:
  /// About the bytes handled. A statement, a word or a process counts for its overhead too.
  void spend(int64_t units, int line) {
    charge(units);
    if (left_ < 0)
      cannot_tell(line, "The script takes too much work to follow. Simplify its loops.");
  }

  /// As `spend`, but leaves it to the next to refuse.
  void charge(int64_t units) { left_ -= units; }
  bool is_spent() const { return left_ < 0; }

  /// A launcher earns the work that each of its processes needs.
  void grant_process() {
    if (++processes_ <= kMaxProcesses) left_ += 100'000;
  }

  /// Stands for $RANDOM and its kin: another number each time, and the same in every reading.
  int arbitrary_number() { return number_ = (number_ * 421 + 1663) % 32768; }

  class Nested {
   public:
    Nested(Budget& budget, int line) : budget_(budget) {
      if (budget.depth_ == 4 * kMaxNesting)
        cannot_tell(line, "The script recurses too deeply to follow.");
      ++budget.depth_;
    }
    Nested(const Nested&) = delete;
    Nested& operator=(const Nested&) = delete;
    ~Nested() { --budget_.depth_; }

   private:
    Budget& budget_;
  };

 private:
  int64_t left_ = 64'000'000;
  int64_t processes_ = 0;
  int depth_ = 0;
  int number_ = 0;
};

}  // namespace lockstep::test::launchers
