#include "lockstep/framework/host/internal/timeout_reporter.h"

#include <algorithm>
#include <filesystem>
#include <map>
#include <sstream>

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <torch/version.h>

#include "lockstep/framework/host/internal/single_backend_group.h"
#include "lockstep/framework/internal/text.h"

namespace lockstep::internal {
namespace {

// A line for each rank and standstill: the rank, and where it is. A rank's last line counts.
constexpr const char* kLines = "positions";

}  // namespace

class TimeoutReporter::WatchedGroup final : public SingleBackendGroup {
  using Base = SingleBackendGroup;
  using Work = c10::intrusive_ptr<c10d::Work>;
  using Tensors = std::vector<at::Tensor>;
  using Lists = std::vector<Tensors>;
  using Sizes = std::vector<int64_t>;

 public:
  WatchedGroup(const c10::intrusive_ptr<c10d::Backend>& backend,
               c10::intrusive_ptr<c10d::Store> store, std::shared_ptr<TimeoutReporter> reporter,
               bool is_subgroup)
      : Base(backend, std::move(store)),
        reporter_(std::move(reporter)),
        is_subgroup_(is_subgroup),
        is_nccl_(backend->getBackendName() == "nccl") {}

  Work broadcast(Tensors& tensors, const c10d::BroadcastOptions& options) override {
    return noted("broadcast").watched(Base::broadcast(tensors, options));
  }
  Work allreduce(Tensors& tensors, const c10d::AllreduceOptions& options) override {
    return noted("all_reduce").watched(Base::allreduce(tensors, options));
  }
  Work reduce(Tensors& tensors, const c10d::ReduceOptions& options) override {
    return noted("reduce").watched(Base::reduce(tensors, options));
  }
  Work allgather(Lists& out, Tensors& in, const c10d::AllgatherOptions& options) override {
    return noted("all_gather").watched(Base::allgather(out, in, options));
  }
  Work gather(Lists& out, Tensors& in, const c10d::GatherOptions& options) override {
    return noted("gather").watched(Base::gather(out, in, options));
  }
  Work scatter(Tensors& out, Lists& in, const c10d::ScatterOptions& options) override {
    return noted("scatter").watched(Base::scatter(out, in, options));
  }
  Work reduce_scatter(Tensors& out, Lists& in, const c10d::ReduceScatterOptions& options) override {
    return noted("reduce_scatter").watched(Base::reduce_scatter(out, in, options));
  }
  Work alltoall(Tensors& out, Tensors& in, const c10d::AllToAllOptions& options) override {
    return noted("all_to_all").watched(Base::alltoall(out, in, options));
  }
  Work barrier(const c10d::BarrierOptions& options) override {
    return noted("barrier").watched(Base::barrier(options));
  }
  Work send(Tensors& tensors, int to, int tag) override {
    return noted("send", /*counts=*/false).watched(Base::send(tensors, to, tag));
  }
  Work recv(Tensors& tensors, int from, int tag) override {
    return noted("recv", /*counts=*/false).watched(Base::recv(tensors, from, tag));
  }
  Work recvAnysource(Tensors& tensors, int tag) override {
    return noted("recv", /*counts=*/false).watched(Base::recvAnysource(tensors, tag));
  }
#if TORCH_VERSION_MINOR < 13
  Work _allgather_base(at::Tensor& out, at::Tensor& in,
                       const c10d::AllgatherOptions& options) override {
    return noted("all_gather").watched(Base::_allgather_base(out, in, options));
  }
  Work _reduce_scatter_base(at::Tensor& out, at::Tensor& in,
                            const c10d::ReduceScatterOptions& options) override {
    return noted("reduce_scatter").watched(Base::_reduce_scatter_base(out, in, options));
  }
  Work alltoall_base(at::Tensor& out, at::Tensor& in, Sizes& out_sizes, Sizes& in_sizes,
                     const c10d::AllToAllOptions& options) override {
    return noted("all_to_all").watched(Base::alltoall_base(out, in, out_sizes, in_sizes, options));
  }
#else  // The old names lead to these.
  Work all_gather_single(at::Tensor& out, at::Tensor& in,
                         const c10d::AllgatherOptions& options) override {
    return noted("all_gather").watched(Base::all_gather_single(out, in, options));
  }
  Work reduce_scatter_single(at::Tensor& out, at::Tensor& in,
                             const c10d::ReduceScatterOptions& options) override {
    return noted("reduce_scatter").watched(Base::reduce_scatter_single(out, in, options));
  }
  Work all_to_all_single(at::Tensor& out, at::Tensor& in, Sizes& out_sizes, Sizes& in_sizes,
                         const c10d::AllToAllOptions& options) override {
    return noted("all_to_all")
        .watched(Base::all_to_all_single(out, in, out_sizes, in_sizes, options));
  }
#endif

 private:
  WatchedGroup& noted(const char* operation, bool counts = true) {
    reporter_->note(operation, counts ? ++sequence_ : 0, is_subgroup_);
    return *this;
  }
  Work watched(Work work) {
    reporter_->note_work(work, is_nccl_);
    return work;
  }

