#include "lockstep/mocks/sim/internal/recorder.h"

#include <fmt/format.h>

#include "lockstep/mocks/sim/internal/capacity.h"

namespace lockstep::test::internal {

ProcessRecord* Recorder::live_record() {
  Scheduler& scheduler = process_.world().scheduler;
  scheduler.note_progress();
  if (process_.history) process_.history->sample_memory();
  return scheduler.check_alive() ? &process_.record : nullptr;
}

Probe* Recorder::live_probe() { return live_record() != nullptr ? process_.probe.get() : nullptr; }

void Recorder::on_job_start(const JobFacts& facts) {
  check_capacity(facts.world_size);
  ProcessRecord* record = live_record();
  if (record == nullptr) return;
  record->job = facts;
  record->own_gpus.clear();
  for (const int gpu : facts.gpus) {
    // A fake host may claim GPUs that the node lacks.
    if (gpu < process_.gpus().device_count())
      record->own_gpus.push_back(process_.gpus().physical(gpu));
  }
  process_.publish();
}

void Recorder::on_train_batch(int64_t index) {
  if (Probe* probe = live_probe()) probe->measure_memory(step());
  if (ProcessRecord* record = live_record()) {
    record->batches_started = index + 1;
    record->data_ran_out = false;
    process_.publish();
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
  process_.publish();
}

void Recorder::on_fit_end(const torch::nn::Module& module) {
  if (Probe* probe = live_probe()) probe->on_fit_end();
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

void Recorder::on_fit_start() {
  if (Probe* probe = live_probe()) probe->on_fit_start();
}

void Recorder::on_pass_start(const DataPass& pass) {
  if (Probe* probe = live_probe()) probe->on_pass_start(step(), pass);
}

void Recorder::on_samples(bool training, const Batch& batch, std::span<const int64_t> indices) {
  if (Probe* probe = live_probe()) probe->on_samples(training, batch, indices);
}

void Recorder::on_pass_end(bool training, bool whole) {
  if (Probe* probe = live_probe()) probe->on_pass_end(training, whole);
}

void Recorder::on_loss(const at::Tensor& loss) {
  if (Probe* probe = live_probe()) probe->on_loss(step(), loss);
}

void Recorder::on_optimizer_step(const torch::nn::Module& module, const Replicas& replicas) {
  if (Probe* probe = live_probe()) probe->on_optimizer_step(step(), module, replicas);
}

void Recorder::on_noted_step(const torch::nn::Module& module, const StepNotes& notes) {
  on_global_step(step() + 1);
  if (Probe* probe = live_probe())
    probe->on_noted_step(step(), module, notes, process_.record.rank(), world_size());
}

void Recorder::on_noted_validation(const Batch& batch) {
  if (Probe* probe = live_probe())
    probe->on_noted_validation(step(), batch, process_.record.rank(), world_size());
}

void Recorder::on_failure(const std::exception& /*error*/) {
  if (Probe* probe = live_probe()) probe->flush();
}

}  // namespace lockstep::test::internal
