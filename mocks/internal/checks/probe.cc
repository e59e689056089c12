#include "lockstep/mocks/internal/checks/probe.h"

#include <bit>
#include <cstring>

#include <ATen/ATen.h>
#include <torch/nn/module.h>

#include "lockstep/framework/data/dataset.h"
#include "lockstep/framework/metrics/accumulator.h"
#include "lockstep/framework/strategies/internal/placeholder.h"
#include "lockstep/mocks/gpu/virtual_gpus.h"

namespace lockstep::test::internal {
namespace {

using Kind = NonFiniteObservation::Kind;

at::Tensor on_host(const at::Tensor& tensor) {
  if (tensor.is_cpu() && tensor.is_contiguous()) return tensor;
  return cpu_alias(tensor).contiguous();
}

std::string_view bytes_of(const at::Tensor& host) {
  return {static_cast<const char*>(host.const_data_ptr()), host.nbytes()};
}

uint64_t mix(uint64_t digest, uint64_t word) {
  return std::rotl((digest ^ word) * 0x9e3779b97f4a7c15U, 29) + 1;
}

// A word at a time, since every parameter goes through this at every step.
uint64_t digest_of(std::string_view bytes, uint64_t digest = 0) {
  for (size_t at = 0; at < bytes.size(); at += sizeof digest) {
    uint64_t word = 0;
    if (bytes.size() - at >= sizeof word) {
      std::memcpy(&word, &bytes[at], sizeof word);
    } else {
      bytes.copy(reinterpret_cast<char*>(&word), sizeof word, at);
    }
    digest = mix(digest, word);
  }
  return digest;
}

template <typename T>
bool all_finite(const at::Tensor& host) {
  const std::span values(static_cast<const T*>(host.const_data_ptr()), host.numel());
  return std::ranges::all_of(values, [](T value) { return std::isfinite(value); });
}

bool is_finite(const at::Tensor& host) {
  if (host.scalar_type() == at::kFloat) return all_finite<float>(host);
  if (host.scalar_type() == at::kDouble) return all_finite<double>(host);
  return !host.is_floating_point() || all_finite<float>(host.detach().to(at::kFloat));
}

bool is_readable(const at::Tensor& tensor) {
  return tensor.defined() && tensor.layout() == at::kStrided && !tensor.is_meta();
}

std::vector<uint64_t> digests_of_rows(const Batch& batch) {
  std::vector<uint64_t> rows(batch.size());
  for (const auto& [name, tensor] : batch) {
    if (!is_readable(tensor) || tensor.dim() == 0 || tensor.size(0) != batch.size()) continue;
    const at::Tensor host = on_host(tensor);
    const std::string_view bytes = bytes_of(host);
    for (size_t i = 0; i < rows.size(); ++i) {
      const size_t width = bytes.size() / rows.size();
      rows[i] = digest_of(bytes.substr(i * width, width), rows[i]);
    }
  }
  return rows;
}

// From a few samples. Other datasets may do anything when they are read, so they are left alone.
std::optional<uint64_t> digest_of(Dataset* dataset) {
  if (dynamic_cast<TensorDataset*>(dataset) == nullptr || dataset->size() == 0) return std::nullopt;
  std::array<int64_t, 8> indices{};
  for (int64_t i = 0; i < std::ssize(indices); ++i)
    indices[i] = dataset->size() * i / std::ssize(indices);
  uint64_t digest = 0;
  for (const uint64_t row : digests_of_rows(dataset->get(indices))) digest = mix(digest, row);
  return digest;
}

int64_t bytes_in_metrics(const torch::nn::Module& module) {
  if (const auto* metric = module.as<Accumulator>()) return metric->kept_bytes();
  int64_t bytes = 0;
  for (const auto& child : module.children()) bytes += bytes_in_metrics(*child);
  return bytes;
}

}  // namespace

void Probe::on_fit_start() {
  bytes_before_fit_ = outlets_.gpu_bytes();
  named_parameters_ = 0;
}

void Probe::on_fit_end() {
  flush();
  if (const auto left = MemoryCheck::leftover(bytes_before_fit_, outlets_.gpu_bytes())) {
    outlets_.warn(*left);
  }
}

void Probe::measure_memory(int64_t step) {
  if (const int64_t bytes = outlets_.gpu_bytes(); bytes > 0)
    memory_.add(step, bytes - bytes_in_metrics_);
}

void Probe::note_non_finite(int64_t step, Kind kind, const std::string& name) {
  if (std::exchange(saw_non_finite_, true)) return;
  outlets_.observe({.non_finite = NonFiniteObservation{step, kind, name}});
}

void Probe::on_loss(int64_t step, const at::Tensor& loss) {
  if (is_readable(loss) && !is_finite(on_host(loss))) note_non_finite(step, Kind::kLoss);
}

void Probe::on_reduction(const std::vector<at::Tensor>& inputs, bool of_gradients) {
  if (!of_gradients) return;
  reduced_ = true;
  for (const at::Tensor& input : inputs) gradients_overflowed_ |= !is_finite(on_host(input));
}

void Probe::on_optimizer_step(int64_t step, const torch::nn::Module& module,
                              const Replicas& replicas) {
  StepObservation seen{.step = step,
                       .group = replicas.group,
                       .replicas = replicas.count,
                       .reduced = std::exchange(reduced_, false)};
  const bool overflowed = std::exchange(gradients_overflowed_, false);
  const auto parameters = module.named_parameters();
  for (const auto& entry : parameters) {
    const at::Tensor& parameter = entry.value();
    if (!is_readable(parameter) || lockstep::internal::is_placeholder(parameter)) {
      seen.parameters.push_back(0);
      continue;
    }
    const at::Tensor host = on_host(parameter);
    // An overflow counts only if it got into the parameters, since loss scaling makes many.
    if (!is_finite(host))
      note_non_finite(step - 1, overflowed ? Kind::kGradient : Kind::kParameter, entry.key());
    if (replicas.count < 2) continue;
    seen.parameters.push_back(digest_of(bytes_of(host)));
    if (is_readable(parameter.grad()))
      seen.gradients = digest_of(bytes_of(on_host(parameter.grad())), seen.gradients);
  }
  if (std::exchange(named_parameters_, parameters.size()) != parameters.size())
    seen.names = parameters.keys();
  if (replicas.count > 1) outlets_.observe({.step = std::move(seen)});
  if (outlets_.gpu_bytes() > 0) bytes_in_metrics_ = bytes_in_metrics(module);
}

void Probe::on_pass_start(int64_t step, const DataPass& pass) {
  on_pass_end(pass.training, /*whole=*/false);
  OpenPass& open = open_[pass.training] = {
      .observation = {.training = pass.training,
                      .epoch = pass.epoch,
                      .shard = pass.shard,
                      .shards = pass.shards,
                      .first_step = step,
                      .dataset_size = pass.dataset_size,
                      .shuffled = pass.shuffled,
                      .resumed = pass.resumed},
      .may_drop = pass.may_drop,
      .wants_rows = pass.shards > 1 && !std::exchange(rows_taken_[pass.training], true)};
  if (open.wants_rows && !pass.training) open.observation.dataset = digest_of(pass.dataset);
}

void Probe::on_samples(bool training, const Batch& batch, std::span<const int64_t> indices) {
  // Bounds what an endless stream can cost.
  constexpr size_t kMostRows = 1 << 16;
  const auto found = open_.find(training);
  if (found == open_.end()) return;
  PassObservation& pass = found->second.observation;
  if (training) pass.indices.insert(pass.indices.end(), indices.begin(), indices.end());
  const bool keeps_rows = found->second.wants_rows && pass.rows.size() < kMostRows;
  const bool by_contents = training && indices.empty() && pass.shards > 1;
  if (!keeps_rows && !by_contents) return;
  for (const uint64_t row : digests_of_rows(batch)) {
    if (keeps_rows) pass.rows.push_back(row);
    if (by_contents) pass.contents = mix(pass.contents, row);
  }
}

void Probe::on_pass_end(bool training, bool whole) {
  auto node = open_.extract(training);
  if (!node) return;
  PassObservation& pass = node.mapped().observation;
  if (whole) pass.may_drop = node.mapped().may_drop;
  if (training || node.mapped().wants_rows) outlets_.observe({.pass = std::move(pass)});
}

void Probe::on_noted_step(int64_t step, const torch::nn::Module& module, const StepNotes& notes,
                          int rank, int world_size) {
  if (!open_.contains(true) || open_[true].observation.epoch != notes.epoch) {
    on_pass_end(/*training=*/true, /*whole=*/true);
    on_pass_start(step - 1,
                  {.epoch = notes.epoch,
                   .shard = rank,
                   .shards = world_size,
                   .dataset_size = notes.samples.empty() ? std::nullopt : notes.dataset_size,
                   .shuffled = notes.shuffled,
                   .may_drop = std::ssize(notes.samples) * world_size - 1});
  }
  on_samples(/*training=*/true, notes.batch != nullptr ? *notes.batch : Batch(), notes.samples);
  on_loss(step - 1, notes.loss);
  on_optimizer_step(step, module, {.count = world_size});
  // The batch is still alive here, and its size may vary.
  int64_t bytes = outlets_.gpu_bytes();
  if (bytes == 0) return;
  for (const auto& [name, tensor] : notes.batch != nullptr ? *notes.batch : Batch()) {
    if (tensor.is_cuda()) bytes -= static_cast<int64_t>(tensor.nbytes());
  }
  memory_.add(step, bytes - bytes_in_metrics_);
}

void Probe::on_noted_validation(int64_t step, const Batch& batch, int rank, int world_size) {
  if (!open_.contains(false))
    on_pass_start(step, {.training = false, .shard = rank, .shards = world_size});
  on_samples(/*training=*/false, batch, {});
}

void Probe::flush() {
  for (const bool training : {true, false}) on_pass_end(training, /*whole=*/false);
  if (const auto growth = memory_.take_growth()) outlets_.warn(*growth);
}

}  // namespace lockstep::test::internal
