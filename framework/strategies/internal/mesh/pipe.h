// Moves tensors between the stages of one pipeline, whose receivers know nothing of them
// beforehand. Their shapes go from host to host, so no stage waits for its GPU to learn them.
#pragma once

#include <span>

#include "lockstep/framework/layers/internal/unit_call.h"
#include "lockstep/framework/strategies/internal/mesh/mesh.h"

namespace lockstep::internal {

/// A tensor may be undefined. It arrives as a leaf, and requires a gradient if the original does.
struct Parcel {
  std::vector<at::Tensor> tensors;
  std::vector<int64_t> words;
};

class Pipe {
 public:
  explicit Pipe(const Mesh& mesh) : mesh_(mesh) {}

  void send(const Parcel& parcel, int to, std::string_view purpose) const;
  Parcel receive(int from, std::string_view purpose) const;
  /// Only the root's `parcel` is read.
  Parcel broadcast(const Parcel& parcel, int root, std::string_view purpose) const;
  /// Gives the other stages the root's result of a call. They get no gradient through it.
  void broadcast_result(UnitCall& call, int root) const;

  CallSite site;

 private:
  const Mesh& mesh_;
};

/// Appends all of a call's result but the values of its tensors. Throws MisconfigurationError if it
/// cannot be looked into.
void describe_result(UnitCall& call, std::vector<int64_t>& words);
/// Gives the call such a result, whose tensors have no meaningful values, and drops those words.
void imitate_result(UnitCall& call, std::span<const int64_t>& words, at::Device device);

}  // namespace lockstep::internal
