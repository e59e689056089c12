// The exceptions that Lockstep throws. Their messages are worded for the user.
#pragma once

#include <stdexcept>

namespace lockstep {

/// The base of every Lockstep exception.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// The options, the launch or the two together cannot work. Names the settings and the fix.
class MisconfigurationError : public Error {
 public:
  using Error::Error;
};

/// A file could not be read or written, or a process could not be started.
class IoError : public Error {
 public:
  using Error::Error;
};

/// A checkpoint is damaged, is not a checkpoint, or does not fit what it is loaded into.
class CheckpointError : public Error {
 public:
  using Error::Error;
};

/// A signal stopped the job, after it saved a snapshot from which the next run resumes.
class Preempted : public Error {
 public:
  using Error::Error;
};

}  // namespace lockstep
