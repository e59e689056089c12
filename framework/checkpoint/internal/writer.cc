#include "lockstep/framework/checkpoint/internal/writer.h"

#include <ATen/ATen.h>

#include "lockstep/framework/checkpoint/internal/folder.h"
#include "lockstep/framework/checkpoint/internal/together.h"
#include "lockstep/framework/errors.h"
#include "lockstep/framework/host/host.h"
#include "lockstep/framework/host/internal/thrown.h"
#include "lockstep/framework/state/internal/archive.h"

namespace lockstep::internal {
namespace {

void write_one_file(FileSystem& files, const std::filesystem::path& path, const State& contents,
                    DeferredTensors& deferred) {
  const auto put = [&] {
    write_atomically(files, path, [&](const ByteSink& sink) {
      write_archive(contents.value(), deferred, sink);
    });
  };
  if (!files.is_folder(path)) return put();
  require_replaceable(files, path);
  replace_checkpoint(files, path, put);
}

State whole_copy_on_host(const State& contents, DeferredTensors& deferred) {
  std::map<const void*, at::Tensor> fetched;
  deferred.fetch_all([&](const at::Tensor& stand_in, const at::Tensor& values) {
    fetched[stand_in.storage().unsafeGetStorageImpl()] = host_copy(values).view(stand_in.sizes());
  });
  return State(map_tensors(contents.value(), [&](const at::Tensor& tensor) {
    const auto found = fetched.find(tensor.storage().unsafeGetStorageImpl());
    return found != fetched.end() ? found->second : host_copy(tensor);
  }));
}

}  // namespace

/// Between start() and the end of `wait`, only the writing thread touches its results.
struct CheckpointWriter::Write {
  Write(SaveRequest given, Communicator all, bool is_sharded)
      : request(std::move(given)), ranks(std::move(all)), sharded(is_sharded) {
    for (const std::filesystem::path& path : {request.path, request.copy}) {
      if (path.empty() && !paths.empty()) continue;
      paths.push_back(path.has_filename() ? path : path.parent_path());
    }
    completed.resize(paths.size());
  }

  /// On the one rank that has put paths[i] in place.
  void note_completed(size_t i) {
    completed[i] = 1;
    if (i != 0) return;
    removal_failure = failure_of([&] {
      for (const std::filesystem::path& old : request.displaces) remove_checkpoint(files, old);
    });
  }

  void complete_folder(size_t i) {
    ShardWriter::complete(files, paths[i], ranks.world_size());
    note_completed(i);
  }

  void conclude() {
    const auto rethrow = [&] {
      if (failure) std::rethrow_exception(failure);
    };
    if (sharded || paths.size() > 1) {
      completed =
          ranks.reduce_numbers(completed, Communicator::Op::MAX, kSavePurpose, request.site);
    }
    if (!sharded) return on_rank_zero(ranks, kSavePurpose, request.site, rethrow);
    if (std::ranges::count(completed, 0) > 0) {
      on_every_rank(ranks, kSavePurpose, request.site, rethrow);
      // A network file system may have hidden the last receipts from every rank for a while.
      for (size_t i = 0; i < paths.size(); ++i) {
        if (completed[i] != 0) continue;
        on_rank_zero(ranks, kSavePurpose, request.site, [&] { complete_folder(i); });
        completed[i] = 1;
      }
    }
  }

  SaveRequest request;
  Communicator ranks;
  bool sharded;
  FileSystem& files = current_host().files();
  std::vector<std::filesystem::path> paths;
  std::function<void()> wait;

  std::vector<double> completed;
  std::exception_ptr failure;
  std::exception_ptr removal_failure;
};

CheckpointWriter::CheckpointWriter() = default;
CheckpointWriter::~CheckpointWriter() { abandon(); }

void CheckpointWriter::write_single(SaveRequest request, const State& contents,
                                    DeferredTensors& deferred, const Communicator& ranks,
                                    bool background) {
  finish();
  const auto write = std::make_shared<Write>(std::move(request), ranks, /*sharded=*/false);
  if (ranks.rank() != 0 || !write->request.writes) {
    deferred.fetch_all();
    current_ = write;
  } else if (background) {
    const auto work = [write, copy = whole_copy_on_host(contents, deferred)] {
      for (size_t i = 0; i < write->paths.size(); ++i) {
        DeferredTensors none;
        write_one_file(write->files, write->paths[i], copy, none);
        write->note_completed(i);
      }
    };
    start(write, work, background);
  } else {
    const auto work = [&] {
      write_one_file(write->files, write->paths[0], contents, deferred);
      write->note_completed(0);
    };
    start(write, work, background);
    deferred.fetch_all();  // After a failure the other ranks are still sending.
  }
  if (!background) finish();
}

void CheckpointWriter::write_sharded(SaveRequest request, ShardWriter shards,
                                     const Communicator& ranks, bool background) {
  finish();
  if (!request.writes) return;
  const auto write = std::make_shared<Write>(std::move(request), ranks, /*sharded=*/true);
  on_every_rank(ranks, kSavePurpose, write->request.site, [&] {
    for (const std::filesystem::path& path : write->paths) {
      if (ranks.rank() == 0) ShardWriter::prepare(write->files, path);
    }
    if (background) shards.copy_to_host();
  });
  auto work = [write, shards = std::move(shards)] {
    for (size_t i = 0; i < write->paths.size(); ++i) {
      if (shards.write(write->files, write->paths[i])) write->complete_folder(i);
    }
  };
  start(write, std::move(work), background);
  if (!background) finish();
}

void CheckpointWriter::start(std::shared_ptr<Write> write, std::function<void()> work,
                             bool background) {
  // The copies go as soon as they are written, and not when someone waits.
  auto guarded = [write, work = std::move(work)]() mutable {
    write->failure = failure_of(std::exchange(work, nullptr));
    write.reset();
  };
  if (background) {
    write->wait = current_host().start_background(std::move(guarded));
  } else {
    guarded();
  }
  current_ = std::move(write);
}

void CheckpointWriter::finish() {
  const std::shared_ptr<Write> write = std::exchange(current_, nullptr);
  if (!write) return;
  if (write->wait) std::exchange(write->wait, nullptr)();
  const std::exception_ptr failure = failure_of([&] { write->conclude(); });
  if (write->removal_failure) {
    current_host().warn({"checkpoint_not_removed", Thrown::from(write->removal_failure).message});
  }
  if (!failure) return;
  if (write->completed[0] == 0 && write->request.on_failure) write->request.on_failure();
  for (const std::filesystem::path& path : write->paths) {
    if (!write->sharded || write->ranks.rank() != 0) continue;
    failure_of([&] { remove_leftover(write->files, unfinished_folder(path)); });
  }
  std::rethrow_exception(failure);
}

void CheckpointWriter::abandon() {
  const std::shared_ptr<Write> write = std::exchange(current_, nullptr);
  if (!write || !write->wait) return;
  std::exchange(write->wait, nullptr)();
  if (write->failure)
    current_host().warn({"checkpoint_lost", Thrown::from(write->failure).message});
}

}  // namespace lockstep::internal
