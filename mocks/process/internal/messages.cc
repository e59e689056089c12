#include "lockstep/mocks/process/internal/messages.h"

#include <algorithm>

#include "lockstep/framework/state/pickle.h"

namespace lockstep::test::internal {
namespace {

using Weights = std::vector<std::pair<std::string, std::string>>;

auto own_fields(ProcessRecord& record) {
  return std::tie(record.job, record.step, record.batches_started, record.data_ran_out,
                  record.cut_off, record.own_gpus, record.gpus_touched, record.last_collective_gpu,
                  record.last_collective_device, record.barrier_devices, record.peak_gpu_bytes,
                  record.weights_digest, record.metrics);
}

}  // namespace

std::string take_record_update(Rank& rank) {
  rank.note_races();
  ProcessRecord& record = rank.record;
  record.peak_gpu_bytes = std::max(record.peak_gpu_bytes, rank.gpus().peak_bytes());
  Weights weights;
  for (const auto& [name, tensor] : std::exchange(record.weights, {})) {
    weights.emplace_back(name, to_bytes(tensor));
  }
  return pack(own_fields(record), record.gpu_bytes_at_exit.value_or(rank.gpus().allocated_bytes()),
              std::exchange(record.output, {}), std::exchange(record.warnings, {}), weights);
}

void apply_record_update(std::string_view& in, ProcessRecord& record) {
  auto own = own_fields(record);
  lockstep::internal::take_into(in, own);
  record.gpu_bytes_at_exit = take<int64_t>(in);
  record.output += take<std::string>(in);
  std::ranges::move(take<std::vector<Warning>>(in), std::back_inserter(record.warnings));
  const auto weights = take<Weights>(in);
  if (!weights.empty()) record.weights.clear();
  for (const auto& [name, bytes] : weights) {
    record.weights.emplace_back(name, from_bytes(bytes).toTensor());
  }
}

std::string hand_over_record(ProcessRecord& record) {
  return pack(own_fields(record),
              record.weights_digest.empty() ? std::nullopt : record.gpu_bytes_at_exit);
}

void take_over_record(std::string_view in, ProcessRecord& record) {
  auto own = std::tuple_cat(own_fields(record), std::tie(record.gpu_bytes_at_exit));
  lockstep::internal::take_into(in, own);
}

}  // namespace lockstep::test::internal
