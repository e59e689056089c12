#include "lockstep/framework/checkpoint/internal/together.h"

#include <fmt/format.h>

#include "lockstep/framework/collectives/internal/agreement.h"
#include "lockstep/framework/errors.h"
#include "lockstep/framework/host/internal/thrown.h"

namespace lockstep::internal {
namespace {

/// The `result` of `rank`, unless that has failed.
std::string outcome_of(int rank, const std::string& result, const std::exception_ptr& own,
                       const Communicator& ranks, std::string_view purpose, CallSite site) {
  const CallOutcome sent =
      own ? CallOutcome::of_failure(rank, own) : CallOutcome::of_result(result);
  const CallOutcome outcome{ranks.broadcast_text(sent.encoded, rank, purpose, site)};
  if (own && ranks.rank() == rank) std::rethrow_exception(own);
  return outcome.result();
}

}  // namespace

std::exception_ptr failure_of(const std::function<void()>& action) try {
  action();
  return nullptr;
} catch (const std::exception&) {
  return std::current_exception();
}

Saved open_saved(const std::filesystem::path& path, const Communicator& ranks) {
  Saved saved;
  std::string seen;
  const std::exception_ptr failure = failure_of([&] {
    saved = open_saved(path);
    seen = fmt::format("checksum {:016x}", saved.fingerprint);
    if (saved.is_lockstep_checkpoint() && saved.contents.contains("global_step")) {
      seen += fmt::format(", step {}", saved.contents.get<int64_t>("global_step"));
    }
  });
  if (failure) seen = Thrown::from(failure).message;
  if (const auto differs = first_difference(seen, ranks, "same checkpoint")) {
    throw CheckpointError(fmt::format(
        "The ranks read different checkpoints as {}. Put it on a file system that all nodes "
        "share, or copy it to each.\n  rank 0: {}\n  rank {}: {}",
        path.string(), differs->first, differs->rank, differs->other));
  }
  if (failure) std::rethrow_exception(failure);
  return saved;
}

void on_rank_zero(const Communicator& ranks, std::string_view purpose, CallSite site,
                  const std::function<void()>& action) {
  outcome_of(0, "", ranks.rank() == 0 ? failure_of(action) : nullptr, ranks, purpose, site);
}

std::string from_rank_zero(const Communicator& ranks, std::string_view purpose, CallSite site,
                           const std::function<std::string()>& find) {
  std::string found;
  const auto failure = ranks.rank() == 0 ? failure_of([&] { found = find(); }) : nullptr;
  return outcome_of(0, found, failure, ranks, purpose, site);
}

void on_every_rank(const Communicator& ranks, std::string_view purpose, CallSite site,
                   const std::function<void()>& action) {
  const std::exception_ptr failure = failure_of(action);
  const double vote = failure ? ranks.rank() : ranks.world_size();
  const auto first =
      static_cast<int>(ranks.reduce_numbers({vote}, Communicator::Op::MIN, purpose, site)[0]);
  if (first < ranks.world_size()) outcome_of(first, "", failure, ranks, purpose, site);
}

}  // namespace lockstep::internal
