#include "lockstep/framework/host/internal/watched_group.h"

#include <c10/util/ScopeExit.h>
#include <fmt/format.h>
#include <torch/csrc/distributed/c10d/Utils.hpp>
#include <torch/version.h>

#include "lockstep/framework/host/internal/gloo.h"
#include "lockstep/framework/host/internal/single_backend_group.h"

namespace lockstep::internal {
namespace {

class WatchedGroup final : public SingleBackendGroup {
  using Base = SingleBackendGroup;
  using Work = c10::intrusive_ptr<c10d::Work>;
  using Tensors = std::vector<at::Tensor>;
  using Lists = std::vector<Tensors>;
  using Sizes = std::vector<int64_t>;

 public:
  WatchedGroup(std::shared_ptr<BackendCloser> closer, c10::intrusive_ptr<c10d::Store> store,
               bool is_subgroup)
      : Base(closer->backend(), std::move(store)),
        closer_(std::move(closer)),
        is_subgroup_(is_subgroup),
        is_nccl_(closer_->backend()->getBackendName() == "nccl"),
        has_watchdog_(is_nccl_ && !c10d::getCvarBool(
                                      {"TORCH_NCCL_BLOCKING_WAIT", "NCCL_BLOCKING_WAIT"}, false)) {}
  // So that the closer sees whether it holds the backend alone.
  ~WatchedGroup() override { release_resources(); }

  Work broadcast(Tensors& tensors, const c10d::BroadcastOptions& options) override {
    return collective("broadcast", [&] { return Base::broadcast(tensors, options); });
  }
  Work allreduce(Tensors& tensors, const c10d::AllreduceOptions& options) override {
    return collective("all_reduce", [&] { return Base::allreduce(tensors, options); });
  }
  Work reduce(Tensors& tensors, const c10d::ReduceOptions& options) override {
    return collective("reduce", [&] { return Base::reduce(tensors, options); });
  }
  Work allgather(Lists& out, Tensors& in, const c10d::AllgatherOptions& options) override {
    return collective("all_gather", [&] { return Base::allgather(out, in, options); });
  }
  Work gather(Lists& out, Tensors& in, const c10d::GatherOptions& options) override {
    return collective("gather", [&] { return Base::gather(out, in, options); });
  }
  Work scatter(Tensors& out, Lists& in, const c10d::ScatterOptions& options) override {
    return collective("scatter", [&] { return Base::scatter(out, in, options); });
  }
  Work reduce_scatter(Tensors& out, Lists& in, const c10d::ReduceScatterOptions& options) override {
    return collective("reduce_scatter", [&] { return Base::reduce_scatter(out, in, options); });
  }
  Work alltoall(Tensors& out, Tensors& in, const c10d::AllToAllOptions& options) override {
    return collective("all_to_all", [&] { return Base::alltoall(out, in, options); });
  }
  Work barrier(const c10d::BarrierOptions& options) override {
    return collective("barrier", [&] { return Base::barrier(options); });
  }
  Work send(Tensors& tensors, int to, int tag) override {
    return watch({"send"}, [&] { return Base::send(tensors, to, tag); });
  }
  Work recv(Tensors& tensors, int from, int tag) override {
    return watch({"recv"}, [&] { return Base::recv(tensors, from, tag); });
  }
  Work recvAnysource(Tensors& tensors, int tag) override {
    return watch({"recv"}, [&] { return Base::recvAnysource(tensors, tag); });
  }
#if TORCH_VERSION_MINOR < 13
  Work _allgather_base(at::Tensor& out, at::Tensor& in,
                       const c10d::AllgatherOptions& options) override {
    return collective("all_gather", [&] { return Base::_allgather_base(out, in, options); });
  }
  Work _reduce_scatter_base(at::Tensor& out, at::Tensor& in,
                            const c10d::ReduceScatterOptions& options) override {
    return collective("reduce_scatter",
                      [&] { return Base::_reduce_scatter_base(out, in, options); });
  }
  Work alltoall_base(at::Tensor& out, at::Tensor& in, Sizes& out_sizes, Sizes& in_sizes,
                     const c10d::AllToAllOptions& options) override {
    return collective("all_to_all",
                      [&] { return Base::alltoall_base(out, in, out_sizes, in_sizes, options); });
  }
#else  // The old names lead to these.
  Work all_gather_single(at::Tensor& out, at::Tensor& in,
                         const c10d::AllgatherOptions& options) override {
    return collective("all_gather", [&] { return Base::all_gather_single(out, in, options); });
  }
  Work reduce_scatter_single(at::Tensor& out, at::Tensor& in,
                             const c10d::ReduceScatterOptions& options) override {
    return collective("reduce_scatter",
                      [&] { return Base::reduce_scatter_single(out, in, options); });
  }
  Work all_to_all_single(at::Tensor& out, at::Tensor& in, Sizes& out_sizes, Sizes& in_sizes,
                         const c10d::AllToAllOptions& options) override {
    return collective("all_to_all", [&] {
      return Base::all_to_all_single(out, in, out_sizes, in_sizes, options);
    });
  }
#endif

