// Exceptions and results in a form that can travel to another process.
#pragma once

#include <exception>
#include <string>

namespace lockstep::internal {

/// An exception, with as much of its type as decides an outcome or can be caught by name.
struct Thrown {
  enum class Type : char {
    kOther = 'E',
    kMisconfiguration = 'M',
    kIo = 'I',
    kCheckpoint = 'C',
    kPreempted = 'P',
    kOutOfMemory = 'O',
  };

  static Thrown from(const std::exception_ptr& exception);
  /// kOther becomes an Error.
  [[noreturn]] void rethrow() const;

  Type type = Type::kOther;
  std::string message;
};

/// How a call ended on some rank.
struct CallOutcome {
  static CallOutcome of_result(const std::string& result) { return {kResult + result}; }
  static CallOutcome of_failure(int rank, const std::exception_ptr& failure);
  static CallOutcome of_failure(int rank, const std::string& message);

  bool failed() const { return !encoded.starts_with(kResult); }
  /// Throws the failure, if it is one.
  std::string result() const;

  static constexpr char kResult = 'R';
  std::string encoded;  ///< kResult and the result, or a Thrown's type and its message.
};

}  // namespace lockstep::internal
