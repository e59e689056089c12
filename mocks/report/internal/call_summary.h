// One rank's part in a collective, without its tensors: what pairing checks and diagnoses need.
#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>

#include <c10/core/Device.h>
#include <c10/core/ScalarType.h>
#include <c10/util/DimVector.h>

#include "lockstep/framework/collectives/label.h"

namespace lockstep::test::internal {

enum class Operation {
  kBroadcast,
  kAllReduce,
  kReduce,
  kAllGather,
  kGather,
  kScatter,
  kReduceScatter,
  kAllToAll,
  kBarrier,
  kSend,
  kRecv,
};

std::string_view to_string(Operation operation);

inline bool is_transfer(Operation operation) {
  return operation == Operation::kSend || operation == Operation::kRecv;
}

/// The backend whose rules a group is held to.
enum class Rules { kGloo, kNccl };

inline Rules rules_of(std::string_view backend) {
  return backend == "nccl" ? Rules::kNccl : Rules::kGloo;
}

struct CallSummary {
  Operation operation = Operation::kBarrier;
  int group = 0;         ///< 0 for the job's first group.
  int64_t sequence = 0;  ///< Counts the group's collectives from 1. 0 for send and recv.
  std::string purpose;
  CallSite site;
  std::string caller;  ///< Where the stack shows a call to come from, if it states no site.
  int64_t step = -1;   ///< -1 outside a Trainer.
  c10::ScalarType dtype = c10::ScalarType::Undefined;
  c10::DimVector shape;  ///< Of one rank's share.
  c10::Device device = c10::kCPU;
  std::string_view reduce_operator;  ///< Empty if the operation has none.
  int root = -1;                     ///< Or the peer of a send or recv. -1 if there is none.
  bool in_backward = false;
};

/// What keeps two calls from pairing, such as "shape", or nothing. Some calls' shapes are meant to
/// differ.
std::string_view disagreement(const CallSummary& one, const CallSummary& other, bool same_shape);

/// "all_reduce #7 (gradients, step 3)".
std::string describe_call(const CallSummary& call);
/// "float32[8,37]", with the reduce operator and the root where there are any.
std::string describe_arguments(const CallSummary& call);
/// "train.cc:41". Nothing for an unknown site, or for one inside Lockstep, which helps no user.
std::string describe_site(const CallSite& site);
std::string describe_site(const CallSummary& call);
bool is_lockstep_source(const std::filesystem::path& file);
/// "float32".
std::string describe_dtype(c10::ScalarType dtype);

}  // namespace lockstep::test::internal
