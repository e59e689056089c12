#include "lockstep/mocks/internal/checks/probe.h"

#include <bit>

#include <ATen/ATen.h>
#include <ATen/record_function.h>
#include <torch/nn/module.h>

#include "lockstep/framework/data/dataset.h"
#include "lockstep/framework/metrics/accumulator.h"
#include "lockstep/mocks/internal/checks/parameter_layout.h"
#include "lockstep/mocks/internal/checks/tensor_digest.h"

namespace lockstep::test::internal {
namespace {

using Kind = NonFiniteObservation::Kind;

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
std::optional<uint64_t> digest_of_dataset(Dataset* dataset) {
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
  models_.clear();
  last_model_.reset();
  batches_ = 0;
  loop_.stop();
}

void Probe::on_fit_end() {
  flush();
  if (const auto left = MemoryCheck::leftover(bytes_before_fit_, outlets_.gpu_bytes())) {
    outlets_.warn(*left);
  }
}

void Probe::on_train_batch(int64_t step, const GpuProcess& gpus) {
  if (const int64_t bytes = outlets_.gpu_bytes(); bytes > 0)
    memory_.add(step, bytes - bytes_in_metrics_);
  // Ranks that share a stream of random numbers go on sharing it, so a few batches show that.
  const auto pass = open_.find(true);
  generators_.reset();
  if (std::has_single_bit(++batches_) && pass != open_.end() && pass->second.observation.shards > 1)
    generators_.emplace(gpus);
}

void Probe::on_training_step(const GpuProcess& gpus) {
  // A stream may draw all ranks' samples on purpose, and keep its own.
  if (generators_ && !open_[true].observation.dataset_size) forget_draws(gpus);
}

void Probe::note_draws() {
  if (generators_ && draws_ == 0) draws_ = generators_->drawn_from();
}

void Probe::forget_draws(const GpuProcess& gpus) {
  if (generators_) generators_.emplace(gpus);
}

// What is drawn later, such as noise on the gradients, must be the same on all replicas.
void Probe::end_forward_pass() {
  note_draws();
  generators_.reset();
}

void Probe::note_non_finite(int64_t step, Kind kind, const std::string& name) {
  if (std::exchange(saw_non_finite_, true)) return;
  outlets_.observe({.non_finite = NonFiniteObservation{step, kind, name}});
}

void Probe::on_loss(int64_t step, const at::Tensor& loss) {
  end_forward_pass();
  if (is_readable(loss) && !is_finite(on_host(loss))) note_non_finite(step, Kind::kLoss);
}

void Probe::on_reduction(const std::vector<at::Tensor>& inputs, bool of_gradients) {
  if (!of_gradients) return;
  reduced_ = true;
  loop_.on_reduction(inputs);
  for (const at::Tensor& input : inputs) gradients_overflowed_ |= !is_finite(on_host(input));
}

void Probe::on_optimizer_step(int64_t step, const torch::nn::Module& module,
                              const Replicas& replicas) {
  end_forward_pass();
  const Parameters parameters = module.named_parameters();
  const auto [entry, is_new] = models_.try_emplace(parameters.size());
  if (is_new) entry->second.layout = layout_of_replica(parameters);
  for (size_t i = 0; is_new && i < parameters.size(); ++i) {
    if (std::ranges::count(replicas.slices, parameters[i].key()) > 0)
      entry->second.layout.parameters[i].origin = replicas.slice + 1;
  }
  check_step(step, module, parameters, replicas, entry->first,
             {.meant_to_change = !optimizers_.empty(), .optimizers = optimizers_});
  optimizers_.clear();
}

void Probe::check_step(int64_t step, const torch::nn::Module& module, const Parameters& parameters,
                       const Replicas& compared, uint64_t key, UpdateWatch::Step update) {
  Model& model = models_.at(key);
  StepObservation seen{.step = step,
                       .group = compared.group,
                       .group_size = compared.count,
                       .reduced = std::exchange(reduced_, false),
                       .draws = std::exchange(draws_, 0)};
  const bool overflowed = std::exchange(gradients_overflowed_, false);
  seen.parameters.resize(parameters.size());
  seen.gradients.resize(parameters.size());
  for (size_t i = 0; i < parameters.size(); ++i) {
    const at::Tensor& parameter = parameters[i].value();
    if (!has_values(parameter)) continue;
    const at::Tensor host = on_host(parameter);
    // An overflow counts only if it got into the parameters, since loss scaling makes many.
    if (!is_finite(host)) {
      note_non_finite(step - 1, overflowed ? Kind::kGradient : Kind::kParameter,
                      parameters[i].key());
    }
    seen.parameters[i] = digest_of(bytes_of(host));
    if (compared.count > 1 && is_readable(parameter.grad()))
      seen.gradients[i] = digest_of(bytes_of(on_host(parameter.grad())));
  }
  update.meant_to_change &= !overflowed;
  model.updates.add(parameters, seen.parameters, update);

  if (std::exchange(last_model_, key) != key) seen.layout = model.layout;
  if (compared.count > 1 || seen.layout) outlets_.observe({.step = std::move(seen)});
  if (outlets_.gpu_bytes() > 0) bytes_in_metrics_ = bytes_in_metrics(module);
}

void Probe::check_noted_step(int64_t step, const torch::nn::Module& module, const StepNotes& notes,
                             int rank, int world_size) {
  const Parameters parameters = module.named_parameters();
  const Told told(notes, rank, world_size);
  const uint64_t key = told.digest_with(parameters);
  const bool is_new = !models_.contains(key);
  if (is_new) {
    Model model{told.is_empty() ? infer_layout(parameters, loop_, reduced_)
                                : told.layout_of(parameters)};
    model.layout.smallest_subgroup = smallest_subgroup_;
    if (loop_.saw_change_in(parameters.values())) model.updates.note_change();
    models_.emplace(key, std::move(model));
  }
  draws_ = loop_.end_step();
  if (!is_new) loop_.stop();
  check_step(step, module, parameters, told.compared(), key, {.loss = notes.loss});
}

void Probe::on_unnoted_step(int64_t step, const Parameters& parameters,
                            std::span<const uint64_t> origins, const Replicas& optimizer,
                            const std::string& place) {
  const at::DisableRecordFunctionGuard unwatched;
  const uint64_t key = mix(optimizer.group, parameters.size());
  const auto [entry, is_new] = models_.try_emplace(key);
  if (is_new) {
    ParameterLayout& layout = entry->second.layout = infer_layout(parameters, loop_, reduced_);
    layout.source = ParameterLayout::Source::kUnmodified;
    layout.place = place;
    layout.smallest_subgroup = smallest_subgroup_;
    for (size_t i = 0; i < origins.size(); ++i) {
      ParameterFacts& facts = layout.parameters.at(i);
      if (origins[i] != 0) facts = {facts.name, facts.shape, origins[i]};
    }
  } else {
    loop_.stop();
  }
  static const torch::nn::Module kNoMetrics;
  check_step(step, kNoMetrics, parameters, optimizer, key, {.meant_to_change = false});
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
  if (open.wants_rows && !pass.training) open.observation.dataset = digest_of_dataset(pass.dataset);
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
  const at::DisableRecordFunctionGuard unwatched;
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
  check_noted_step(step, module, notes, rank, world_size);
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
  for (auto& [key, model] : models_) {
    if (const auto idle = model.updates.take_warning()) outlets_.warn(*idle);
  }
  optimizers_.clear();
}

}  // namespace lockstep::test::internal
