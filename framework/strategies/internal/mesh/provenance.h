// Follows what is computed from tensors that have no meaningful values, so that none reaches a loss
// unnoticed.
#pragma once

#include <optional>
#include <string>
#include <unordered_map>

#include <ATen/core/Tensor.h>
#include <ATen/record_function.h>

namespace lockstep::internal {

/// One at a time on a thread. It keeps no memory alive.
class Provenance {
 public:
  Provenance() = default;
  Provenance(const Provenance&) = delete;
  Provenance& operator=(const Provenance&) = delete;
  ~Provenance() { stop(); }

  /// `origin` must outlive this.
  void add(const at::Tensor& tensor, const std::string& origin);
  /// Null if the tensor's values are real.
  const std::string* origin_of(const at::Tensor& tensor) const;
  /// Of one that the host has read, if it has.
  const std::string* origin_of_a_read() const { return read_; }
  /// Operators cost nothing extra once none of those tensors is left.
  void stop_if_all_are_gone();

 private:
  struct Entry {
    c10::weak_intrusive_ptr<c10::StorageImpl> storage;  ///< Keeps its address from being reused.
    const std::string* origin;
  };

  static std::unique_ptr<at::ObserverContext> before(const at::RecordFunction& call);
  static void after(const at::RecordFunction& call, at::ObserverContext* context);
  void stop();

  std::unordered_map<const void*, Entry> entries_;
  const std::string* read_ = nullptr;
  std::optional<at::CallbackHandle> callback_;
};

}  // namespace lockstep::internal
