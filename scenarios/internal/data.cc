#include "lockstep/scenarios/internal/data.h"

#include <cmath>

#include <ATen/ATen.h>
#include <ATen/CPUGeneratorImpl.h>
#include <fmt/format.h>

#include "lockstep/framework/errors.h"
#include "lockstep/framework/internal/digest.h"
#include "lockstep/scenarios/internal/fields.h"

namespace lockstep::test::internal {
namespace {

using lockstep::internal::Digest;

constexpr std::array kSplits{"train", "val", "test"};
constexpr int64_t kUsualSamples = 64;
constexpr int64_t kUsualBatchSize = 2;
constexpr int64_t kUsualSequence = 16;

Batch converted(const Batch& batch, bool in_double) {
  return batch.map([&](const at::Tensor& tensor) {
    return tensor.is_floating_point() ? tensor.to(in_double ? at::kDouble : at::kFloat) : tensor;
  });
}

at::Tensor matrix(const Json& rows, int64_t width) {
  std::vector<double> values;
  for (const Json& row : rows) {
    for (const Json& value : row)
      values.push_back(value.get<double>());  // A number is a row of one.
  }
  return at::tensor(values, at::kDouble).view({std::ssize(rows), width});
}

void check_rows(const Document& document, const std::string& path, const Json& rows,
                int64_t width) {
  for (size_t i = 0; i < rows.size(); ++i) {
    if (std::ssize(rows[i]) == width) continue;
    const std::string row = fmt::format("{}[{}]", path, i);
    document.refuse(
        row, fmt::format("{} has {} values, but the model needs {}.", row, rows[i].size(), width));
  }
}

void check_tokens(const Document& document, const std::string& path, const Json& rows,
                  int64_t vocabulary, bool may_be_ignored) {
  for (size_t i = 0; i < rows.size(); ++i) {
    for (const Json& value : rows[i]) {
      const auto id = value.get<double>();
      if (id == std::floor(id) && id >= 0 && id < static_cast<double>(vocabulary)) continue;
      if (may_be_ignored && id == kIgnoredTarget) continue;
      document.refuse(path, fmt::format("{}[{}] has {}, but a token must be from 0 to {}{}.", path,
                                        i, id, vocabulary - 1, may_be_ignored ? ", or -100" : ""));
    }
  }
}

void check_given(const Document& document, const std::string& path, const Json& split,
                 const DataShape& shape) {
  if (!split.contains("inputs") || !split.contains("targets")) {
    document.refuse(path, path + " needs both inputs and targets.");
  }
  const Json& targets = split["targets"];
  if (split["inputs"].size() != targets.size()) {
    document.refuse(path, fmt::format("{} has {} inputs and {} targets.", path,
                                      split["inputs"].size(), targets.size()));
  }
  check_rows(document, path + ".inputs", split["inputs"], shape.inputs);
  check_rows(document, path + ".targets", targets, shape.classes ? 1 : shape.outputs);
  if (shape.vocabulary > 0) {
    check_tokens(document, path + ".inputs", split["inputs"], shape.vocabulary, false);
    check_tokens(document, path + ".targets", targets, shape.vocabulary, true);
  }
  for (size_t i = 0; shape.classes && i < targets.size(); ++i) {
    const auto label = targets[i].front().get<double>();
    if (label >= 0 && label < static_cast<double>(shape.outputs) && label == std::floor(label))
      continue;
    document.refuse(path + ".targets",
                    fmt::format("{}.targets[{}] is {}, but must be a class from 0 to {}.", path, i,
                                label, shape.outputs - 1));
  }
}

}  // namespace

int64_t batch_size_of(const Document& document) {
  return section(document.root, "data").value("batch_size", kUsualBatchSize);
}

int64_t sequence_of(const Document& document) {
  const Json& data = section(document.root, "data");
  if (data.contains("sequence")) return data["sequence"].get<int64_t>();
  for (const char* name : kSplits) {
    const Json& rows = section(section(data, name), "inputs");
    if (!rows.empty()) return std::max<int64_t>(std::ssize(rows[0]), 1);
  }
  return kUsualSequence;
}

void check_data(const Document& document, const DataShape& shape) {
  const Json& data = section(document.root, "data");
  if (data.contains("sequence") && shape.vocabulary == 0) {
    document.refuse("data.sequence", "sequence counts tokens, but the model is no transformer.");
  }
  for (const char* name : kSplits) {
    const Json& split = section(data, name);
    const std::string path = fmt::format("data.{}", name);
    const bool given = split.contains("inputs") || split.contains("targets");
    const bool stream = split.contains("batches_per_rank");
    if (int{given} + int{stream} + int{split.contains("samples")} > 1) {
      document.refuse(path, path + " must have only one of samples, inputs and batches_per_rank.");
    }
    if (given) check_given(document, path, split, shape);
    const int64_t rows =
        stream ? data.value("batch_size", kUsualBatchSize) : split.value("samples", kUsualSamples);
    const int64_t teacher = shape.vocabulary > 0 ? 0 : shape.inputs * shape.outputs;
    if (!given && document.holds_values &&
        std::max(rows * (shape.inputs + shape.outputs), teacher) > kMaxDataValues) {
      document.refuse(path, fmt::format("{} would hold more than {} values, with {} samples of {} "
                                        "inputs and {} outputs.",
                                        path, kMaxDataValues, rows, shape.inputs, shape.outputs));
    }
  }
}

ScenarioData::ScenarioData(const Document& document, const DataShape& shape)
    : spec_(section(document.root, "data")),
      shape_(shape),
      seed_(document.root.value("job_seed", uint64_t{0})) {
  // There is something to learn: a linear function of the inputs, or each token's successor.
  const at::Generator generator = at::detail::createCPUGenerator(Digest().add(seed_).value());
  teacher_ = shape.vocabulary > 0
                 ? at::randperm(shape.vocabulary, generator, at::kLong)
                 : at::randn({shape.inputs, shape.outputs}, generator) / std::sqrt(shape.inputs);
  if (!spec_.contains("train")) spec_["train"] = Json::object();
  for (const char* name : kSplits) {
    if (!spec_.contains(name) || spec_[name].contains("batches_per_rank")) continue;
    const Json& split = spec_[name];
    Batch all;
    if (split.contains("inputs")) {
      const at::Tensor targets = matrix(split["targets"], shape.classes ? 1 : shape.outputs);
      all = {{"inputs", matrix(split["inputs"], shape.inputs)},
             {"targets", shape.classes ? targets.squeeze(1).to(at::kLong) : targets}};
      if (shape.vocabulary > 0)
        all = all.map([](const at::Tensor& ids) { return ids.to(at::kLong); });
    } else {
      all = generate(split.value("samples", kUsualSamples), Digest().add(seed_).add(name).value());
    }
    // Generated values are float32, and the Trainer converts each batch if it needs to.
    tensors_[{name, true}] = all;
    tensors_[{name, false}] = converted(all, /*in_double=*/false);
  }
}

Batch ScenarioData::generate(int64_t samples, uint64_t seed) const {
  if (shape_.vocabulary > 0) {
    const at::Tensor ids = at::randint(shape_.vocabulary, {samples, shape_.inputs},
                                       at::detail::createCPUGenerator(seed), at::kLong);
    return {{"inputs", ids}, {"targets", teacher_.take(ids)}};
  }
  const at::Tensor inputs =
      at::randn({samples, shape_.inputs}, at::detail::createCPUGenerator(seed));
  const at::Tensor scores = inputs.mm(teacher_);
  return {{"inputs", inputs}, {"targets", shape_.classes ? scores.argmax(1) : scores}};
}

Stream ScenarioData::stream(const std::string& split, bool in_double) const {
  return [this, split, in_double](const Shard& shard) -> BatchSource {
    const Json& lengths = spec_[split]["batches_per_rank"];
    if (std::ssize(lengths) != shard.world_size) {
      throw MisconfigurationError(
          fmt::format("data.{}.batches_per_rank has {} entries, but {} ranks read data.", split,
                      lengths.size(), shard.world_size));
    }
    const Digest seed = Digest().add(seed_).add(split).add(shard.rank);
    const auto length = lengths[shard.rank].get<int64_t>();
    return [this, seed, length, in_double, index = int64_t{0}]() mutable -> std::optional<Batch> {
      if (index == length) return std::nullopt;
      const int64_t samples = spec_.value("batch_size", kUsualBatchSize);
      return converted(generate(samples, Digest(seed).add(index++).value()), in_double);
    };
  };
}

std::optional<DataLoader> ScenarioData::loader(const std::string& split, bool in_double) const {
  if (!spec_.contains(split)) return std::nullopt;
  if (spec_[split].contains("batches_per_rank")) return DataLoader(stream(split, in_double));
  return DataLoader(tensors_.at({split, in_double}),
                    {.batch_size = spec_.value("batch_size", kUsualBatchSize),
                     .shuffle = split == "train" && spec_.value("shuffle", false)});
}

}  // namespace lockstep::test::internal
