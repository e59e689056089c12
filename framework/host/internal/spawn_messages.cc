#include "lockstep/framework/host/internal/spawn_messages.h"

#include <c10/util/Exception.h>
#include <fmt/format.h>

#include "lockstep/framework/errors.h"

namespace lockstep::internal {

SpawnOutcome SpawnOutcome::of_failure(int rank, const std::string& message) {
  return {fmt::format("ERank {} failed: {}", rank, message)};
}

SpawnOutcome SpawnOutcome::of_failure(int rank, const std::exception_ptr& failure) {
  const auto typed = [rank](char type, const std::exception& error) {
    SpawnOutcome outcome = of_failure(rank, error.what());
    outcome.encoded.front() = type;
    return outcome;
  };
  try {
    std::rethrow_exception(failure);
  } catch (const MisconfigurationError& error) {
    return typed('M', error);
  } catch (const IoError& error) {
    return typed('I', error);
  } catch (const CheckpointError& error) {
    return typed('C', error);
  } catch (const Preempted& error) {
    return {fmt::format("P{}", error.what())};
  } catch (const c10::Error& error) {
    return of_failure(rank, error.what_without_backtrace());
  } catch (const std::exception& error) {
    return of_failure(rank, error.what());
  } catch (...) {
    return of_failure(rank, "It threw something that is not a std::exception.");
  }
}

std::string SpawnOutcome::result() const {
  std::string text = encoded.substr(1);
  switch (encoded.front()) {
    case 'R':
      return text;
    case 'M':
      throw MisconfigurationError(text);
    case 'I':
      throw IoError(text);
    case 'C':
      throw CheckpointError(text);
    case 'P':
      throw Preempted(text);
    default:
      throw Error(text);
  }
}

}  // namespace lockstep::internal
