#include "lockstep/framework/checkpoint/internal/file.h"

#include <fmt/format.h>

#include "lockstep/framework/errors.h"
#include "lockstep/framework/host/host.h"
#include "lockstep/framework/host/internal/thrown.h"
#include "lockstep/framework/state/pickle.h"

namespace lockstep::internal {

State read_dictionary(const std::filesystem::path& path) {
  const State file(from_bytes(current_host().read_file(path), path.string()), path.string());
  if (file.contains(kFormatKey) && file.get<int64_t>(kFormatKey) > kFormatVersion) {
    throw CheckpointError(fmt::format(
        "Cannot load {}: it has format version {}, and this Lockstep reads up to {}. Upgrade.",
        path.string(), file.get<int64_t>(kFormatKey), kFormatVersion));
  }
  return file;
}

void naming_file(const std::filesystem::path& path, const std::function<void()>& action) {
  try {
    action();
  } catch (const CheckpointError& error) {
    throw CheckpointError(fmt::format("Cannot load {}. {}", path.string(), error.what()));
  }
}

void on_rank_zero(const Communicator& ranks, std::string_view purpose, CallSite site,
                  const std::function<void()>& action) {
  std::exception_ptr failure;
  try {
    if (ranks.rank() == 0) action();
  } catch (const std::exception&) {
    failure = std::current_exception();
  }
  const CallOutcome own =
      failure ? CallOutcome::of_failure(0, failure) : CallOutcome::of_result("");
  const CallOutcome outcome{ranks.broadcast_text(own.encoded, 0, purpose, site)};
  if (failure) std::rethrow_exception(failure);
  outcome.result();
}

}  // namespace lockstep::internal
