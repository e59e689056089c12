// A thread-local value that autograd's threads inherit. On a real GPU the backward pass, and every
// hook in it, runs on such a thread, where a plain thread_local would be unset.
//
//   const Inherited<Host> scope(host);
//   Inherited<Host>::current();   // &host, here and in any backward pass that starts here.
#pragma once

#include <memory>

namespace lockstep::internal {

/// Scopes must end in the reverse order of their beginning, whatever their keys.
class InheritedScope {
 public:
  InheritedScope(const void* key, const void* value);
  InheritedScope(const InheritedScope&) = delete;
  InheritedScope& operator=(const InheritedScope&) = delete;
  ~InheritedScope();

  /// The value of the innermost scope with this key that has not ended, or null.
  static const void* find(const void* key);

 private:
  struct Link;

  std::shared_ptr<Link> link_;
};

/// There is one such value for each `T`.
template <typename T>
class Inherited : private InheritedScope {
 public:
  /// `value` must outlive the scope.
  explicit Inherited(T& value) : InheritedScope(&key_, &value) {}

  static T* current() { return static_cast<T*>(const_cast<void*>(find(&key_))); }

 private:
  static inline char key_ = 0;
};

}  // namespace lockstep::internal
