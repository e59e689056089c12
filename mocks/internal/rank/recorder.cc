#include "lockstep/mocks/internal/rank/recorder.h"

#include <fmt/format.h>

#include "lockstep/framework/internal/digest.h"
#include "lockstep/framework/layers/internal/hollow.h"
#include "lockstep/mocks/gpu/internal/process.h"
#include "lockstep/mocks/internal/rank/capacity.h"

namespace lockstep::test::internal {

ProcessRecord* Recorder::live_record() {
  rank_.note_progress();
  return rank_.check_alive() ? &rank_.record : nullptr;
}

Probe* Recorder::live_probe() { return live_record() != nullptr ? rank_.probe.get() : nullptr; }

void Recorder::on_job_start(const JobFacts& facts) {
  check_capacity(facts.world_size);
  ProcessRecord* record = live_record();
  if (record == nullptr) return;
  record->job = facts;
  rank_.gpu_state().races().note_places_of_next(0);  // Its steps repeat.
  record->own_gpus.clear();
  for (const int gpu : facts.gpus) {
    // A fake host may claim GPUs that the node lacks.
    if (gpu < rank_.gpus().device_count()) record->own_gpus.push_back(rank_.gpus().physical(gpu));
  }
  rank_.publish();
}

void Recorder::on_train_batch(int64_t index) {
  if (Probe* probe = live_probe()) probe->on_train_batch(step(), rank_.gpus());
  if (ProcessRecord* record = live_record()) {
    record->batches_started = index + 1;
    record->data_ran_out = false;
    rank_.publish();
    rank_.suffer_faults();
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
  rank_.publish();
}

void Recorder::on_fit_end(const torch::nn::Module& module) {
  if (Probe* probe = live_probe()) probe->on_fit_end();
  ProcessRecord* record = live_record();
  if (record == nullptr) return;
  record->gpu_bytes_at_exit = rank_.gpu_bytes();
  record->batches_started = 0;
  record->data_ran_out = false;

  // Of a module that stays divided, a rank has only its own parts.
  const auto parameters = module.named_parameters();
  lockstep::internal::Digest digest;
  if (record->rank() == 0) record->weights.clear();
  for (const auto& [name, part, held] : lockstep::internal::held_tensors(module, true)) {
    const at::Tensor values = cpu_alias(held).contiguous();
    if (parameters.contains(name))
      digest.add({static_cast<const char*>(values.const_data_ptr()), values.nbytes()});
    if (record->rank() == 0 && part.is_all())
      record->weights.emplace_back(name, values.view(part.whole).clone());
  }
  record->weights_digest = fmt::format("{:016x}", digest.value());
}

void Recorder::on_metrics(const std::map<std::string, double>& metrics) {
  if (ProcessRecord* record = live_record()) record->metrics = metrics;
}

void Recorder::on_failure(const std::exception& /*error*/) {
  if (const std::exception_ptr thrown = std::current_exception())
    rank_.note_error(classify(thrown));
  if (Probe* probe = live_probe()) probe->flush();
  // The real host aborts what is stuck, so that the module can leave its GPU and the cause be told.
  rank_.gpu_state().order().abandon();
}

}  // namespace lockstep::test::internal