  std::shared_ptr<TimeoutReporter> reporter_;
  bool is_subgroup_;
  bool is_nccl_;
  std::atomic<int64_t> sequence_ = 0;
};

TimeoutReporter::TimeoutReporter(c10::intrusive_ptr<c10d::Store> store, int rank, int world_size,
                                 std::chrono::milliseconds timeout)
    : store_(std::move(store)),
      rank_(rank),
      world_size_(world_size),
      timeout_(timeout),
      thread_([this](const std::stop_token& stop) { keep_watch(stop); }) {}

ProcessGroupPtr TimeoutReporter::watch(const c10::intrusive_ptr<c10d::Backend>& backend,
                                       c10::intrusive_ptr<c10d::Store> store, bool is_subgroup) {
  return c10::make_intrusive<WatchedGroup>(backend, std::move(store), shared_from_this(),
                                           is_subgroup);
}

void TimeoutReporter::note(const char* operation, int64_t sequence, bool in_subgroup) {
  const Label& label = current_label();
  const std::scoped_lock lock(mutex_);
  position_.operation = operation;
  position_.sequence = sequence;
  position_.in_subgroup = in_subgroup;
  position_.purpose = label.purpose;
  position_.site = label.site;
  position_.step = step_;
  position_.since = Clock::now();
}

void TimeoutReporter::note_work(const c10::intrusive_ptr<c10d::Work>& work, bool of_nccl) {
  // Holding the work would hold its tensors. Gloo holds it until it is done, but NCCL does not.
  std::function<bool()> is_done = [weak = c10::weak_intrusive_ptr<c10d::Work>(work)] {
    const auto alive = weak.lock();
    return !alive || alive->isCompleted();
  };
  if (work && of_nccl) is_done = [result = work->getFutureResult()] { return result->completed(); };
  const std::scoped_lock lock(mutex_);
  forget_finished_work();
  unfinished_.push_back(std::move(is_done));
}

void TimeoutReporter::forget_finished_work() {
  while (!unfinished_.empty() && unfinished_.front()()) unfinished_.pop_front();
}

void TimeoutReporter::keep_watch(const std::stop_token& stop) try {
  Clock::time_point published;
  while (!stop.stop_requested()) {
    std::unique_lock lock(mutex_);
    timer_.wait_for(lock, stop, timeout_ / 20, [] { return false; });
    const Position position = position_;
    const auto idle = Clock::now() - position.since;
    forget_finished_work();
    // At the timeout itself NCCL aborts the process, so this is the last chance to speak.
    const bool overdue = idle > timeout_ * 9 / 10 && !unfinished_.empty() &&
                         std::exchange(overdue_since_, position.since) != position.since;
    lock.unlock();
    if (idle > timeout_ / 2 && std::exchange(published, position.since) != position.since) {
      publish(position);
    }
    if (overdue) print_table("is about to time out", /*only_if_apart=*/true);
  }
} catch (const c10::Error&) {  // NOLINT(bugprone-empty-catch): the store has gone with rank 0.
}

void TimeoutReporter::explain_failure() try {
  std::unique_lock lock(mutex_);
  if (overdue_since_ != position_.since || Clock::now() - position_.since < timeout_) return;
  lock.unlock();
  print_table("has timed out", /*only_if_apart=*/false);
} catch (const c10::Error&) {  // NOLINT(bugprone-empty-catch): likewise.
}

void TimeoutReporter::publish(const Position& position) {
  std::string text = position.operation != nullptr ? position.operation : "no collective";
  if (position.sequence > 0) text += fmt::format(" #{}", position.sequence);
  if (position.in_subgroup) text += " of a subgroup";
  std::vector<std::string> notes;
  if (!position.purpose.empty()) notes.push_back(position.purpose);
  if (position.step >= 0) notes.push_back(fmt::format("step {}", position.step));
  if (!notes.empty()) text += fmt::format(" ({})", fmt::join(notes, ", "));
  if (position.site.line != 0) {
    text += fmt::format(" at {}:{}", std::filesystem::path(position.site.file).filename().string(),
                        position.site.line);
  }
  std::ranges::replace(text, '\n', ' ');
  const std::string line = fmt::format("{} reached {}\n", rank_, text);
  store_->append(kLines, {line.begin(), line.end()});
}

void TimeoutReporter::print_table(std::string_view headline, bool only_if_apart) {
  if (!store_->check({kLines})) return;
  const std::string lines = store_->get_to_str(kLines);
  std::vector<std::string> places(world_size_,
                                  " gave no word: it is dead, cut off or still moving");
  std::istringstream in(lines);
  for (int rank = 0; in >> rank;) std::getline(in, places.at(rank));

  std::map<std::string, std::vector<int>> ranks_by_place;
  for (int rank = 0; rank < world_size_; ++rank) ranks_by_place[places[rank]].push_back(rank);
  if (only_if_apart && ranks_by_place.size() == 1) return;
  if (store_->add(fmt::format("{}/printed/{}", kLines, lines.size()), 1) > 1) return;

  std::string table = fmt::format("lockstep: a collective {}, with a timeout of {} s\n", headline,
                                  std::chrono::duration<double>(timeout_).count());
  for (int rank = 0; rank < world_size_; ++rank) {
    const std::vector<int>& alike = ranks_by_place[places[rank]];
    if (alike.front() == rank) table += fmt::format("  {}{}\n", format_ranks(alike), places[rank]);
  }
  fmt::print(stderr, "{}", table);
}

}  // namespace lockstep::internal
