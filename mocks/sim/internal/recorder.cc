#include "lockstep/mocks/sim/internal/recorder.h"

#include <fmt/format.h>

namespace lockstep::test::internal {

ProcessRecord* Recorder::live_record() {
  Scheduler& scheduler = process_.world().scheduler;
  scheduler.note_progress();
  return scheduler.check_alive() ? &process_.record : nullptr;
}

void Recorder::on_job_start(const JobFacts& facts) {
  ProcessRecord* record = live_record();
  if (record == nullptr) return;
  record->job = facts;
  record->own_gpus.clear();
  for (const int gpu : facts.gpus) {
    // A fake host may claim GPUs that the node lacks.
    if (gpu < process_.gpus().device_count())
      record->own_gpus.push_back(process_.gpus().physical(gpu));
  }
}

void Recorder::on_train_batch(int64_t index) {
  if (ProcessRecord* record = live_record()) {
    record->batches_started = index + 1;
    record->data_ran_out = false;
  }
}

void Recorder::on_train_data_end(int64_t batches) {
  if (ProcessRecord* record = live_record()) {
    record->batches_started = batches;
    record->data_ran_out = true;
  }
}

void Recorder::on_global_step(int64_t global_step) {
  if (ProcessRecord* record = live_record()) record->step = global_step;
}

void Recorder::on_fit_end(const torch::nn::Module& module) {
  ProcessRecord* record = live_record();
  if (record == nullptr) return;
  record->gpu_bytes_at_exit = process_.gpus().allocated_bytes();
  record->batches_started = 0;
  record->data_ran_out = false;

  const auto parameters = module.named_parameters();
  lockstep::internal::Digest digest;
  for (const auto& parameter : parameters) {
    const at::Tensor values = cpu_alias(parameter.value()).contiguous();
    digest.add({static_cast<const char*>(values.const_data_ptr()), values.nbytes()});
  }
  record->weights_digest = fmt::format("{:016x}", digest.value());

  if (record->rank() != 0) return;
  record->weights.clear();
  for (const auto& tensors : {parameters, module.named_buffers()}) {
    for (const auto& tensor : tensors) {
      if (!tensor.value().defined()) continue;
      record->weights.emplace_back(tensor.key(), cpu_alias(tensor.value()).clone());
    }
  }
}

void Recorder::on_metrics(const std::map<std::string, double>& metrics) {
  if (ProcessRecord* record = live_record()) record->metrics = metrics;
}

}  // namespace lockstep::test::internal
