#include "lockstep/framework/host/internal/thrown.h"

#include <c10/util/Exception.h>
#include <fmt/format.h>

#include "lockstep/framework/errors.h"

namespace lockstep::internal {
namespace {

CallOutcome failure_on(int rank, const Thrown& thrown) {
  const char type = static_cast<char>(thrown.type);
  if (thrown.type == Thrown::Type::kPreempted) return {type + thrown.message};
  return {fmt::format("{}Rank {} failed: {}", type, rank, thrown.message)};
}

}  // namespace

Thrown Thrown::from(const std::exception_ptr& exception) {
  try {
    std::rethrow_exception(exception);
  } catch (const MisconfigurationError& error) {
    return {Type::kMisconfiguration, error.what()};
  } catch (const IoError& error) {
    return {Type::kIo, error.what()};
  } catch (const CheckpointError& error) {
    return {Type::kCheckpoint, error.what()};
  } catch (const Preempted& error) {
    return {Type::kPreempted, error.what()};
  } catch (const c10::OutOfMemoryError& error) {
    return {Type::kOutOfMemory, error.what_without_backtrace()};
  } catch (const c10::Error& error) {
    return {Type::kOther, error.what_without_backtrace()};
  } catch (const std::exception& error) {
    return {Type::kOther, error.what()};
  } catch (...) {
    return {Type::kOther, "It threw something that is not a std::exception."};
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

CallOutcome CallOutcome::of_failure(int rank, const std::exception_ptr& failure) {
  return failure_on(rank, Thrown::from(failure));
}

CallOutcome CallOutcome::of_failure(int rank, const std::string& message) {
  return failure_on(rank, {.message = message});
}

std::string CallOutcome::result() const {
  if (failed()) Thrown{static_cast<Thrown::Type>(encoded.front()), encoded.substr(1)}.rethrow();
  return encoded.substr(1);
}

}  // namespace lockstep::internal
