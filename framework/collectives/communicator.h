// Collectives over a c10d process group, labelled with their purpose and call site.
//
//   const Communicator ranks(group, torch::Device("cuda:1"));
//   ranks.all_reduce(total);
//   path = ranks.broadcast_value(path).toStringRef();
//
//   PendingCollective sum = ranks.start_all_reduce(gradient);
//   ...                                    // Other work, which leaves `gradient` alone.
//   sum.wait();
#pragma once

#include <source_location>
#include <string>
#include <string_view>
#include <vector>

#include <ATen/core/Tensor.h>
#include <ATen/core/ivalue.h>
#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include "lockstep/framework/collectives/label.h"

namespace lockstep {

/// A collective that has been started. Its tensors must not be used until it has been waited for.
class [[nodiscard]] PendingCollective {
 public:
  /// One that is finished.
  PendingCollective() = default;
  explicit PendingCollective(c10::intrusive_ptr<c10d::Work> work) : work_(std::move(work)) {}

  /// Under NCCL this orders the current stream, and does not hold the host. A second call does
  /// nothing.
  void wait();

 private:
  c10::intrusive_ptr<c10d::Work> work_;
};

/// Every rank must make the same calls in the same order. Ranks that give different purposes to one
/// collective are reported by the harness. Cheap to copy.
class Communicator {
 public:
  using Op = c10d::ReduceOp::RedOpType;

  /// A world of one, with no process group.
  Communicator() = default;
  /// `device` is this rank's own. `group` may be null, for a world of one.
  Communicator(c10::intrusive_ptr<c10d::ProcessGroup> group, at::Device device);

  int rank() const { return group_ ? group_->getRank() : 0; }
  int world_size() const { return group_ ? group_->getSize() : 1; }
  at::Device device() const { return device_; }
  const c10::intrusive_ptr<c10d::ProcessGroup>& process_group() const { return group_; }
  /// Where the backend wants tensors: this rank's GPU under NCCL, otherwise the CPU.
  at::Device transport_device() const { return transport_device_; }

  /// Runs on this rank's own GPU, if it has one.
  void barrier(std::string_view purpose = {},
               CallSite site = std::source_location::current()) const;

  // These hand their tensors to the backend as they are, so its rules on devices apply.

  /// In place.
  PendingCollective start_all_reduce(const at::Tensor& tensor, Op op = Op::SUM,
                                     std::string_view purpose = {},
                                     CallSite site = std::source_location::current()) const;
  /// In place.
  PendingCollective start_broadcast(const at::Tensor& tensor, int root = 0,
                                    std::string_view purpose = {},
                                    CallSite site = std::source_location::current()) const;
  /// Fills `all` with every rank's `own`, in rank order. Both must be contiguous.
  PendingCollective start_all_gather(const at::Tensor& all, const at::Tensor& own,
                                     std::string_view purpose = {},
                                     CallSite site = std::source_location::current()) const;
  /// Fills `own` with this rank's equal part of the sum of everyone's `all`. Both must be
  /// contiguous.
  PendingCollective start_reduce_scatter(const at::Tensor& own, const at::Tensor& all,
                                         std::string_view purpose = {},
                                         CallSite site = std::source_location::current()) const;

  /// In place.
  void all_reduce(const at::Tensor& tensor, Op op = Op::SUM, std::string_view purpose = {},
                  CallSite site = std::source_location::current()) const;
  /// In place.
  void broadcast(const at::Tensor& tensor, int root = 0, std::string_view purpose = {},
                 CallSite site = std::source_location::current()) const;
  /// Every rank's tensor, in rank order. The shapes must be equal.
  std::vector<at::Tensor> all_gather(const at::Tensor& tensor, std::string_view purpose = {},
                                     CallSite site = std::source_location::current()) const;

  // These take what is on the host, move it as the backend requires, and wait for the result.

  std::vector<double> reduce_numbers(const std::vector<double>& numbers, Op op,
                                     std::string_view purpose = {},
                                     CallSite site = std::source_location::current()) const;
  /// Whether all ranks gave the same text, judged by a 64-bit hash. Its cost does not grow with the
  /// text or with the world.
  bool all_equal(std::string_view text, std::string_view purpose = {},
                 CallSite site = std::source_location::current()) const;
  /// The root's text.
  std::string broadcast_text(std::string_view text, int root = 0, std::string_view purpose = {},
                             CallSite site = std::source_location::current()) const;
  /// The root's value: numbers, text, tensors (which arrive on the CPU), lists or dictionaries.
  c10::IValue broadcast_value(const c10::IValue& value, int root = 0, std::string_view purpose = {},
                              CallSite site = std::source_location::current()) const;
  /// Every rank's value on the root, and nothing on the others.
  std::vector<c10::IValue> gather_values(const c10::IValue& value, int root = 0,
                                         std::string_view purpose = {},
                                         CallSite site = std::source_location::current()) const;
  std::vector<c10::IValue> all_gather_values(const c10::IValue& value,
                                             std::string_view purpose = {},
                                             CallSite site = std::source_location::current()) const;

 private:
  at::Tensor padded_bytes(const c10::IValue& value, std::string_view purpose, CallSite site) const;

  c10::intrusive_ptr<c10d::ProcessGroup> group_;
  at::Device device_ = at::kCPU;
  at::Device transport_device_ = at::kCPU;
};

}  // namespace lockstep
