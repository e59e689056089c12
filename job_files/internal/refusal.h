// How the fake launchers say what is wrong or cannot be told, and on which line of a job file.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include <fmt/format.h>

#include "lockstep/framework/errors.h"
#include "lockstep/framework/host/warning.h"

namespace lockstep::test::launchers {

/// A line's number also says which file it is in: the job file's start at 1, those of the next file
/// that is read at kLinesPerFile + 1, and so on. Line 0 stands for no line in particular.
inline constexpr int kLinesPerFile = 1 << 22;

enum class Certainty : uint8_t {
  kCertain,
  kUnlessMoreNodes,  ///< Certain only if the job's size is settled.
  kUnknown,
  kNoProgram,  ///< The script ends without a launch.
};

class Refusal : public MisconfigurationError {
 public:
  Refusal(int line, const std::string& message, Certainty certainty = Certainty::kCertain,
          std::optional<int> condition = std::nullopt)
      : MisconfigurationError(message), line_(line), certainty_(certainty), condition_(condition) {}
  int line() const { return line_; }
  Certainty certainty() const { return certainty_; }
  /// The line of a condition whose outcome may settle the matter.
  std::optional<int> condition() const { return condition_; }

 private:
  int line_;
  Certainty certainty_;
  std::optional<int> condition_;
};

/// For what fails on every site.
template <typename... Args>
[[noreturn]] void refuse(int line, fmt::format_string<Args...> format, Args&&... args) {
  throw Refusal(line, fmt::format(format, std::forward<Args>(args)...));
}

/// For what may well work, but is not settled by the file or is not simulated.
template <typename... Args>
[[noreturn]] void cannot_tell(int line, fmt::format_string<Args...> format, Args&&... args) {
  throw Refusal(line, fmt::format(format, std::forward<Args>(args)...), Certainty::kUnknown);
}

/// Collects warnings. Every task may come across the same one, which is kept once.
class Remarks {
 public:
  explicit Remarks(std::string file = "") : files_{{std::move(file), 0}} {}

  /// Gives the number of the first line of a file that is read on behalf of `line`.
  int add_file(std::string name, int line) {
    files_.emplace_back(std::move(name), in_job_file(line));
    return static_cast<int>(files_.size() - 1) * kLinesPerFile + 1;
  }

  /// The line itself, or the job file's line that led to its file.
  int in_job_file(int line) const { return line < kLinesPerFile ? line : file_of(line).second; }

  /// Such as "job.sh:4: " and the message.
  std::string locate(int line, const std::string& message) const {
    const std::string& file = file_of(line).first;
    if (file.empty()) return message;
    return line > 0 ? fmt::format("{}:{}: {}", file, line % kLinesPerFile, message)
                    : fmt::format("{}: {}", file, message);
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

  /// The launch goes on with a guess, on which no verdict can rest. The first reason is kept.
  void leave_open(int line, const std::string& message) {
    if (undecided_.empty()) undecided_ = locate(line, message);
  }

  /// Forgets all but the files.
  void clear() {
    warnings_.clear();
    undecided_.clear();
  }

  const std::vector<Warning>& warnings() const { return warnings_; }
  const std::string& undecided() const { return undecided_; }

 private:
  const std::pair<std::string, int>& file_of(int line) const {
    const auto index = static_cast<size_t>(line / kLinesPerFile);
    return files_[index < files_.size() ? index : 0];
  }

  std::vector<std::pair<std::string, int>> files_;
  std::vector<Warning> warnings_;
  std::string undecided_;
};

}  // namespace lockstep::test::launchers
