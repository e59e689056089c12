// The part of the checks that runs inside a process: it turns tensors into observations.
#pragma once

#include <functional>
#include <map>

#include "lockstep/framework/host/observer.h"
#include "lockstep/mocks/internal/checks/memory_check.h"
#include "lockstep/mocks/internal/checks/observation.h"

namespace lockstep::test::internal {

/// It draws no random number, starts no collective and holds no tensor.
class Probe {
 public:
  struct Outlets {
    std::function<void(const Observation&)> observe;
    std::function<void(const Warning&)> warn;
    std::function<int64_t()> gpu_bytes;
  };
  explicit Probe(Outlets outlets) : outlets_(std::move(outlets)) {}

  void on_fit_start();
  void on_fit_end();
  /// Between two steps, when no batch is alive.
  void measure_memory(int64_t step);

  void on_loss(int64_t step, const at::Tensor& loss);
  /// What this rank gives to a reduction, before the others' is mixed in.
  void on_reduction(const std::vector<at::Tensor>& inputs, bool of_gradients);
  void on_optimizer_step(int64_t step, const torch::nn::Module& module, const Replicas& replicas);

  void on_pass_start(int64_t step, const DataPass& pass);
  void on_samples(bool training, const Batch& batch, std::span<const int64_t> indices);
  void on_pass_end(bool training, bool whole);

  /// For a hand-written loop, in which every rank holds a replica.
  void on_noted_step(int64_t step, const torch::nn::Module& module, const StepNotes& notes,
                     int rank, int world_size);
  void on_noted_validation(int64_t step, const Batch& batch, int rank, int world_size);

  /// Reports what is still open, as the process ends or fails.
  void flush();

 private:
  void note_non_finite(int64_t step, NonFiniteObservation::Kind kind, const std::string& name = {});

  struct OpenPass {
    PassObservation observation;
    int64_t may_drop = 0;
    bool wants_rows = false;
  };

  Outlets outlets_;
  MemoryCheck memory_;
  int64_t bytes_before_fit_ = 0;
  int64_t bytes_in_metrics_ = 0;
  size_t named_parameters_ = 0;
  bool reduced_ = false;
  bool gradients_overflowed_ = false;
  bool saw_non_finite_ = false;
  std::map<bool, OpenPass> open_;  ///< By whether it trains. A validation can interrupt an epoch.
  std::map<bool, bool> rows_taken_;
};

}  // namespace lockstep::test::internal
