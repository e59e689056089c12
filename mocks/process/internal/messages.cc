#include "lockstep/mocks/process/internal/messages.h"

#include <algorithm>

#include "lockstep/framework/errors.h"
#include "lockstep/framework/state/pickle.h"

namespace lockstep::test::internal {
namespace {

using Weights = std::vector<std::pair<std::string, std::string>>;

auto own_fields(ProcessRecord& record) {
  return std::tie(record.job, record.step, record.batches_started, record.data_ran_out,
                  record.cut_off, record.own_gpus, record.gpus_touched, record.last_collective_gpu,
                  record.barrier_devices, record.peak_gpu_bytes, record.weights_digest,
                  record.metrics);
}

}  // namespace

Thrown Thrown::from(const std::exception_ptr& exception) {
  const auto typed = [&](Type type) { return Thrown{type, classify(exception).message}; };
  try {
    std::rethrow_exception(exception);
  } catch (const MisconfigurationError&) {
    return typed(Type::kMisconfiguration);
  } catch (const IoError&) {
    return typed(Type::kIo);
  } catch (const CheckpointError&) {
    return typed(Type::kCheckpoint);
  } catch (const Preempted&) {
    return typed(Type::kPreempted);
  } catch (const c10::OutOfMemoryError&) {
    return typed(Type::kOutOfMemory);
  } catch (...) {
    return typed(Type::kOther);
  }
}

void Thrown::rethrow() const {
  switch (type) {
    case Type::kMisconfiguration:
      throw MisconfigurationError(message);
    case Type::kIo:
      throw IoError(message);
    case Type::kCheckpoint:
      throw CheckpointError(message);
    case Type::kPreempted:
      throw Preempted(message);
    case Type::kOutOfMemory:
      C10_THROW_ERROR(OutOfMemoryError, message);
    case Type::kOther:
      break;
  }
  throw Error(message);
}

std::string take_record_update(Process& process) {
  ProcessRecord& record = process.record;
  record.peak_gpu_bytes = std::max(record.peak_gpu_bytes, process.gpus().peak_bytes());
  Weights weights;
  for (const auto& [name, tensor] : std::exchange(record.weights, {})) {
    weights.emplace_back(name, to_bytes(tensor));
  }
  return pack(own_fields(record),
              record.gpu_bytes_at_exit.value_or(process.gpus().allocated_bytes()),
              std::exchange(record.output, {}), std::exchange(record.warnings, {}), weights);
}

void apply_record_update(std::string_view& in, ProcessRecord& record) {
  auto own = own_fields(record);
  take_into(in, own);
  record.gpu_bytes_at_exit = take<int64_t>(in);
  record.output += take<std::string>(in);
  std::ranges::move(take<std::vector<Warning>>(in), std::back_inserter(record.warnings));
  const auto weights = take<Weights>(in);
  if (!weights.empty()) record.weights.clear();
  for (const auto& [name, bytes] : weights) {
    record.weights.emplace_back(name, from_bytes(bytes).toTensor());
  }
}

}  // namespace lockstep::test::internal
