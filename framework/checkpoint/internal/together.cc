#include "lockstep/framework/checkpoint/internal/file.h"

#include <fmt/format.h>

#include "lockstep/framework/collectives/internal/agreement.h"
#include "lockstep/framework/errors.h"
#include "lockstep/framework/host/host.h"
#include "lockstep/framework/host/internal/thrown.h"
#include "lockstep/framework/internal/digest.h"
#include "lockstep/framework/state/internal/archive.h"
#include "lockstep/framework/state/pickle.h"

namespace lockstep::internal {
namespace {

State parse_dictionary(std::string_view bytes, const std::filesystem::path& path) {
  const State file(from_bytes(bytes, path.string()), path.string());
  if (file.contains(kFormatKey) && file.get<int64_t>(kFormatKey) > kFormatVersion) {
    throw CheckpointError(fmt::format(
        "Cannot load {}: it has format version {}, and this Lockstep reads up to {}. Upgrade.",
        path.string(), file.get<int64_t>(kFormatKey), kFormatVersion));
  }
  return file;
}

}  // namespace

State read_dictionary(const std::filesystem::path& path) {
  return parse_dictionary(current_host().read_file(path), path);
}

State read_dictionary(const std::filesystem::path& path, const Communicator& ranks) {
  State file;
  std::string seen;
  std::exception_ptr failure;
  try {
    const std::string bytes = current_host().read_file(path);
    file = parse_dictionary(bytes, path);
    seen = fmt::format("checksum {:016x}", Digest().add(directory_of(bytes)).value());
    if (file.contains(kFormatKey))
      seen += fmt::format(", step {}", file.get<int64_t>("global_step"));
  } catch (const Error& error) {
    seen = error.what();
    failure = std::current_exception();
  }
  if (const auto differs = first_difference(seen, ranks, "same checkpoint")) {
    throw CheckpointError(fmt::format(
        "The ranks read different checkpoints as {}. Put it on a file system that all nodes "
        "share, or copy it to each.\n  rank 0: {}\n  rank {}: {}",
        path.string(), differs->first, differs->rank, differs->other));
  }
  if (failure) std::rethrow_exception(failure);
  return file;
}

void write_dictionary(const std::filesystem::path& path, const State& contents,
                      DeferredTensors& deferred, const Communicator& ranks, bool may_write,
                      CallSite site) {
  if (ranks.rank() != 0) deferred.fetch_all();
  on_rank_zero(ranks, kSavePurpose, site, [&] {
    if (!may_write) return;
    try {
      write_atomically(current_host().files(), path, [&](const ByteSink& sink) {
        write_archive(contents.value(), deferred, sink);
      });
    } catch (const std::exception&) {
      deferred.fetch_all();  // The other ranks are still sending.
      throw;
    }
  });
}

void naming_file(const std::filesystem::path& path, const std::function<void()>& action) {
  try {
    action();
  } catch (const CheckpointError& error) {
    if (std::string_view(error.what()).starts_with("Cannot load ")) throw;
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