  void startCoalescing(c10::DeviceType type) override {
    Base::startCoalescing(type);
    in_batch_ = true;
  }
  Work endCoalescing(c10::DeviceType type) override {
    in_batch_ = false;
    return watch({"a coalesced batch"}, [&] { return Base::endCoalescing(type); });
  }

 private:
  Work collective(const char* operation, c10::function_ref<Work()> start) {
    return watch(
        {.operation = operation, .sequence = ++sequence_, .queue = is_nccl_ ? this : nullptr},
        start);
  }

  Work watch(CallLog::Call call, c10::function_ref<Work()> start) {
    call.in_subgroup = is_subgroup_;
    call.on_nccl = is_nccl_;
    CallLog& calls = closer_->reporter()->calls();
    std::function<bool()> is_done;
    const auto returned = c10::make_scope_exit(
        [&, id = calls.start(std::move(call))] { calls.queued(id, std::move(is_done)); });
    Work work = start();
    // Of a batch, only the closing Work ever ends.
    if (!work || in_batch_) return work;
    is_done = follow(work);
    on_gloo_failure(*work, [weak = std::weak_ptr(closer_->reporter())] {
      if (const auto reporter = weak.lock()) reporter->note_failure();
    });
    return work;
  }

  // Holding the work would hold its tensors. Gloo holds it until it is done, but NCCL does not.
  std::function<bool()> follow(const Work& work) const {
    if (has_watchdog_) {
      return
          [result = work->getFutureResult()] { return result->completed() && succeeded(*result); };
    }
    return [weak = c10::weak_intrusive_ptr<c10d::Work>(work)] {
      const auto alive = weak.lock();
      return !alive || alive->isCompleted();
    };
  }
  // A call that has timed out has a result, and yet its kernel holds the GPU.
  static bool succeeded(c10::ivalue::Future& result) {
    return result.hasValue() &&
           result.constValue().toInt() == static_cast<int64_t>(c10d::WorkResult::SUCCESS);
  }

  std::shared_ptr<BackendCloser> closer_;
  const bool is_subgroup_;
  const bool is_nccl_;
  const bool has_watchdog_;  ///< NCCL's, which is what gives a call its result.
  std::atomic<int64_t> sequence_ = 0;
  bool in_batch_ = false;
};

}  // namespace

BackendCloser::~BackendCloser() {
  if (backend_.use_count() > 1) return;
  const bool failed = std::uncaught_exceptions() > 0 || reporter_->has_failed();
  close(failed);
  // With a call stuck, Gloo's destructor waits out the timeout, and NCCL's waits for a watchdog
  // that sleeps for a minute and then aborts the process.
  if (failed && reporter_->calls().standing().unfinished)
    std::thread([stuck = std::move(backend_)] {}).detach();
}

void BackendCloser::close(bool failed) {
  if (!failed) return end_with(&c10d::Backend::shutdown);
  if (!closed_) reporter_->await_nccl();
  abort();
}

void BackendCloser::abort() { end_with(&c10d::Backend::abort); }

void BackendCloser::end_with(void (c10d::Backend::*method)()) try {
  if (!std::exchange(closed_, true)) std::invoke(method, *backend_);
} catch (const std::exception& error) {
  fmt::print(stderr, "lockstep: warning: a process group did not end well: {}\n", error.what());
}

ProcessGroupPtr make_watched_group(std::shared_ptr<BackendCloser> closer,
                                   c10::intrusive_ptr<c10d::Store> store, bool is_subgroup) {
  return c10::make_intrusive<WatchedGroup>(std::move(closer), std::move(store), is_subgroup);
}

}  // namespace lockstep::internal
