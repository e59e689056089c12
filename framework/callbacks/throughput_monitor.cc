#include "lockstep/framework/callbacks/throughput_monitor.h"

#include "lockstep/framework/host/host.h"
#include "lockstep/framework/internal/require.h"

namespace lockstep {

ThroughputMonitor::ThroughputMonitor(ThroughputMonitorOptions options)
    : options_(std::move(options)) {
  using internal::require;
  require(options_.window > 0, "window", options_.window, "at least 1");
  require(options_.flops_per_step >= 0, "flops_per_step", options_.flops_per_step, "at least 0");
  require(options_.peak_flops >= 0, "peak_flops", options_.peak_flops, "at least 0");
  require(options_.peak_flops == 0 || options_.flops_per_step > 0, "flops_per_step", 0,
          "given with peak_flops");
}

void ThroughputMonitor::on_train_start() {
  now_ = {.steps = job().global_step()};
  marks_.clear();
  validating_ = {};
}

void ThroughputMonitor::on_validation_start() { validating_ -= current_host().now(); }
void ThroughputMonitor::on_validation_end() { validating_ += current_host().now(); }

void ThroughputMonitor::on_train_batch_end(const at::Tensor& /*loss*/, const Batch& batch,
                                           int64_t /*index*/) {
  const int shards = job().data_communicator().world_size();
  now_.samples += batch.size() * shards;
  if (options_.tokens_in) now_.tokens += options_.tokens_in(batch) * shards;
  if (std::exchange(now_.steps, job().global_step()) == job().global_step()) return;
  now_.time = current_host().now() - validating_;
  marks_.push_back(now_);
  if (std::ssize(marks_) > options_.window + 1) marks_.pop_front();

  const Mark& first = marks_.front();
  const double seconds = std::chrono::duration<double>(now_.time - first.time).count();
  if (seconds <= 0) return;
  log("samples_per_second", (now_.samples - first.samples) / seconds);
  if (options_.tokens_in) log("tokens_per_second", (now_.tokens - first.tokens) / seconds);
  if (options_.flops_per_step == 0) return;
  const double flops = options_.flops_per_step * (now_.steps - first.steps) / seconds;
  log("flops_per_second", flops);
  const size_t devices = job().world_size() * std::max<size_t>(job().plan().own_gpus.size(), 1);
  if (options_.peak_flops > 0) log("mfu", flops / (options_.peak_flops * devices));
}

}  // namespace lockstep
