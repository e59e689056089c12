// How the fake launchers say what is wrong, and on which line of a job file.
#pragma once

#include <string>
#include <utility>
#include <vector>

#include <fmt/format.h>

#include "lockstep/framework/errors.h"
#include "lockstep/framework/host/warning.h"

namespace lockstep::test::launchers {

/// Line 0 stands for what came from no file, or from no line in particular.
class Refusal : public MisconfigurationError {
 public:
  Refusal(int line, const std::string& message) : MisconfigurationError(message), line_(line) {}
  int line() const { return line_; }

 private:
  int line_;
};

template <typename... Args>
[[noreturn]] void refuse(int line, fmt::format_string<Args...> format, Args&&... args) {
  throw Refusal(line, fmt::format(format, std::forward<Args>(args)...));
}

/// Collects warnings. Every task may come across the same one, which is kept once.
class Remarks {
 public:
  explicit Remarks(std::string file = "") : file_(std::move(file)) {}

  /// Such as "job.sh:4: " and the message.
  std::string locate(int line, const std::string& message) const {
    if (file_.empty()) return message;
    return line > 0 ? fmt::format("{}:{}: {}", file_, line, message)
                    : fmt::format("{}: {}", file_, message);
  }

  void warn(std::string code, int line, const std::string& message) {
    constexpr size_t kMaxWarnings = 100;
    if (warnings_.size() == kMaxWarnings) return;
    std::string located = locate(line, message);
    for (const Warning& warning : warnings_) {
      if (warning.message == located) return;
    }
    warnings_.push_back({std::move(code), std::move(located)});
  }

  const std::vector<Warning>& warnings() const { return warnings_; }

 private:
  std::string file_;
  std::vector<Warning> warnings_;
};

}  // namespace lockstep::test::launchers
