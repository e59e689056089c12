// Parameters that lie end to end in one buffer, of which each shard rank owns an equal run. They
// are gathered straight into that buffer, and their gradients are reduced, in one collective each.
#pragma once

#include <vector>

#include "lockstep/framework/strategies/internal/mesh/placed_tensor.h"

namespace lockstep::internal {

class FlatGroup {
 public:
  enum class Kind {
    kUnsliced,   ///< The parameters stay as they are. Only their gradients go together.
    kResident,   ///< They are always whole.
    kTransient,  ///< They are whole from show() to hide(), and placeholders otherwise.
  };

  /// The members have one dtype, and `working` is the one in which the module gets them. It sets
  /// their parts. A resident group takes their values; a transient one's must then be filled in.
  /// With a `twin`, which has one member of the same size, it shares that one's memory.
  FlatGroup(std::vector<PlacedTensor*> members, Kind kind, at::ScalarType working, const Mesh& mesh,
            const FlatGroup* twin = nullptr);

  const std::vector<PlacedTensor*>& members() const { return members_; }
  Kind kind() const { return kind_; }
  bool is_narrow() const { return whole_.defined() && whole_.dtype() != own_.dtype(); }
  bool trains() const;

  void start_gather(CallSite site);
  void finish_gather() { gathering_.wait(); }
  /// Whether its memory is there. The values may be on their way.
  bool is_gathered() const { return whole_.storage().nbytes() > 0; }
  void show() const;
  void hide() const;
  void free();

  /// Whether the module's own tensors have any.
  bool has_gradients() const;
  /// Takes them, and keeps their sum in the true dtype for the next scatter.
  void set_gradients_aside();
  bool has_set_aside() const { return aside_.defined(); }
  /// Takes them, and adds their mean over the shard ranks to those of the held parts.
  void start_scatter(CallSite site);
  void finish_scatter();

  /// Takes the held gradients, and puts back their sum over `ranks`, divided by `divisor`.
  void start_combining(const Communicator& ranks, int divisor, CallSite site);
  /// Returns whether more had arrived meanwhile. Those are added, but are not combined.
  bool finish_combining();

 private:
  at::Tensor take_gradients();
  /// Returns whether a held part had a gradient already.
  bool add_to_held(const at::Tensor& flat, bool by_runs);
  int64_t start_in_own(size_t member) const;

  std::vector<PlacedTensor*> members_;
  Kind kind_;
  Communicator shards_;
  std::vector<int64_t> offsets_;  ///< Of the members in the whole buffer.
  int64_t run_ = 0;
  at::Tensor own_;
  /// Autograd may keep views of this, so its storage is emptied and refilled, and never replaced.
  at::Tensor whole_;
  std::vector<at::Tensor> views_;
  std::vector<at::Tensor> placeholders_;
  PendingCollective gathering_;

  at::Tensor aside_;
  at::Tensor scattered_;
  PendingCollective scattering_;
  at::Tensor combined_;
  PendingCollective combining_;
};

}  // namespace lockstep::internal
