// The pipeline of a mesh: one forward, one backward.
//
// Every stage runs the module's training_step, once for each microbatch. Units of earlier stages
// are skipped, and return tensors of the right shapes. The arguments of the stage's own first unit
// then turn into those that the stage before had at that point. The step ends where it calls a unit
// of the next stage, whose arguments are sent on.
//
// Outside a training step each unit runs on its stage and all stages get its result, so an
// evaluation may do whatever it likes.
#pragma once

#include <deque>

#include "lockstep/framework/strategies/internal/interleaving.h"
#include "lockstep/framework/strategies/internal/mesh/provenance.h"
#include "lockstep/framework/strategies/internal/mesh/random_streams.h"
#include "lockstep/framework/strategies/internal/mesh/step_results.h"

namespace lockstep::internal {

class InterleavedPipeline {
 public:
  /// What the rest of the strategy does for each microbatch.
  struct Passes {
    std::function<at::Tensor(const Batch&)> forward;
    /// Runs `backward` as one pass. The flag says whether it is the batch's last.
    std::function<void(const std::function<void()>& backward, bool last)> backward;
  };

  InterleavedPipeline(const Mesh& mesh, std::vector<FoundUnit> units,
                      std::vector<int> stage_of_unit)
      : mesh_(mesh), pipe_(mesh), units_(std::move(units)), stage_of_(std::move(stage_of_unit)) {}

  /// For an outermost unit.
  void run(int unit, UnitCall& call, c10::function_ref<void()> compute);

  Loss train(Module& module, const Batch& batch, int64_t microbatches, const Passes& passes,
             const Interleaving& loop);

 private:
  /// What a microbatch leaves for its backward pass.
  struct InFlight {
    std::vector<at::Tensor> received;
    Parcel sent;
    at::Tensor loss;
  };
  struct Forward {
    int index = 0;
    const SideStreams& streams;
    Parcel arrived;
    std::span<const int64_t> earlier_results;
    Provenance imitations;
    int latest_unit = -1;
    bool entered = false;
    Parcel leaving;
  };

  InFlight forward(Module& module, const Batch& part, double share, Forward& pass,
                   const Passes& passes, const Interleaving& loop);
  void enter_stage(UnitCall& call);
  void refuse_imitation(const at::Tensor& tensor, std::string_view user) const;
  void backward(const InFlight& microbatch, const Parcel& gradients) const;

  const Mesh& mesh_;
  Pipe pipe_;
  std::vector<FoundUnit> units_;
  std::vector<int> stage_of_;
  Forward* forward_ = nullptr;
  StepResults results_;
  std::vector<std::pair<Loss, double>> losses_;
};

}  // namespace lockstep::internal
