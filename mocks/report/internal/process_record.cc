#include "lockstep/mocks/report/internal/process_record.h"

#include <c10/util/Exception.h>

#include "lockstep/framework/errors.h"

namespace lockstep::test::internal {

Failure classify(const std::exception_ptr& exception) {
  try {
    std::rethrow_exception(exception);
  } catch (const MisconfigurationError& error) {
    return {Outcome::kMisconfigured, error.what()};
  } catch (const Preempted& error) {
    return {Outcome::kPreempted, error.what()};
  } catch (const c10::OutOfMemoryError& error) {
    return {Outcome::kOutOfMemory, error.what_without_backtrace()};
  } catch (const c10::Error& error) {
    return {Outcome::kCrashed, error.what_without_backtrace()};
  } catch (const std::exception& error) {
    return {Outcome::kCrashed, error.what()};
  } catch (...) {
    return {Outcome::kCrashed, "It threw something that is not a std::exception."};
  }
}

}  // namespace lockstep::test::internal
