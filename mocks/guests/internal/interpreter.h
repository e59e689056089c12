// What a guest needs from the interpreter that runs its program, if one does.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>

namespace lockstep::test::guests {

/// Python's ctypes fills this in.
struct Interpreter {
  // Its global lock.
  int (*holds_lock)();
  void* (*release_lock)();
  void (*take_lock)(void* state);

  /// Writes the calling thread's place in the user's code, and returns the length of that.
  size_t (*write_place)(char* text, size_t room);
  /// Whether no thread can get on unless one of the `waiting` ones does. Those that are `known`
  /// have started collectives before.
  bool (*others_are_idle)(const uint64_t* waiting, size_t count, const uint64_t* known,
                          size_t known_count);
};

/// Null in a compiled program, and once the interpreter is shutting down.
inline std::atomic<const Interpreter*> interpreter = nullptr;

}  // namespace lockstep::test::guests
